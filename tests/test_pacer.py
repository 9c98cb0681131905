"""The pacer, on a clock that the test moves."""

import pytest

from vitprune.pacer import Pacer
from vitprune.pruning.trainer import ROUNDS


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    return now


def train(own, clock, seconds_of_round):
    pace, counts = own.pace("training", 0.5, image_seconds=0.01), []
    for number in range(ROUNDS):
        counts.append(pace(number))
        clock[0] += counts[-1] * seconds_of_round(number)
    return counts


@pytest.mark.parametrize("slowdown", [0.3, 1, 3])
def test_a_training_ends_on_time_though_the_machine_changes_its_speed(slowdown, clock):
    train(Pacer(2_000), clock, lambda number: 0.02 * (slowdown if number > ROUNDS / 2 else 1))
    assert clock[0] == pytest.approx(1_000, rel=0.01)


def test_a_ledger_gives_the_same_counts_and_timings_on_a_slower_machine(clock):
    first = Pacer(2_000)
    counts, timing = train(first, clock, lambda _: 0.01), first.timings("dense", lambda: [1.5])
    again = Pacer(2_000, first.ledger)
    assert train(again, clock, lambda _: 0.5) == counts
    assert again.timings("dense", lambda: [9.0]) == timing


@pytest.mark.parametrize(("seconds", "steps"), [(100, 0), (200, 1), (700, 2), (100_000, 3)])
def test_steps_share_the_time_only_while_finetuning_gets_most_of_it(seconds, steps, clock):
    own = Pacer(seconds)
    own.step_seconds = 40
    assert own.steps_left(0) == steps


def test_a_cut_is_begun_only_with_time_to_finish_its_step_and_a_replay_decides_alike(clock):
    own = Pacer(400)
    own.step_seconds = 30
    assert own.has_time("first", 300)
    clock[0] += 100
    assert not own.has_time("second", 300) and own.has_time("first", 300)
