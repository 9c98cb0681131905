"""The benchmark scripts on a tiny model, so that they still run when hours are to be spent on them."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from benchmarks import (
    beyond_int8,
    frontier,
    ground_truth,
    latency,
    peers,
    policy,
    predictor,
    served,
    workloads,
)
from benchmarks.frontier_record import OURS, Frontier, Point, Spent, table
from benchmarks.pretraining import Schedule
from tests.helpers import TINY, TINY_NAME, tiny_vit
from vitprune import InputError, Plan, budget
from vitprune.compression import model_timing
from vitprune.core.config import Config
from vitprune.core.result import Estimate
from vitprune.core.storage import read_json, write_json
from vitprune.data.labels import NO_LABEL
from vitprune.evaluator import teacher
from vitprune.predictor.measured import all_masks
from vitprune.predictor.problem import Problem
from vitprune.pruning.recipes.quick import HeadLogits
from vitprune.runtimes import eager
from vitprune.runtimes.timing import Repeats


@pytest.fixture
def config(images, tmp_path, monkeypatch):
    """Takes dinov2-cifar10's place."""
    save_file(tiny_vit(num_classes=3).state_dict(), tmp_path / "dense.safetensors")
    config = Config(TINY_NAME, tmp_path / "dense.safetensors", TINY | {"num_classes": 3}, data=images)
    config = replace(
        config,
        num_threads=torch.get_num_threads(),
        algo="map",
        compare=(),
        evaluations=1,
        skip_accuracy_check=True,
    )
    reference = workloads.Reference(config, False, workloads.ImageBudget(20, 25, 64, 64, 30))
    monkeypatch.setitem(workloads.WORKLOADS, "dinov2-cifar10", reference)
    monkeypatch.setattr(workloads, "ROOT", tmp_path)
    monkeypatch.setattr(workloads, "RESULTS", tmp_path / "benchmarks" / "results")
    monkeypatch.setattr(eager, "device_timer", lambda launch, device: lambda: 1.0)
    return config


@pytest.fixture
def command(config, monkeypatch, capsys):
    def run(script, *flags):
        monkeypatch.setattr(sys, "argv", ["benchmark", "--workload", "dinov2-cifar10", *flags])
        script.main()
        return capsys.readouterr().out

    return run


@pytest.mark.slow
def test_frontier_measures_every_method_once_and_then_only_reports(config, tmp_path, monkeypatch, capsys):
    flags = beyond_int8.OVER_BEST | {"runtime": "onnx", "speedup": 1, "max_drop": 99, "time_limit": 0.1}
    write_json(tmp_path / "plan.json", Plan(image_size=8))
    flags |= {"plan": tmp_path / "plan.json", "skip_accuracy_check": True}
    monkeypatch.setattr(beyond_int8, "CASES", {"tiny": beyond_int8.Case("Tiny", "dinov2-cifar10", flags)})
    monkeypatch.setattr(served, "speedup_alone", lambda *_: None)
    monkeypatch.setattr(frontier, "REPEATS", Repeats(0.01))
    monkeypatch.setattr(frontier.Bench, "_is_fast_enough", lambda *_: True)
    monkeypatch.setattr(sys, "argv", ["benchmark", "--case", "tiny"])
    frontier.main()
    stored = read_json(path := tmp_path / "benchmarks/results/frontier-tiny.json", Frontier)
    assert [point.method for point in stored.points] == [OURS, *peers.PEERS]
    assert {len(point.correct) for point in stored.points} == {33}

    printed = capsys.readouterr().out
    monkeypatch.setattr(frontier, "Bench", None)
    frontier.main()
    assert printed.endswith(capsys.readouterr().out)
    write_json(path, replace(stored, machine="another CPU", points=stored.points[:1]))
    with pytest.raises(InputError, match="rows from another CPU"):
        frontier.main()


@pytest.mark.parametrize(("needed", "chosen"), [(1, "1"), (3, "3"), (9, "4")])
def test_a_peer_takes_its_mildest_setting_that_is_fast_enough(needed, chosen):
    settings = [partial(peers.Draft, name, None) for name in "1234"]
    assert peers.mildest(settings, lambda draft: int(draft.description) >= needed).description == chosen


