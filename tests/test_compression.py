"""The loop of a run: its floor, its steps, the limit on accuracy, and its replay."""

import json
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import vitprune
from tests.helpers import random_images, slow, tiny_vit
from tests.joint_models import tiny_resnet
from vitprune import InputError, Plan
from vitprune.cli import main
from vitprune.compression import loop as compression
from vitprune.compression import sizing, steps
from vitprune.core.config import DEPTH_ENV, JOINT_ENV
from vitprune.core.result import Result, Step
from vitprune.core.sequence import RISK, best_step, next_speedup, too_few_images, worst_case_drop
from vitprune.core.storage import write_json
from vitprune.evaluator.teacher import Teacher
from vitprune.evaluator.worker import Worker
from vitprune.pacer import Pacer
from vitprune.pruning.pruner import Pruner
from vitprune.report import charts, tables
from vitprune.report.wording import plan_in_words
from vitprune.report.writing import read_run

BRIEF = {"runtime": "fake", "algo": "greedy", "compare": "none", "evaluations": 1, "epochs": 1}
JOINT = BRIEF | {"env": JOINT_ENV, "levers": "resolution,depth,width", "num_threads": 1}
DATA = TensorDataset(random_images(60))


@pytest.fixture
def limit_speed(monkeypatch):
    """Makes the steps up to a speed-up keep the limit on accuracy, and all faster ones break it."""
    measure = steps.Steps._measure

    def limit(most):
        def judged(self, number, candidate):
            step = measure(self, number, candidate)
            lost = 0 if step.speedup <= most else 9
            return replace(step, drop_points=lost, bound_points=lost, passes=not lost)

        monkeypatch.setattr(steps.Steps, "_measure", judged)
        monkeypatch.setattr(compression, "too_few_images", lambda *_: None)
        monkeypatch.setattr(Teacher, "least_bound", 0)
        monkeypatch.setattr(sizing, "LEFT_SHARE", 0)

    return limit


@pytest.mark.parametrize("images", [300, 1000])
def test_a_model_at_the_limit_passes_as_seldom_as_the_risk_says(images):
    rng, dense = np.random.default_rng(0), np.arange(images) < 0.9 * images
    # 3.6 points lost and 1.5 gained.
    flips = rng.random((1000, images)) < np.where(dense, 0.04, 0.15)
    assert RISK / 2 < np.mean([worst_case_drop(dense, dense ^ each) <= 2.1 for each in flips]) < 1.3 * RISK


def test_too_few_images_are_named():
    assert "50 validation images are too few" in too_few_images(1, np.ones(50, dtype=bool))
    assert too_few_images(1, np.ones(300, dtype=bool)) is None


@pytest.mark.parametrize(
    ("drop", "bound", "passes", "verdict"),
    [(0, 0.9, True, "kept"), (0.9, 1.5, False, "not sure"), (15, 17, False, "over"), (0, 0.9, False, "over")],
)
def test_only_a_step_that_fails_by_its_margin_alone_is_not_sure(drop, bound, passes, verdict):
    step = Step(1, Plan(), 2, drop, bound, passes, 1000)
    (row,) = tables.steps(Result(DEPTH_ENV, "top1", vitprune.Target(max_drop=1), None, steps=(step,))).rows
    assert verdict in row


@pytest.mark.parametrize("limit", [1.2, 2, 3.7, 9])
def test_steps_close_in_on_the_fastest_speed_that_keeps_the_limit(limit):
    made = []
    while goal := next_speedup(made, 1, max_drop=1, least_bound=0.2):
        bound = 0.2 + 0.8 * (goal / limit) ** 3
        made.append(Step(len(made) + 1, Plan(), goal, bound, bound, bound <= 1, 1000))
    assert limit / 1.11 <= best_step(made).speedup <= limit and len(made) <= 9


