"""`vitprune optimize`, on runtimes with computed latencies: the baselines, the targets and the verdicts."""

import json
import shlex
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils.data import TensorDataset

import vitprune
from tests import fake_runtime
from tests.fake_runtime import SECONDS_PER_MAC, FakeEngine
from tests.helpers import random_images, slow, tiny_vit
from tests.models.trained import open_evaluator, write_folder
from vitprune import InputError, Plan, Progress
from vitprune.cli import build_parser, main
from vitprune.compression import loop as compression
from vitprune.compression import opening
from vitprune.compression.steps import Outcome
from vitprune.core.config import DEPTH_ENV, ENVIRONMENTS, JOINT_ENV, OPTIMIZE_SEARCH, Config
from vitprune.core.result import Estimate
from vitprune.core.storage import read_json, write_json
from vitprune.core.verdict import with_verdict
from vitprune.data.datasets import read_dataset
from vitprune.evaluator.baselines import Baselines
from vitprune.pruning.sizes import count_macs
from vitprune.report.summary import print_result
from vitprune.runtimes import RUNTIMES

BRIEF = {"algo": "greedy", "compare": "none", "evaluations": 1, "epochs": 0, "num_threads": 1}
FLAGS = [word for name, value in BRIEF.items() for word in (f"--{name.replace('_', '-')}", str(value))]
IMAGES = random_images(100)
GIVEN_MS = 2000 * SECONDS_PER_MAC * count_macs(tiny_vit(depth=2), (3, 16, 16))


class Figures(Progress):
    def __init__(self):
        self.events = []

    def figures(self, text):
        self.events.append(text)

    def task(self, title, total):
        self.events.append(title)
        return super().task(title, total)


@pytest.fixture(autouse=True)
def runtimes(monkeypatch):
    for name in ("openvino", "compile"):
        monkeypatch.delitem(RUNTIMES, name)
    monkeypatch.setitem(RUNTIMES, "torch", f"{fake_runtime.__name__}:FakeEager")
    monkeypatch.setitem(RUNTIMES, "onnx", RUNTIMES["fake"])


@pytest.fixture
def compiler(monkeypatch):
    monkeypatch.setitem(RUNTIMES, "compile", f"{fake_runtime.__name__}:FakeCompiler")


@torch.no_grad()
def model():
    """Its answers spread over the classes."""
    dense = tiny_vit(depth=2)
    dense.head.bias -= dense(IMAGES).mean(dim=0)
    return dense


def optimize(out, **options):
    return vitprune.optimize(model(), TensorDataset(IMAGES), out=out, **BRIEF | options)


def test_a_baseline_that_meets_the_target_is_delivered_with_no_search(tmp_path):
    result = optimize(tmp_path, speedup=3, progress=(progress := Figures()))
    assert (result.target_met, result.missed, result.found_by) == (True, (), result.best_baseline)
    assert result.best_baseline.endswith("int8") and not result.searchers
    assert (result.baselines[0].name, result.baselines[0].latency_ms) == ("given", pytest.approx(GIVEN_MS))
    assert result.speedup_over_given.measured == pytest.approx(GIVEN_MS / result.pruned.latency_ms)
    assert result.speedup_over_best.measured == pytest.approx(1)
    assert torch.equal(vitprune.load(tmp_path).forward_features(IMAGES), model().forward_features(IMAGES))
    assert not (tmp_path / "profile.json").exists()
    shown = next(index for index, event in enumerate(progress.events) if "for free" in event)
    assert shown < progress.events.index("Testing both models")


def test_a_delivered_float_baseline_runs_over_the_test_images_once(tmp_path):
    result = optimize(tmp_path, speedup=1, runtime="torch", progress=(progress := Figures()))
    assert (result.found_by, result.drop_points.measured) == ("given", 0)
    assert sum(each.startswith("Testing the") for each in progress.events) == 1


def test_a_float_baseline_whose_file_is_wrong_gets_no_verdict(tmp_path, monkeypatch):
    def open_negated(self, folder, load_model):
        (loaded := load_model()).head.weight.data.neg_()
        return self.build(loaded, ())

    monkeypatch.setattr(fake_runtime.FakeRuntime, "open", open_negated)
    with pytest.raises(vitprune.VitpruneError, match="would not compute"):
        optimize(tmp_path, speedup=1, runtime="torch")