def test_frontier_table_pairs_a_peer_with_ours_and_marks_a_miss():
    ours = Point(OURS, "plan", Estimate(2, 2, 2), "1100", Spent(0, 0, 0))
    peer = replace(ours, method="peer", correct="1110", speedup=Estimate(1.9, 1.8, 2.1))
    _, _, own, other, _ = table(Frontier("CPU", 2, "1111", (ours, peer)))
    assert "✗" not in own and "| 1.90x ✗ | 75.0 | +25.0 " in other


def test_a_checkpoint_that_the_data_root_lacks_is_trained_once(tmp_path, monkeypatch):
    trained_on = []

    def finetune(data, checkpoint, _):
        trained_on.append(data)
        checkpoint.touch()

    reference = workloads.Reference(Config(TINY_NAME, data=Path("photos")), finetune=finetune)
    monkeypatch.setitem(workloads.WORKLOADS, "tiny", reference)
    monkeypatch.setattr(workloads, "ROOT", tmp_path)
    configs = [workloads.located("tiny", Path("root")) for _ in range(2)]
    assert trained_on == [Path("root/photos")]
    assert {each.checkpoint for each in configs} == {tmp_path / "runs/tiny.safetensors"}


def test_a_workload_without_labels_keeps_only_those_of_the_test_images(config):
    workload = workloads.open_evaluator("dinov2-cifar10", config).workload
    for images in (workload.calibration, workload.selection.at(8)):
        assert {label for _, label in images} == {NO_LABEL}
    assert set(workload.test.labels) == {0, 1, 2}


@pytest.mark.parametrize("image_seconds", [1e-4, 10])
def test_the_pace_of_the_machine_has_no_say_in_a_benchmarks_images(config, monkeypatch, image_seconds):
    monkeypatch.setattr(budget, "_seconds_per_image", lambda *_, **__: image_seconds)
    assert (
        workloads.open_evaluator("dinov2-cifar10", config).repair_name
        == "quick repair on 20 images, scored on 25"
    )


@pytest.mark.slow
def test_a_whole_run_is_measured_once_and_stored_without_paths(config, tmp_path, monkeypatch, capsys):
    flags = beyond_int8.OVER_BEST | {"runtime": "fake", "speedup": 1.1, "max_drop": 99, "epochs": 0}
    flags |= {"algo": "greedy", "compare": (), "evaluations": 1, "skip_accuracy_check": True}
    monkeypatch.setattr(beyond_int8, "CASES", {"tiny": beyond_int8.Case("Tiny", "dinov2-cifar10", flags)})
    monkeypatch.setattr(sys, "argv", ["benchmark", "--out", str(tmp_path / "out")])
    beyond_int8.main()
    stored = tmp_path / "out/tiny.json"
    assert read_json(stored, beyond_int8.Record).result.target.speedup == 1.1
    assert str(tmp_path.parent) not in stored.read_text()

    printed = capsys.readouterr().out
    monkeypatch.setattr(beyond_int8, "pipeline", None)
    beyond_int8.main()
    assert capsys.readouterr().out == printed


@pytest.mark.slow
def test_a_delivered_file_and_its_baseline_are_each_timed_alone(config, tmp_path, monkeypatch):
    write_json(tmp_path / "plan.json", Plan(attention=(1,)))
    flags = beyond_int8.OVER_BEST | {"runtime": "onnx", "plan": tmp_path / "plan.json", "epochs": 0}
    case = beyond_int8.Case("Tiny", "dinov2-cifar10", flags | {"skip_accuracy_check": True})
    monkeypatch.setattr(beyond_int8, "CASES", {"tiny": case})
    monkeypatch.setattr(served, "ALTERNATIONS", 1)
    assert beyond_int8.measure("tiny", tmp_path, tmp_path).speedup_alone > 0


