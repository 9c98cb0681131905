"""The benchmark scripts on a tiny model, so that they still run when hours are to be spent on them."""

import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from benchmarks import frontier, latency, peers, ranking, whole_run, workloads
from benchmarks.frontier_record import OURS, Frontier, Point, Spent, table
from tests.helpers import TINY, TINY_NAME, tiny_vit
from vitprune.core.config import Config
from vitprune.core.result import Estimate, ImageCounts, Result
from vitprune.core.storage import read_json
from vitprune.inputs.images import NO_LABEL
from vitprune.runtimes import timing
from vitprune.stages import effort


@pytest.fixture
def config(images, tmp_path, monkeypatch):
    """Takes W1's place."""
    save_file(tiny_vit(num_classes=3).state_dict(), tmp_path / "dense.safetensors")
    config = Config(TINY_NAME, tmp_path / "dense.safetensors", TINY | {"num_classes": 3}, data=images)
    config = replace(config, num_threads=torch.get_num_threads(), algo="map", compare=(), evaluations=1)
    reference = workloads.Reference(config, False, 0.005, workloads.ImageBudget(20, 25, 64, 64, 30))
    monkeypatch.setitem(workloads.WORKLOADS, "W1", reference)
    monkeypatch.setattr(workloads, "ROOT", tmp_path)
    monkeypatch.setattr(timing, "_seconds", lambda call: (call(), 1.0)[1])
    return config


@pytest.fixture
def command(config, monkeypatch, capsys):
    def run(script, *flags):
        monkeypatch.setattr(sys, "argv", ["benchmark", "--workload", "W1", *flags])
        script.main()
        return capsys.readouterr().out

    return run


def test_frontier_measures_every_method_once_and_then_only_reports(command, tmp_path, monkeypatch):
    printed = command(frontier, "--speedups", "1")
    stored = read_json(tmp_path / "benchmarks/results/frontier-W1.json", Frontier)
    assert {point.method for point in stored.points} == {*frontier.METHODS, "ours + int8"}
    assert {len(point.correct) for point in stored.points} == {33}

    monkeypatch.setattr(frontier, "Bench", None)
    assert command(frontier, "--speedups", "1") == printed
    with pytest.raises(SystemExit, match="2"):
        command(frontier, "--recovery-minutes", "1")


def test_frontier_table_pairs_a_peer_with_ours_and_owns_up_to_mixed_machines():
    ours = Point(OURS, "plan", "torch", Estimate(2, 2, 2), "1100", 75, Spent(0, 0, 0), "one CPU", 2.0)
    peer = replace(ours, method="peer", correct="1110", machine="another")
    printed = table(Frontier("W1", 10, "1111", (ours, peer)))
    cells = next(line for line in printed.splitlines() if "peer" in line).split(" | ")
    assert (cells[4], cells[6][:5], cells[7][:5]) == ("75.0", "+25.0", "+25.0")
    assert "not equal work" in printed
    assert "not equal work" not in table(Frontier("W1", 10, "1111", (ours,)))


def test_a_workload_without_labels_keeps_only_those_of_the_test_images(config):
    workload = workloads.open_lab("W1", config).workload
    for images in (workload.calibration, workload.selection.at(8)):
        assert {label for _, label in images} == {NO_LABEL}
    assert set(workload.test.labels) == {0, 1, 2}


@pytest.mark.parametrize("image_seconds", [1e-4, 10])
def test_the_pace_of_the_machine_has_no_say_in_a_benchmarks_images(config, monkeypatch, image_seconds):
    monkeypatch.setattr(effort, "_seconds_per_image", lambda *_, **__: image_seconds)
    assert workloads.open_lab("W1", config).recovery == "quick repair on 20 images, scored on 25"


def test_whole_run_takes_its_share_of_the_images_and_reports_top1(command, tmp_path):
    printed = command(whole_run, "--speedup", "1", "--levers", "depth", "--image-share", "0.5")
    result = read_json(next(tmp_path.glob("runs/*/result.json")), Result)
    assert (result.metric, result.images) == ("top1", ImageCounts(45, 15, 17, 0))
    assert printed.rstrip().endswith("GB")


def test_width_peer_really_narrows_attention_and_ffn(config):
    block = peers._narrowed(workloads.open_lab("W1", config), 0.5).blocks[0]
    assert (block.attn.qkv.out_features, block.mlp.fc1.out_features) == (3 * 12, 48)


@pytest.mark.filterwarnings("ignore:An input array is constant")
def test_ranking_takes_distinct_plans_and_correlates_each_measure(command, tmp_path, monkeypatch):
    monkeypatch.setattr(ranking, "PLANS", 3)
    printed = command(ranking, "--speedup", "1", "--epochs", "0.2")
    rows = read_json(tmp_path / "benchmarks/results/ranking-W1.json", ranking.Ranking).rows
    assert len({row.plan for row in rows}) == 3
    assert len(printed.splitlines()) == 7


def test_latency_error_is_nil_where_every_model_takes_the_same_time(command):
    assert command(latency, "--settings").count("median error 0.0%, worst 0.0%") == 2