def test_only_the_best_baseline_is_scored_beyond_the_tables_images(tmp_path, monkeypatch):
    monkeypatch.setitem(RUNTIMES, "floats", f"{fake_runtime.__name__}:FakeEager")
    choose, score, whole = opening.choose_budget, Baselines._outputs, []
    monkeypatch.setattr(opening, "choose_budget", lambda *given: replace(choose(*given), table_images=10))

    def counted(self, conversion, count):
        whole.extend([conversion.name] * (count is None))
        return score(self, conversion, count)

    monkeypatch.setattr(Baselines, "_outputs", counted)
    monkeypatch.setattr(Baselines, "_speed", lambda _, row: 1 + (row.conversion.name == "onnx-float32"))
    result = optimize(tmp_path, speedup=1.5)
    assert whole == [result.best_baseline]


@pytest.mark.parametrize(
    ("int8_ms", "best_is_int8", "floor_is_int8"),
    [
        ([0.9, 1.1, 0.99], False, False),
        ([0.98], True, False),
        ([0.5], True, True),
        ([0.5, 0.5, 0.5, 2], True, True),
    ],
)
def test_int8_is_chosen_only_where_it_is_surely_faster(
    int8_ms, best_is_int8, floor_is_int8, tmp_path, monkeypatch
):
    measure = Baselines._measure

    def retimed(self, offered):
        given, *rows = measure(self, offered)
        times = (np.resize(int8_ms if row.conversion.is_int8 else 1.0, 12) for row in rows)
        rows = [replace(row, times_ms=each) for row, each in zip(rows, times, strict=True)]
        return [replace(given, times_ms=np.full(12, 2.0)), *rows]

    monkeypatch.setattr(Baselines, "_measure", retimed)
    monkeypatch.setattr("vitprune.compression.sizing.LEFT_SHARE", 0)
    result = optimize(tmp_path, speedup=9, max_drop=100, levers="resolution,bits", runtime="onnx")
    assert ("int8" in result.best_baseline) == best_is_int8
    assert result.steps[0].plan.image_size and result.steps[0].plan.is_quantized == floor_is_int8


def test_a_baseline_that_loses_too_much_is_not_the_best(tmp_path, monkeypatch):
    call = FakeEngine.__call__
    monkeypatch.setattr(
        FakeEngine, "__call__", lambda self, images: call(self, images).roll(int(self._plan.is_quantized), 1)
    )
    result = optimize(tmp_path, speedup=1.5)
    assert result.best_baseline.endswith("float32") and result.found_by.endswith("float32")
    assert result.target_met


@pytest.mark.parametrize(("wrong", "side", "lost"), [(slice(1), "within", 5), (slice(-2, None), "over", 10)])
def test_a_row_that_all_the_images_judge_otherwise_is_noted(wrong, side, lost, tmp_path, monkeypatch):
    """int8 is wrong on one of the table's 10 images, or on two of the other 10."""
    choose = opening.choose_budget
    monkeypatch.setattr(opening, "choose_budget", lambda *given: replace(choose(*given), table_images=10))
    call = FakeEngine.__call__
    selection = torch.stack([each.read() for each in read_dataset(TensorDataset(IMAGES)).selection])

    def flawed(self, images):
        logits = call(self, images)
        is_wrong = (images[:, None] == selection[wrong]).flatten(2).all(2).any(1, keepdim=True)
        return torch.where(is_wrong & self._plan.is_quantized, logits.roll(1, 1), logits)

    monkeypatch.setattr(FakeEngine, "__call__", flawed)
    result = optimize(tmp_path, speedup=1.5, max_drop=6)
    assert any(
        f"{side} the limit of 6: it loses a measured {lost}.00 points" in each for each in result.notes
    )
    assert ("int8" in result.best_baseline) == (side == "within")


@pytest.mark.parametrize("env", [DEPTH_ENV, slow(JOINT_ENV)])
@pytest.mark.parametrize(
    "target",
    [
        {"speedup": 5},
        {"speedup": 1.5, "relative_to": "best"},
        {"speedup": 2.6, "relative_to": "same"},
        {"latency_ms": GIVEN_MS / 5},
    ],
    ids=str,
)
def test_the_search_aims_just_above_the_speed_that_is_asked(target, env, tmp_path):
    result = optimize(tmp_path, max_drop=100, env=env, **target)
    asked = target.get("speedup") or 5
    measured = result.asked_speedup if "speedup" in target else result.speedup_over_given
    assert result.target_met and result.searchers
    assert asked <= measured.measured <= 1.25 * asked
    assert result.speedup_over_given.measured == pytest.approx(2 * result.speedup.measured)


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("env", ENVIRONMENTS)
@pytest.mark.slow
def test_a_slow_runtime_is_profiled_on_its_proxy_and_judged_on_its_own_timing(env, tmp_path):
    result = optimize(tmp_path, max_drop=100, env=env, speedup=1.5, relative_to="best")
    assert (result.best_baseline, result.deployment.runtime) == ("compile-int8", "compile")
    assert json.loads((tmp_path / "profile.json").read_text())["deployment"]["runtime"] == "fake"
    assert 1.5 <= result.speedup_over_best.measured <= 1.9
    winner = next(each for each in result.searchers if each.name == result.found_by)
    assert winner.measured_speedup == pytest.approx(result.speedup.measured)