def test_a_peers_head_is_refitted_alike_whether_the_dense_logits_are_stored_or_not(config, monkeypatch):
    def refitted(stored_classes, kind):
        monkeypatch.setattr(teacher, "MAX_STORED_CLASSES", stored_classes)
        evaluator = workloads.open_evaluator("dinov2-cifar10", config)
        assert isinstance(evaluator.teacher.targets({}).logits, kind)
        draft = peers.last_blocks(evaluator)[0]()
        peers.refit_head(evaluator, draft)
        return draft.model.state_dict()

    torch.testing.assert_close(refitted(0, HeadLogits), refitted(3, torch.Tensor), rtol=0, atol=1e-3)


def test_width_peer_really_prunes_attention_and_ffn(config):
    block = peers._pruned(workloads.open_evaluator("dinov2-cifar10", config), 0.5).blocks[0]
    assert (block.attn.qkv.out_features, block.mlp.fc1.out_features) == (3 * 12, 48)


def test_width_peer_picks_the_same_channels_after_trying_another_width(config):
    evaluator = workloads.open_evaluator("dinov2-cifar10", config)
    before, _, after = (peers._pruned(evaluator, share).state_dict() for share in (0.5, 0.25, 0.5))
    torch.testing.assert_close(after, before, rtol=0, atol=0)


@pytest.mark.parametrize(("factor", "error"), [(1, "0.0%"), (2, "50.0%")])
def test_latency_error_is_nil_only_for_timings_that_agree(config, capsys, monkeypatch, factor, error):
    def timed(*arguments):
        return [replace(each, speedup=each.speedup / factor) for each in model_timing.time_plans(*arguments)]

    monkeypatch.setattr(latency, "time_plans", timed)
    latency.table_errors(workloads.open_evaluator("dinov2-cifar10", replace(config, runtime="fake")))
    assert f"Median error {error}" in capsys.readouterr().out


def test_ground_truth_with_shared_blocks_equals_each_plan_evaluated_alone(command, config, tmp_path):
    evaluator = workloads.open_evaluator("dinov2-cifar10", config)
    profile = workloads.timed_profile("dinov2-cifar10", evaluator)
    truth, first = ground_truth.measure(evaluator, profile, 2, tmp_path / "rows.npy"), profile.depth - 2
    for mask, speedup in list(zip(all_masks(2), truth.speedups, strict=True))[1:]:
        plan, whole = Plan.from_mask(mask), Plan.from_mask(np.pad(mask, (2 * first, 0)))
        assert truth.sample(plan).logit_error == pytest.approx(evaluator.sample(whole).logit_error, rel=2e-3)
        assert truth.screen(plan) == pytest.approx(evaluator.screen(whole), rel=2e-3)
        assert speedup in (0, pytest.approx(Problem.of(profile).latency_model.speedup(whole), rel=0.05))


@pytest.mark.filterwarnings("ignore:An input array is constant")
def test_predictor_is_ranked_on_plans_that_it_was_not_fitted_to(command, tmp_path):
    command(predictor, "--speedup", "1", "--plans", "4")
    held_out = read_json(tmp_path / "runs/predictor-dinov2-cifar10-1x.json", predictor.HeldOut)
    assert (
        len({each.plan for each in held_out.samples} - {each.plan for each in held_out.profile.samples}) == 4
    )


def test_policy_benchmark_trains_a_policy_that_never_beats_the_optimum(monkeypatch, tmp_path, capsys):
    flags = ["--train", "ViTPrune-v0", "--policies", str(tmp_path), "--out", str(tmp_path / "out.json")]
    monkeypatch.setattr(sys, "argv", ["policy", *flags])
    monkeypatch.setattr(policy, "TIMED_STEPS", 2)
    monkeypatch.setattr(policy, "ENVIRONMENTS", ["ViTPrune-v0"])
    monkeypatch.setitem(policy.SCHEDULES, "ViTPrune-v0", Schedule(1, 1, 1, batch=1, targets=1, rollouts=2))
    monkeypatch.setattr(policy.bundled, "splits", lambda _: {"training": ["dinov2-four-blocks-digits"]})
    policy.main()
    (row,) = read_json(tmp_path / "out.json", policy.Record).rows
    assert row.worst_regret_points > row.mean_regret_points > row.greedy_regret_points >= 0
    assert "| `dinov2-four-blocks-digits` | training |" in capsys.readouterr().out