@pytest.mark.parametrize("env", [DEPTH_ENV, slow(JOINT_ENV)])
def test_a_bold_step_that_fails_is_followed_by_a_milder_one_and_can_be_exported(env, tmp_path, limit_speed):
    limit_speed(1.65 if env == JOINT_ENV else 1.5)
    result = vitprune.compress(
        tiny_vit(), DATA, env=env, levers="depth", max_drop=1, out=(run := tmp_path / "run"), **BRIEF
    )
    bold, milder = result.steps[:2]
    assert not bold.passes and milder.speedup < bold.speedup
    kept = max((each for each in result.steps if each.passes), key=lambda each: each.speedup)
    assert result.plan == kept.plan and result.speedup.measured == pytest.approx(kept.speedup)
    assert any("are enough to confirm a --max-drop of" in each for each in result.notes)
    assert sum(each.startswith("Step ") for each in result.notes) == len(result.steps)
    (axes,) = charts.trade_off(read_run(run)).axes
    assert {each.get_text(): each.xy[1] for each in axes.texts} == {
        str(each.number): -each.drop_points for each in result.steps
    }
    assert main(["export", str(run), "--pick", "1", "--out", str(tmp_path / "bold")]) == 0
    assert Plan(**json.loads((tmp_path / "bold/model.json").read_text())["plan"]) == bold.plan
    assert main(["export", str(run), "--pick", "99", "--out", str(tmp_path / "none")]) == 2


def test_the_limit_on_accuracy_wins_over_the_speed(tmp_path, limit_speed):
    limit_speed(1.6)
    result = vitprune.compress(tiny_vit(), DATA, speedup=2.2, max_drop=100, out=tmp_path, **BRIEF)
    assert result.steps[0].speedup >= 2.2 and not result.steps[0].passes
    assert result.missed == ("speedup",) and 1.2 < result.speedup.measured <= 1.6


@pytest.mark.slow
def test_the_smaller_image_comes_first_and_the_run_never_delivers_less(tmp_path, limit_speed):
    limit_speed(7)
    result = vitprune.compress(tiny_vit(depth=2), DATA, max_drop=1, out=tmp_path, **JOINT)
    floor, cut = result.steps[:2]
    assert floor.plan == Plan(image_size=8) and floor.passes
    assert cut.plan.image_size == 8 and cut.speedup > floor.speedup
    assert result.speedup.measured >= floor.speedup * (1 - 1e-9)


@pytest.mark.parametrize(("images", "lost"), [(300, 0), (300, 4), (1000, 4), (1000, 40)])
def test_a_sizes_forecast_is_near_the_bound_of_a_model_that_regains_as_much_as_expected(images, lost):
    dense, places = np.ones(images, dtype=bool), np.arange(images)
    own = SimpleNamespace(
        _evaluator=Mock(**{"teacher.least_bound": worst_case_drop(dense, dense)}), _run=Mock()
    )
    own._evaluator.teacher.dense_score = SimpleNamespace(accuracy=100, correct=dense)
    trial = SimpleNamespace(accuracy=100 * (1 - lost / images), correct=places >= lost)
    bound = worst_case_drop(dense, places >= sizing.LEFT_SHARE * lost)
    assert sizing.Sizes._expected_drop(own, trial) == pytest.approx(bound, rel=0.15)


def test_a_floor_that_fails_is_followed_by_a_larger_image(tmp_path, limit_speed):
    limit_speed(4)
    result = vitprune.compress(
        tiny_vit(depth=2), DATA, max_drop=1, out=tmp_path, **JOINT | {"levers": "resolution"}
    )
    assert [each.plan.image_size for each in result.steps] == [8, 12] and result.plan == Plan(image_size=12)