@pytest.mark.usefixtures("compiler")
def test_a_load_that_slows_int8_alone_leaves_trials_on_the_proxy_comparable(tmp_path, monkeypatch):
    evaluator = open_evaluator(write_folder(tmp_path), runtime="fake")
    evaluator.deploy_on(fake_runtime.FakeCompiler(replace(evaluator.workload.deployment, runtime="compile")))
    evaluator.use_as_proxy_reference(int8 := Plan(linear_precision="int8"))
    unloaded = FakeEngine.timer

    def loaded(self, images):
        timer = unloaded(self, images)
        return lambda: timer() * (2 if self._plan.is_quantized else 1)

    monkeypatch.setattr(FakeEngine, "timer", loaded)
    same = Plan(precisions=dict.fromkeys(evaluator.dense_engine.precisions(), "int8"))
    assert evaluator.speedup(same).measured == pytest.approx(evaluator.speedup(int8).measured)


def test_baselines_are_headed_agreement_where_only_the_test_images_have_labels(tmp_path, capsys):
    splits = read_dataset(TensorDataset(IMAGES, model()(IMAGES).argmax(dim=1)))
    calibration, selection = (
        [replace(each, class_id=None) for each in part] for part in (splits.calibration, splits.selection)
    )
    splits = replace(splits, calibration=calibration, selection=selection, may_be_seen=False)
    print_result(result := vitprune.optimize(model(), splits, out=tmp_path, speedup=3, **BRIEF))
    header = next(line for line in capsys.readouterr().out.splitlines() if line.startswith(" conversion"))
    assert result.metric == "top1" and "agreement" in header


def test_a_smaller_image_size_is_a_resize_inside_the_model(tmp_path):
    write_json(tmp_path / "plan.json", Plan(image_size=12))
    result = optimize(tmp_path / "run", plan=tmp_path / "plan.json")
    loaded, small = (
        vitprune.load(tmp_path / "run"),
        functional.interpolate(IMAGES, 12, mode="bicubic", antialias=True),
    )
    assert loaded.pretrained_cfg["input_size"] == (3, 16, 16)
    torch.testing.assert_close(loaded(IMAGES), loaded(small), atol=1e-4, rtol=0)
    assert result.pruned.macs == count_macs(loaded, (3, 12, 12)) + 3 * 12 * 16 * (16 + 12)


def test_a_pruned_model_that_a_baseline_beats_is_not_delivered(tmp_path, monkeypatch):
    def slow_and_poor(self, finished):
        return Outcome(self._evaluator.candidate(Plan(gelu=(0,))), "greedy")

    monkeypatch.setattr(compression.Compression, "compress", slow_and_poor)
    pooling = tiny_vit(depth=2, global_pool="avg")
    result = vitprune.optimize(pooling, TensorDataset(IMAGES), out=tmp_path, max_drop=50, **BRIEF)
    assert (result.found_by, result.plan.gelu) == (result.best_baseline, ())


def test_where_no_step_passes_the_best_baseline_is_delivered_though_it_loses_a_little(tmp_path, monkeypatch):
    def with_one_error(self, images):
        is_spoiled = self._plan.is_quantized and torch.equal(images, first)
        return call(self, images).roll(int(is_spoiled), 1)

    call, first = FakeEngine.__call__, read_dataset(TensorDataset(IMAGES)).selection[0].read()[None]
    monkeypatch.setattr(FakeEngine, "__call__", with_one_error)
    monkeypatch.setattr(compression, "too_few_images", lambda *_: "Too few.")
    result = optimize(tmp_path, max_drop=50)
    assert result.found_by == result.best_baseline and result.best_baseline.endswith("int8")
    assert next(each for each in result.baselines if each.name == result.found_by).accuracy < 100


@pytest.mark.parametrize("flags", [{"recipe": "paper"}, {"sample_epochs": 1, "algo": "map"}], ids=str)
def test_a_schedule_in_epochs_takes_the_place_of_the_default_time_limit(flags):
    config = Config.of({"optimize": True, "env": DEPTH_ENV, **flags})
    config.check_search()
    assert config.time_limit is None


def test_a_plan_that_only_quantizes_does_not_fill_the_time_limit(tmp_path):
    write_json(plan := tmp_path / "plan.json", Plan(linear_precision="int8"))
    result = optimize(tmp_path / "run", plan=plan, epochs=None, time_limit=2, runtime="onnx")
    assert result.recovery.epochs == 0


