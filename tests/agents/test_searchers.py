from dataclasses import replace

import numpy as np
import optuna
import pytest
from hypothesis import given, settings, strategies

from tests.helpers import SITE_SEARCHERS, additive_profile, all_masks, made_up_profile, shared_file
from vitprune import InputError, Plan, Target
from vitprune.agents import ppo
from vitprune.agents.base import PROPOSALS, Searcher, SearchOptions
from vitprune.agents.policy import MaskedPolicy, restored, roll_out
from vitprune.agents.registry import SEARCHERS
from vitprune.core.profile import Sample
from vitprune.data.map_table import read_map_table
from vitprune.envs.site_episodes import SiteEpisodes
from vitprune.predictor.lattice import on_lattice
from vitprune.predictor.probes import walk_plans
from vitprune.predictor.problem import Problem

SITE_POINTS = np.array([6, 0.4, 0.3, 5, 4, 1.0, 0.8, 7])
PROBLEM = Problem.of(additive_profile(SITE_POINTS), Target(speedup=1.6))
# The dense model takes 25 ms, so 9.4 ms must go. A GELU saves 3 ms and an attention layer 2 ms.
KNOWN_BEST = Plan(attention=(1, 3), gelu=(0, 2))
QUICK = SearchOptions(timesteps=20_000, trials=150)


def propose(name, problem, options=QUICK, evaluated=()):
    return SEARCHERS[name](name, options).propose(problem, evaluated)


def searched(name, options):
    searcher = SEARCHERS[name](name, options)
    searcher.propose(PROBLEM)
    return searcher


def test_known_best_is_the_brute_force_best():
    masks = all_masks(4)
    fast_enough = masks[masks @ np.tile([2, 3], 4) >= 25 - 25 / 1.6]
    assert Plan.from_mask(fast_enough[(fast_enough @ SITE_POINTS).argmin()]) == KNOWN_BEST


@pytest.fixture(scope="module")
def trained():
    return searched("ppo", replace(QUICK, whole_front=True))


def best_by_brute_force(target):
    masks = all_masks(4)
    return Plan.from_mask(masks[replace(PROBLEM, target=target).predict(masks).objective.argmax()])


@pytest.mark.parametrize(
    "target", [Target(1.1), Target(1.6), Target(2.2), Target(budget=3), Target(max_size_mb=1.15)], ids=str
)
def test_one_stored_policy_gives_the_best_plan_for_any_target(trained, target):
    mask = roll_out(restored(trained.policy), PROBLEM, 1, target.limits()[None])[0]
    assert Plan.from_mask(mask) == best_by_brute_force(target)


@pytest.mark.parametrize(
    ("favoured", "target"),
    [(0, Target(2.5)), (0, Target(budget=2)), (0, Target(max_size_mb=0.9)), (1, Target(budget=2))],
    ids=str,
)
def test_the_action_mask_overrules_a_network_however_sure_it_is(favoured, target):
    network = MaskedPolicy(*SiteEpisodes.spaces(), lambda _: 0)
    network.action_net.bias.data[favoured] = 1e6
    masks = roll_out(network, PROBLEM, 50, np.tile(target.limits(), (50, 1)), deterministic=False)
    assert not replace(PROBLEM, target=target).predict(masks).shortfall.any()


def test_a_given_policy_answers_a_new_target_without_training(trained, monkeypatch):
    monkeypatch.setattr(ppo, "PPO", None)
    plans = propose("ppo", replace(PROBLEM, target=Target(2)), SearchOptions(policy=trained.policy))
    assert plans[0] == best_by_brute_force(Target(2))


def test_tpe_traces_its_front_with_a_study_of_two_objectives(monkeypatch):
    studies, create = [], optuna.create_study
    monkeypatch.setattr(
        optuna, "create_study", lambda **given: studies.append(create(**given)) or studies[-1]
    )
    front = searched("tpe", SearchOptions(trials=30, whole_front=True)).front
    masks = np.array([plan.mask(4) for plan in front])
    for trial in studies[1].best_trials:
        accuracy, latency_share = trial.values[0], -trial.values[1]
        fast_enough = PROBLEM.outcome(masks).latency_share <= latency_share + 1e-9
        assert PROBLEM.outcome(masks[fast_enough]).accuracy.max() >= accuracy - 1e-9