@pytest.mark.parametrize(("trial_bound", "delivered"), [(0, Plan(image_size=12)), (2, Plan())])
def test_with_no_time_to_step_back_a_trial_that_kept_the_limit_is_delivered(
    trial_bound, delivered, tmp_path, limit_speed, monkeypatch
):
    limit_speed(4)
    monkeypatch.setattr(sizing, "judge", lambda *_: (0, trial_bound, trial_bound <= 1))
    monkeypatch.setattr(sizing.Sizes, "smallest", lambda self, *_: self._may_keep(12, 100) and 8)
    monkeypatch.setattr(Pacer, "steps_left", lambda _, done: int(not done))
    options = JOINT | {"levers": "resolution", "max_drop": 1}
    assert vitprune.compress(tiny_vit(depth=2), DATA, out=tmp_path, **options).plan == delivered


@pytest.mark.parametrize(("left_share", "passes"), [(0, 1), (1e6, 2)])
def test_a_size_is_finetuned_on_trial_only_if_it_needs_it_and_is_scored_once_for_each_state(
    left_share, passes, tmp_path, limit_speed, monkeypatch
):
    limit_speed(100)
    monkeypatch.setattr(sizing, "LEFT_SHARE", left_share)
    sizes, outputs = [], Worker.selection_outputs

    def counted(self, model, size, *rest):
        sizes.append(size)
        return outputs(self, model, size, *rest)

    monkeypatch.setattr(Worker, "selection_outputs", counted)
    monkeypatch.setattr(compression.Compression, "_add_size", lambda *_: None)
    monkeypatch.setattr(compression, "MAX_STEPS", 0)
    dense = tiny_vit(depth=2)
    dense.head.bias.data -= dense(DATA.tensors[0]).mean(dim=0).data
    vitprune.compress(dense, DATA, max_drop=1, out=tmp_path, **JOINT | {"levers": "resolution"})
    assert set(Counter(filter(None, sizes)).values()) == {passes}


def test_without_time_for_a_cut_a_step_that_is_not_sure_gets_the_rest(tmp_path, limit_speed, monkeypatch):
    limit_speed(4)
    measure = steps.Steps._measure
    monkeypatch.setattr(steps.Steps, "_measure", lambda *given: replace(measure(*given), drop_points=0))
    monkeypatch.setattr(compression, "matches_teacher", lambda *_: False)
    monkeypatch.setattr(Pacer, "has_time", lambda _, name, *__, **___: "cut" not in name)
    monkeypatch.setattr(Pacer, "steps_left", lambda _, done: 3 - done)
    monkeypatch.setattr(Pacer, "pace", lambda *_: lambda _: 1)
    options = JOINT | {"epochs": None, "time_limit": 10}
    result = vitprune.compress(tiny_vit(depth=2), DATA, max_drop=1, out=tmp_path, **options)
    assert [each.plan for each in result.steps] == [Plan(image_size=size) for size in (8, 12, 8)]


def test_a_run_that_is_out_of_time_delivers_its_floor_and_cuts_once_it_is_given_more(
    tmp_path, limit_speed, monkeypatch
):
    limit_speed(100)
    options = JOINT | {"speedup": 3, "max_drop": 1, "out": tmp_path}
    with monkeypatch.context() as patch:
        patch.setattr(Pacer, "steps_left", lambda *_: 0)
        patch.setattr(Pacer, "has_time", lambda _, name, *__, **___: "finetuning" not in name)
        late = vitprune.compress(tiny_vit(), DATA, time_limit=10, **options)
    assert late.plan == Plan(image_size=12) and "speedup" in late.missed and not late.searchers
    assert any("No time is left for a cut" in each for each in late.notes)
    longer = vitprune.compress(tiny_vit(), DATA, time_limit=20, resume=True, **options)
    assert longer.speedup.measured >= 3


@pytest.mark.slow
def test_no_image_is_so_small_that_it_overshoots_the_speed(tmp_path, limit_speed):
    limit_speed(100)
    result = vitprune.compress(tiny_vit(), DATA, speedup=3, out=tmp_path, **JOINT)
    assert result.plan.image_size == 12 and 3 <= result.speedup.measured <= 3.3


