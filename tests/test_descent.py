"""`--max-drop` alone, and the choice among finalists."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import vitprune
from tests.helpers import random_images, slow, tiny_vit
from tests.inputs import trained
from tests.joint_models import open_evaluator, rows_for, tiny_mlp
from vitprune import Plan, descent
from vitprune.cli import main
from vitprune.core.config import DEPTH_ENV, JOINT_ENV, Config
from vitprune.core.progress import SILENT, Deadline
from vitprune.core.result import Result, SearcherResult, Step
from vitprune.core.sequence import RISK, too_few_images, worst_case_drop
from vitprune.finalists import Choice, Finding
from vitprune.halving import halve
from vitprune.outputs.wording import step_rows
from vitprune.pruning.inheritance import Update
from vitprune.run import Run
from vitprune.stages import load
from vitprune.stages.recover import recover_choice

BRIEF = {"runtime": "fake", "algo": "greedy", "compare": "none", "evaluations": 1, "epochs": 1}


@pytest.mark.parametrize("images", [300, 1000])
def test_a_model_at_the_limit_passes_as_seldom_as_the_risk_says(images):
    rng, dense = np.random.default_rng(0), np.arange(images) < 0.9 * images
    # 3.6 points lost and 1.5 gained.
    flips = rng.random((1000, images)) < np.where(dense, 0.04, 0.15)
    assert RISK / 2 < np.mean([worst_case_drop(dense, dense ^ each) <= 2.1 for each in flips]) < 1.3 * RISK


def test_too_few_images_are_named():
    assert "50 selection images are too few" in too_few_images(1, np.ones(50, dtype=bool))
    assert too_few_images(1, np.ones(300, dtype=bool)) is None


@pytest.mark.parametrize("env", [DEPTH_ENV, slow(JOINT_ENV)])
def test_the_descent_ends_at_its_first_failure_and_any_step_can_be_exported(env, tmp_path, monkeypatch):
    bounds = iter([0.5, 0.9, 1.1, 0.0])
    monkeypatch.setattr(descent, "worst_case_drop", lambda *_: next(bounds))
    monkeypatch.setattr(descent, "too_few_images", lambda *_: None)
    data, run = TensorDataset(random_images(60)), tmp_path / "run"
    result = vitprune.compress(tiny_vit(), data, env=env, levers="depth", max_drop=1, out=run, **BRIEF)
    assert [each.passes for each in result.steps] == [True, True, False]
    assert result.plan == result.steps[1].plan
    assert result.speedup.measured == pytest.approx(result.steps[1].speedup)
    assert result.steps[0].speedup < result.steps[1].speedup < result.steps[2].speedup
    assert "1.10" in (run / "report.html").read_text().partition('id="steps"')[2]
    assert main(["export", str(run), "--pick", "3", "--out", str(tmp_path / "third")]) == 0
    exported = json.loads((tmp_path / "third/model.json").read_text())["plan"]
    assert Plan(**exported) == result.steps[2].plan
    assert main(["export", str(run), "--pick", "4", "--out", str(tmp_path / "fourth")]) == 2


@pytest.mark.slow
def test_the_descent_goes_on_through_smaller_image_sizes(tmp_path, monkeypatch):
    monkeypatch.setattr(descent, "worst_case_drop", lambda *_: 0)
    monkeypatch.setattr(descent, "too_few_images", lambda *_: None)
    options = BRIEF | {"env": JOINT_ENV, "levers": "resolution,bits", "max_drop": 1, "epochs": 0}
    result = vitprune.compress(tiny_vit(depth=2), TensorDataset(random_images(60)), out=tmp_path, **options)
    # On the fake runtime int8 alone gives under 2x, and the fourth step aims at 2.5x.
    assert len(result.steps) == 4 and result.plan.image_size and result.speedup.measured > 2.3


@pytest.mark.parametrize(
    ("drop", "bound", "passes", "verdict"),
    [(0, 0.9, True, "kept"), (0.9, 1.5, False, "not sure"), (15, 17, False, "over"), (0, 0.9, False, "over")],
)
def test_only_a_step_that_fails_by_its_margin_alone_is_not_sure(drop, bound, passes, verdict):
    step = Step(1, Plan(), 2, drop, bound, passes, 1000)
    (row,) = step_rows(Result(DEPTH_ENV, "top1", vitprune.Target(max_drop=1), None, steps=(step,)))
    assert verdict in row


def test_steps_are_tested_on_more_images_than_a_short_time_limit_ranks_on(tmp_path, monkeypatch):
    choose, counts = load.choose_budget, set()
    monkeypatch.setattr(load, "choose_budget", lambda *each: replace(choose(*each), selection_images=64))
    monkeypatch.setattr(descent, "worst_case_drop", lambda _, correct: counts.add(len(correct)) or 9)
    data = TensorDataset(random_images(1500))
    result = vitprune.compress(tiny_vit(), data, max_drop=1, out=tmp_path, **BRIEF | {"epochs": 0})
    assert result.scored_images == 64
    assert counts == {result.images.selection} and result.images.selection > 255


@pytest.mark.parametrize("widths", [(32, 16), (16, 32), (64, 16), (16, 64)])
@torch.no_grad()
def test_an_update_reaches_the_channels_that_both_models_have(widths):
    evaluator = open_evaluator(tiny_mlp(), rows_for(tiny_mlp()))
    pruner, plans = evaluator.workload.pruner, [Plan(widths={"3": each}) for each in widths]
    kept = [evaluator.kept(plan) for plan in plans]
    first, second = (pruner.prune(plan, kept=each) for plan, each in zip(plans, kept, strict=True))
    before, expected = (
        {key: each.clone() for key, each in first.state_dict().items()},
        second[3].weight.clone(),
    )
    first[3].weight *= 2
    Update.between(before, first, kept[0]).add_to(second, kept[1])
    shared = kept[0]["3", "out"][kept[1]["3", "out"]]
    torch.testing.assert_close(second[3].weight, expected * (1 + shared[:, None]))


def test_halving_follows_the_error_after_training_and_drops_the_worse_half():
    curves, calls = {"a": (1.0, 0.9), "b": (1.1, 0.5), "c": (1.2, 0.1)}, []

    def train(name, number, deadline):
        calls.append((name, round(deadline.seconds_left)))
        return curves[name][number]

    assert halve("abc", train, Deadline.after(600)) == "b"
    assert calls == [("a", 100), ("b", 100), ("c", 100), ("a", 300), ("b", 300)]


def test_a_rival_that_is_better_after_a_short_finetuning_is_delivered_with_its_weights(tmp_path):
    evaluator, plan = trained.open_evaluator(trained.write_folder(tmp_path)), Plan(gelu=(1,))
    leader, rival = evaluator.candidate(Plan(gelu=(0,))), evaluator.candidate(plan)
    for parameter in leader.model.parameters():
        parameter.data.zero_()
    first, second = (
        Finding(SearcherResult(name, each.plan, 0, None, 2, 1, 0), 0)
        for name, each in (("ppo", leader), ("greedy", rival))
    )
    choice = Choice(first, (), "PPO beat GREEDY.", leader, (), ((second, rival),))
    candidate, choice = recover_choice(choice, evaluator, Run(Config(time_limit=0.02), SILENT))
    assert (choice.winner, candidate.plan, candidate.model) == (second, plan, rival.model)
    assert "GREEDY was ahead" in choice.comparison
