"""Search here, deploy there."""

import json
import shutil
from dataclasses import replace

import pytest

from tests.test_run import BRIEF, stored
from vitprune.cli import main
from vitprune.compression import model_timing
from vitprune.core.layout import KernelCost
from vitprune.core.profile import LatencyTable
from vitprune.core.result import Estimate
from vitprune.core.storage import read_json, write_json
from vitprune.evaluator import evaluator
from vitprune.pruning.repair.activations import ActivationCache
from vitprune.runtimes import timing

SEARCH = [*BRIEF, "--algo", "exact", "--compare", "none", "--epochs", "0", "--speedup", "2"]


@pytest.fixture(scope="module")
def measured(model_flags, tmp_path_factory):
    path = tmp_path_factory.mktemp("target") / "latency.json"
    assert main(["latency", *model_flags, "-b", "3", "--num-threads", "1", "--out", str(path)]) == 0
    return path


@pytest.fixture(scope="module")
def table(measured):
    """A device on which only attention takes time, unlike any real one."""
    real, path = read_json(measured, LatencyTable), measured.with_name("odd.json")
    # Each attention layer takes 10 ms, and 2.6 ms for the class token alone.
    layers = [
        replace(each, costs=(KernelCost("float32", 1, 1, 5.0 if "attn" in each.name else 1e-4),))
        for each in real.profile.layers
    ]
    times = replace(real.profile, layers=tuple(layers), timings=(), latency_ms=40, between_ms=0)
    write_json(path, replace(real, machine="odd chip", profile=times))
    return path


@pytest.fixture(scope="module")
def run(model_flags, images, table, tmp_path_factory):
    root = tmp_path_factory.mktemp("searched")
    data = shutil.copytree(images, root / "images")
    flags = [*model_flags, "--data", str(data), *SEARCH, "--latency-table", str(table)]
    with pytest.MonkeyPatch.context() as patch:
        for module, name in ((evaluator, "time_side_by_side"), (model_timing, "time_side_by_side")):
            patch.setattr(module, name, lambda *_, **__: pytest.fail("The search timed this machine."))
        patch.setattr(timing, "speedup_interval", lambda *_: Estimate(1.1, 1.0, 1.2))
        assert main(["run", *flags, "--out", str(root / "run")]) == 0
    shutil.rmtree(data)
    return root / "run"


def test_the_table_alone_steers_the_search_and_decides_the_verdict(run):
    result = stored(run)
    kept = 4 - len(result["plan"]["attention"])
    assert kept == 2
    assert result["on_target"]["predicted_speedup"] == pytest.approx(40 / 12.6, rel=0.01)
    assert (result["on_target"]["machine"], result["on_target"]["deployment"]["batch_size"]) == (
        "odd chip",
        3,
    )
    assert result["deployment"]["batch_size"] == 8
    assert result["speedup"] == {"measured": 1.1, "low": 1.0, "high": 1.2}
    assert (result["target"], result["target_met"]) == ({"speedup": 2}, True)
    assert "measured_speedup" not in result["searchers"][0]


@pytest.mark.parametrize(("low", "status"), [(2.1, 0), (1.9, 3)])
def test_eval_gives_the_verdict_on_the_target_without_images(run, monkeypatch, capsys, low, status):
    monkeypatch.setattr(timing, "speedup_interval", lambda *_: Estimate(2.2, low, 2.3))
    capsys.readouterr()
    assert main(["eval", str(run), "--json"]) == status
    printed = json.loads(capsys.readouterr().out)
    assert printed["speedup"]["predicted"] == stored(run)["on_target"]["predicted_speedup"]
    assert (printed["images"], printed["deployment"]["batch_size"]) == (0, 3)


def test_eval_with_images_repeats_the_accuracy(run, images, capsys):
    main(["eval", str(run), "--data", str(images)])
    printed = capsys.readouterr().out
    assert f"accuracy: {stored(run)['pruned']['accuracy']:.2f}%" in printed
    assert "x measured here" in printed


def test_a_profile_is_searched_for_another_device_without_weights(run, measured, tmp_path):
    flags = ["--profile", str(run), "--latency-table", str(measured), "--stop-after", "search"]
    assert main(["run", *flags, *SEARCH[:-2], "--budget", "2", "--out", str(tmp_path)]) == 0
    assert stored(tmp_path)["on_target"]["machine"] == read_json(measured, LatencyTable).machine
    assert (
        stored(tmp_path, "profile.json")["timings"]
        == stored(measured.parent, measured.name)["profile"]["timings"]
    )


def test_optimize_takes_the_table_of_a_runtime_without_int8(model_flags, images, measured, tmp_path):
    flags = [*model_flags, "--data", str(images), "--latency-table", str(measured), "--out", str(tmp_path)]
    flags += ["--env", "ViTPrune-v0", "--stop-after", "profile", "--epochs", "0", "--levers", "depth"]
    assert main(["optimize", *flags]) == 0
    assert stored(tmp_path)["best_baseline"] == "torch-float32"


@pytest.mark.slow
def test_an_int8_model_is_searched_for_another_device(model_flags, images, tmp_path):
    table, flags = tmp_path / "latency.json", [*model_flags, "--runtime", "fake", "--levers", "depth,bits"]
    assert main(["latency", *flags, "--out", str(table)]) == 0
    flags += ["--data", str(images), *SEARCH, "--latency-table", str(table)]
    assert main(["run", *flags, "--out", str(tmp_path / "run")]) == 0
    result = stored(tmp_path / "run")
    assert result["plan"]["linear_precision"] == "int8"
    assert result["on_target"]["predicted_speedup"] == pytest.approx(result["speedup"]["measured"], rel=0.02)


def test_a_profile_with_foreign_timings_needs_its_table(model_flags, images, run, tmp_path, capsys):
    flags = [*model_flags, "--data", str(images), *SEARCH, "-b", "3", "--profile", str(run)]
    assert main(["run", *flags, "--out", str(tmp_path)]) == 2
    assert "timings of another machine (odd chip)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (["--model-kwargs", "num_heads=4"], "is of another model"),
        (["--task", "features"], "is of another model"),
        (["--levers", "tokens"], "has costs only for --levers depth"),
        (["--levers", "depth,bits", "--runtime", "fake"], "has costs only for --levers depth"),
        (["--env", "JointCompress-v0"], "is of ViTPrune-v0"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(
    model_flags, images, table, tmp_path, monkeypatch, capsys, extra, cause
):
    monkeypatch.setattr(ActivationCache, "__init__", lambda *_: pytest.fail("The long work began."))
    flags = [*model_flags, "--data", str(images), "--latency-table", str(table), "--out", str(tmp_path)]
    assert main(["run", *flags, *extra]) == 2
    assert f"--latency-table {table} {cause}" in capsys.readouterr().err