@torch.no_grad()
def test_cuts_start_from_the_finetuned_weights_though_layer_scale_was_folded_into_them():
    pruner, images = Pruner(tiny_vit(init_values=0.3), drop_dead_tokens=True), random_images(4)
    finetuned = pruner.prune(Plan(image_size=12))
    for parameter in finetuned.parameters():
        parameter += 0.05 * torch.randn_like(parameter)
    restarted = pruner.restarted_from(finetuned, 12)
    for model in (restarted.dense, restarted.view(Plan())):
        torch.testing.assert_close(model(images), finetuned(images), atol=1e-5, rtol=1e-4)


@pytest.mark.slow
def test_a_cnn_gets_a_smaller_image_and_still_takes_its_own_size(tmp_path, limit_speed):
    limit_speed(100)
    images = torch.randn(40, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    options = JOINT | {
        "levers": "resolution,width",
        "img_size": 64,
        "speedup": 2.2,
        "fewer_params": 30,
        "out": tmp_path,
    }
    result = vitprune.compress(tiny_resnet(), TensorDataset(images), **options)
    assert result.plan.image_size < 64 and result.plan.widths and result.target_met
    with pytest.warns(UserWarning, match="your own transform or tensors"):
        loaded = vitprune.load(tmp_path)
    small = torch.nn.functional.interpolate(images, result.plan.image_size, mode="bicubic", antialias=True)
    torch.testing.assert_close(loaded(images), loaded(small), atol=1e-4, rtol=1e-3)


@pytest.mark.slow
def test_a_replay_beside_a_busy_process_gives_the_same_weights(tmp_path, limit_speed, monkeypatch):
    """The runtime is a real one, and the finetuning is as long as the clock allows."""
    limit_speed(100)
    monkeypatch.setattr(sizing, "LEFT_SHARE", 1e6)
    monkeypatch.setattr(Pacer, "steps_left", lambda *_: 1)
    monkeypatch.setattr(Pacer, "seconds_left", property(lambda self: 3 + self.step_seconds))
    monkeypatch.setattr(compression, "MAX_STEPS", 2)
    options = JOINT | {
        "runtime": "torch",
        "epochs": None,
        "time_limit": 5,
        "fewer_params": 30,
        "speedup": 1.05,
    }
    first = vitprune.compress(tiny_vit(depth=2), DATA, out=tmp_path / "first", **options)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            again = vitprune.compress(
                tiny_vit(depth=2), DATA, replay=tmp_path / "first", out=tmp_path / "again"
            )
        finally:
            busy.kill()
    assert first.recovery.epochs > 1 and again.recovery == first.recovery
    weights = [(tmp_path / each / "model.safetensors").read_bytes() for each in ("first", "again")]
    assert weights[0] == weights[1]
    with pytest.raises(InputError, match=r"--replay .* began with other weights"):
        vitprune.compress(tiny_vit(depth=3), DATA, replay=tmp_path / "first", out=tmp_path / "other")
    with pytest.raises(InputError, match="timings of its run's --batch-size"):
        vitprune.compress(tiny_vit(depth=2), DATA, replay=tmp_path / "first", batch_size=3)
    with pytest.raises(InputError, match=r"--replay .* has no config.json"):
        vitprune.compress(tiny_vit(depth=2), DATA, replay=tmp_path)


@pytest.mark.slow
def test_a_longer_time_limit_goes_on_from_the_steps_of_a_finished_run(tmp_path, limit_speed, monkeypatch):
    limit_speed(100)
    monkeypatch.setattr(compression, "MAX_STEPS", 2)
    options = JOINT | {"max_drop": 1, "out": tmp_path, "resume": True}
    first = vitprune.compress(tiny_vit(depth=3), DATA, time_limit=10, **options)
    assert vitprune.compress(tiny_vit(depth=3), DATA, time_limit=10, **options).steps == first.steps
    monkeypatch.setattr(compression, "MAX_STEPS", 3)
    longer = vitprune.compress(tiny_vit(depth=3), DATA, time_limit=20, **options)
    assert longer.steps[:-1] == first.steps and longer.speedup.measured > first.speedup.measured
    assert longer.seconds.total > first.seconds.total


def test_a_plan_is_told_in_words():
    plan = Plan((1, 2), (3,), 56, precisions={"a": "int8"})
    assert plan_in_words(plan) == (
        "The model works on images of 56 px, drops 2 attention layers and 1 GELU, and runs 1 layer in int8."
    )


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.slow
def test_ctrl_c_in_a_longer_run_leaves_the_delivered_model_whole(tmp_path, limit_speed, monkeypatch):
    """The model is a library's CNN, whose steps open again without a `Pruner`."""
    limit_speed(100)
    monkeypatch.setattr(compression, "MAX_STEPS", 1)
    monkeypatch.setattr(Pacer, "seconds_left", property(lambda self: 0.5 + self.step_seconds))
    monkeypatch.setattr(Pacer, "steps_left", lambda *_: 1)
    data = TensorDataset(torch.randn(40, 3, 32, 32, generator=torch.Generator().manual_seed(0)))
    options = JOINT | {"levers": "width", "img_size": 32, "speedup": 1.5, "max_drop": 100, "epochs": None}
    options |= {"out": tmp_path, "resume": True}
    first = vitprune.compress(tiny_resnet(), data, time_limit=10, **options)
    files = {name: (tmp_path / name).read_bytes() for name in first.files}
    monkeypatch.setattr(compression, "MAX_STEPS", 2)
    monkeypatch.setattr(compression, "matches_teacher", lambda *_: False)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("vitprune.pipeline.verify", interrupt)
        vitprune.compress(tiny_resnet(), data, time_limit=20, **options)
    assert files == {name: (tmp_path / name).read_bytes() for name in files}
    longer = vitprune.compress(tiny_resnet(), data, time_limit=20, **options)
    assert len(longer.steps) == 2 and longer.searchers == first.searchers
    with pytest.raises(InputError, match="has --time-limit 20"):
        vitprune.compress(tiny_resnet(), data, **options)


@pytest.mark.slow
def test_a_floor_that_takes_only_small_images_is_cut_on_a_runtime_with_a_proxy(tmp_path, limit_speed):
    limit_speed(100)
    options = JOINT | {"runtime": "openvino", "levers": "resolution,depth,bits", "max_drop": 1, "epochs": 0}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compression, "MAX_STEPS", 2)
        vitprune.compress(tiny_vit(depth=2), DATA, out=tmp_path, **options)
    assert json.loads((tmp_path / "profile.json").read_text())["base"]["image_size"] == 8