def test_exact_front_is_the_brute_force_front():
    masks = all_masks(4)[~all_masks(4)[:, 0::2].all(axis=1)]
    saved, lost = masks @ np.tile([2, 3], 4), -PROBLEM.outcome(masks).accuracy
    beaten = ((saved[:, None] <= saved) & (lost[:, None] > lost)).any(axis=1)
    front = searched("exact", SearchOptions(whole_front=True)).front
    assert front == tuple(map(Plan.from_mask, masks[~beaten][saved[~beaten].argsort()]))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    seed=strategies.integers(0, 999),
    live_tokens=strategies.sampled_from([None, 1]),
    target=strategies.sampled_from(
        [Target(1.4), Target(2.4), Target(max_drop=9), Target(budget=4), Target(1.5, 20, None, 1.3)]
    ),
)
def test_exact_gives_the_brute_force_best_few(seed, live_tokens, target):
    rng, masks = np.random.default_rng(seed), all_masks(5)
    plans = [*walk_plans(rng.random(10)), *map(Plan.from_mask, rng.choice(masks[1:], 20))]
    losses = [rng.uniform(1, 5) * plan.mask(5).sum() for plan in plans]
    samples = [Sample(plan, 90 - loss) for plan, loss in zip(plans, losses, strict=True)]
    problem = Problem.of(made_up_profile(5, samples, live_tokens), target)
    found = propose("exact", problem)
    objectives = problem.predict(np.array([plan.mask(5) for plan in found])).objective
    assert objectives == pytest.approx(np.sort(problem.predict(masks).objective)[::-1][: len(found)])
    assert len(found) == max(min(PROPOSALS, np.count_nonzero(problem.predict(masks).shortfall == 0)), 1)


def test_tpe_repeats_no_trial_and_stops_when_none_is_left(monkeypatch):
    tried, add = [], Searcher.add
    monkeypatch.setattr(
        Searcher, "add", lambda self, masks: tried.append(tuple(masks[0])) or add(self, masks)
    )
    propose("tpe", Problem.of(additive_profile(SITE_POINTS[:6]), Target(1.3)))
    assert sorted(tried) == sorted(map(tuple, all_masks(3)))


@pytest.mark.parametrize("name", SITE_SEARCHERS)
def test_an_evaluated_plan_is_not_proposed_again(name):
    brief = SearchOptions(timesteps=1_000, trials=30)
    first = propose(name, PROBLEM, brief)[:3]
    second = propose(name, PROBLEM, brief, first)
    assert second
    assert not set(second) & set(first)


@pytest.mark.parametrize("name", SITE_SEARCHERS)
def test_searcher_proposes_distinct_plans_that_meet_the_target_best_first(name):
    plans = propose(name, PROBLEM)
    masks = np.array([plan.mask(4) for plan in plans])
    assert len(set(plans)) == len(plans) >= 3
    assert (PROBLEM.predict(masks).speedup >= 1.6).all()
    if name != "map":
        assert plans[0] == KNOWN_BEST


@pytest.mark.parametrize("name", ["ppo", "dqn", "tpe", "cem", "random"])
def test_same_seed_repeats_a_search_and_another_does_not(name):
    # Too short to converge, or any two seeds would agree.
    brief = SearchOptions(timesteps=500, trials=20)
    first, again, other = (searched(name, replace(brief, seed=seed)).best.tolist() for seed in (7, 7, 8))
    assert first == again != other


def test_map_takes_its_sites_from_the_learned_scores():
    scores = np.array([4, 4, 3, 3, 2, 2, 1, 1.0])
    problem = replace(PROBLEM, target=Target(budget=3), learn_sites=lambda *_: scores)
    plan = propose("map", problem)[0]
    assert len(plan.attention + plan.gelu) == 3
    assert plan == Plan(range(4 - len(plan.attention), 4), range(4 - len(plan.gelu), 4))


@pytest.mark.parametrize(("budget", "enumerated"), [(8, 74.25), (10, 71.62)])
@pytest.mark.parametrize("name", SITE_SEARCHERS)
@pytest.mark.slow
def test_lattice_search_matches_enumeration_on_the_deit_b_table(name, budget, enumerated):
    table = read_map_table(shared_file("map-deit-b.csv"), layers=12)
    rows = zip(table.attention_removed, table.gelu_removed, table.accuracy, strict=True)
    samples = [Sample(Plan(range(attention), range(gelu)), accuracy) for attention, gelu, accuracy in rows]
    profile = replace(made_up_profile(12, samples), trained_walks=tuple(samples))
    problem = on_lattice(Problem.of(profile, Target(budget=budget)))
    plan = propose(name, problem)[0]
    assert len(plan.attention + plan.gelu) == budget
    assert problem.predict(plan.mask(12)).accuracy == pytest.approx(enumerated, abs=0.1)


@pytest.mark.parametrize("hyperparams", [{"learning_rat": 1}, {"ent_coef": "high"}, {"batch_size": 1}])
def test_bad_hyperparameters_are_refused(hyperparams):
    with pytest.raises(InputError, match="--hyperparams"):
        ppo.check_hyperparams(hyperparams)