@pytest.mark.slow
def test_the_fastest_model_within_a_limit_is_no_slower_than_the_best_baseline(tmp_path):
    result = optimize(tmp_path, max_drop=90)
    assert result.searchers and result.speedup_over_best.measured > 1


@pytest.mark.parametrize("speedup", [20, 5000])
@pytest.mark.slow
def test_a_hopeless_target_gets_the_fastest_accurate_model_and_a_command_in_reach(
    speedup, model_flags, images, tmp_path, capsys
):
    (tmp_path / "photos").symlink_to(images / "train" / "red")
    flags = ["optimize", *model_flags, "--data", str(tmp_path / "photos"), *FLAGS, "--speedup", str(speedup)]
    assert main([*flags, "--out", str(tmp_path / "first")]) == 3
    printed, result = capsys.readouterr(), json.loads((tmp_path / "first/result.json").read_text())
    over = (
        "the model as given" if result["found_by"] == result["best_baseline"] else "the best free conversion"
    )
    assert printed.out.startswith("Measured: ") and f"as fast as {over}" in printed.out
    assert f"\nTarget MISSED: at least {speedup}x faster than the model as given" in printed.out
    assert "speedup" in result["missed"] or "max_drop" in result["missed"]
    assert result["next_command"] in printed.out
    assert max(len(line) for line in printed.out.splitlines() if "─" in line) <= 100
    words = shlex.split(result["next_command"])[1:]
    parsed, first = (vars(build_parser().parse_args(each)) for each in (words, flags))
    # The command leaves out the flags that are defaults.
    assert OPTIMIZE_SEARCH | parsed == first | {"speedup": parsed["speedup"]} and parsed["speedup"] < speedup
    if speedup == 5000:
        assert "is out of reach" in printed.err and result["missed"] == ["speedup"]


@pytest.mark.slow
def test_run_names_the_missed_limit_and_measures_baselines_only_on_request(tmp_path):
    options = BRIEF | {"runtime": "fake", "speedup": 3, "max_drop": 1}
    plain = vitprune.compress(model(), TensorDataset(IMAGES), out=tmp_path / "a", **options)
    assert (plain.missed, plain.baselines, plain.speedup_over_given) == (("speedup",), (), None)
    beside = vitprune.compress(model(), TensorDataset(IMAGES), out=tmp_path / "b", baselines=True, **options)
    assert (beside.plan, beside.deployment) == (plain.plan, plain.deployment)
    assert beside.speedup_over_given.measured == pytest.approx(2 * plain.speedup.measured)
    assert next(each for each in beside.baselines if each.name == beside.best_baseline).test_accuracy == 100


def test_run_refuses_a_latency_that_is_out_of_reach_in_its_own_unit(tmp_path):
    with pytest.raises(InputError, match=r"at most 0.001 ms, is out of reach.* at [\d.]+ ms"):
        vitprune.compress(
            model(), TensorDataset(IMAGES), out=tmp_path, runtime="fake", latency_ms=0.001, **BRIEF
        )


@pytest.mark.slow
def test_a_resumed_run_keeps_its_choice_of_baseline(tmp_path, monkeypatch):
    options = {"speedup": 5, "max_drop": 100, "resume": True}
    first = optimize(tmp_path, stop_after="profile", **options)
    monkeypatch.setattr(fake_runtime.FakeEager, "seconds_per_mac", 0.1 * SECONDS_PER_MAC)
    resumed = optimize(tmp_path, **options)
    assert resumed.best_baseline == first.best_baseline != "given"


@pytest.mark.parametrize("levers", ["all", "depth,width,bits"])
def test_int8_that_only_the_proxy_gains_from_is_left_out(levers, tmp_path, compiler, monkeypatch):
    monkeypatch.setattr(fake_runtime.FakeCompiler, "int8_share", 2.5)
    result = optimize(
        tmp_path, speedup=2.5, relative_to="best", max_drop=100, runtime="compile", levers=levers
    )
    assert not result.plan.is_quantized and 2.5 <= result.speedup_over_best.measured < 2.5 * 1.1


def test_help_fits_one_screen(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    with pytest.raises(SystemExit):
        main(["optimize", "--help"])
    assert len(capsys.readouterr().out.splitlines()) <= 25


def test_a_baseline_that_misses_on_the_test_images_gets_another_command(tmp_path):
    met = optimize(tmp_path, speedup=3)
    missed = with_verdict(
        replace(met, drop_points=Estimate(1.42, 0, 3)), read_json(tmp_path / "config.json", Config)
    )
    assert (missed.missed, missed.next_command) == (("max_drop",), "the same call with max_drop=1.5")