@pytest.mark.parametrize(("has_time", "validations"), [(True, 3), (False, 1)])
def test_a_finetuning_draws_its_curve_only_with_time_to_spare(has_time, validations, tmp_path, monkeypatch):
    class Tags(vitprune.Progress):
        def scalar(self, tag, *_):
            tags.append(tag)

    tags = []
    monkeypatch.setattr(Pacer, "has_time", lambda _, name, *__, **___: has_time or "curve" not in name)
    write_json(plan := tmp_path / "plan.json", Plan((1,), (2,)))
    flags = {"plan": plan, "epochs": 3, "runtime": "fake", "out": tmp_path / "run"}
    vitprune.compress(tiny_vit(), DATA, progress=Tags(), **flags)
    # The first point is that of the starting weights.
    assert tags.count("finetune/selection_accuracy") == 1 + validations


def test_the_teachers_outputs_are_not_computed_without_time_to_train_on_them(tmp_path, monkeypatch):
    monkeypatch.setattr(Teacher, "_read", lambda *_: pytest.fail("the teacher was read"))
    write_json(plan := tmp_path / "plan.json", Plan((1,), (2,)))
    result = vitprune.compress(
        tiny_vit(), DATA, plan=plan, time_limit=0.01, runtime="fake", out=tmp_path / "run"
    )
    assert result.verified_file and not result.recovery.epochs
