"""A target without torch: the bundle, its script, and `optimize` on the table that it writes."""

import json
import runpy
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch

from tests.helpers import TINY, TINY_NAME, random_images, slow, tiny_vit
from tests.test_run import stored
from vitprune import Plan
from vitprune.cli import main
from vitprune.compression.target_device import TargetDevice
from vitprune.core.deployment import Deployment
from vitprune.core.profile import LatencyTable
from vitprune.core.storage import read_json, write_json
from vitprune.runtimes.base import runtime_for
from vitprune.runtimes.openvino_imports import import_openvino
from vitprune.store.latency_bundle import Bundled, write_bundle

WITHOUT_TORCH = """
import runpy, sys
sys.modules.update(dict.fromkeys(("vitprune", "torch", "timm", "onnx", "PIL")))
del sys.argv[0]
script = runpy.run_path(sys.argv[0])
script["main"].__globals__["BLOCK_SECONDS"] = 1e-4
script["main"]()
"""


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target") / "bundle"
    torch.save(tiny_vit(depth=2).state_dict(), weights := folder.with_name("dense.pth"))
    arguments = [f"{name}={value}" for name, value in (TINY | {"depth": 2}).items()]
    flags = ["--model", TINY_NAME, "--checkpoint", str(weights), "--model-kwargs", *arguments]
    assert main(["latency", *flags, "--bundle", str(folder)]) == 0
    return folder, flags


@pytest.fixture(scope="module")
def table(bundle):
    path = bundle[0].with_name("latency.json")
    flags = ["--num-threads", "3", "--out", path]
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH, bundle[0] / "measure.py", *flags], check=True)
    return path


@pytest.mark.slow
def test_the_script_needs_no_torch_and_times_baselines_sizes_and_merges(table):
    read = read_json(table, LatencyTable)
    plans = [each.plan for each in read.profile.timings]
    assert set(read.baselines) == {"onnx-int8", "onnx-int8-tuned"}
    assert read.profile.deployment == Deployment("cpu", "onnx", 1, 3)
    assert {each.image_size for each in plans} == {None, 12, 8}
    assert any(each.merge for each in plans) and any(each.widths for each in plans)


@pytest.mark.slow
def test_the_script_gives_each_model_its_own_ratio_and_scales_the_kernels(bundle):
    measure = runpy.run_path(bundle[0] / "measure.py")["measure"]
    manifest = json.loads((bundle[0] / "bundle.json").read_text())
    before = manifest["table"]["profile"]
    share = before["layers"][0]["costs"][0]["latency_ms"] / before["latency_ms"]
    measure.__globals__["open_model"] = lambda path, *_: 50 / (int(path.stem) + 1)
    measure.__globals__["block_ms"] = lambda milliseconds: milliseconds
    table = measure(bundle[0], manifest, 1)
    speedups = [*table["baselines"].values(), *(each["speedup"] for each in table["profile"]["timings"])]
    assert speedups == pytest.approx(range(2, len(manifest["models"]) + 1))
    assert table["profile"]["latency_ms"] == pytest.approx(50)
    assert table["profile"]["layers"][0]["costs"][0]["latency_ms"] == pytest.approx(50 * share)


@pytest.mark.parametrize("name", [slow("onnx"), slow("openvino")])
def test_bundled_models_share_their_weights_and_keep_their_outputs(table, tmp_path, name):
    runtime, images = runtime_for(Deployment("cpu", name, 2, 1)), random_images(2)
    engines = [runtime.build(tiny_vit(seed=seed), (3, 16, 16), traceable=True) for seed in (0, 1, 0)]
    read = read_json(table, LatencyTable)
    read = replace(read, profile=replace(read.profile, deployment=runtime.deployment))
    write_bundle(tmp_path, read, [Bundled(each, images.shape, Plan()) for each in engines], None)
    for number, engine in enumerate(engines):
        if name == "onnx":
            session = onnxruntime.InferenceSession(tmp_path / f"{number}.onnx")
            outputs = session.run(None, {"images": images.numpy()})[0]
        else:
            core = import_openvino().Core()
            model = core.read_model(tmp_path / f"{number}.xml", tmp_path / "weights.bin")
            outputs = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(images.numpy())[0]
        np.testing.assert_allclose(outputs, engine(images), atol=1e-5)
    assert (tmp_path / "weights.bin").stat().st_size < 2.1 * engines[0].size_bytes


def optimize(bundle, images, table, out, *extra):
    flags = [*bundle[1], "--data", str(images), "--latency-table", str(table), "--out", str(out)]
    return main(["optimize", *flags, "--epochs", "0", "--max-drop", "100", "--num-threads", "1", *extra])


@pytest.fixture
def odd_table(table, tmp_path):
    """On this device plain int8 is three times as fast as float, and a model's time follows its pixels."""
    read = read_json(table, LatencyTable)
    timings = [
        replace(
            each, speedup=(16 / (each.plan.image_size or 16)) ** 2 * (2.9 if each.plan.is_quantized else 1)
        )
        for each in read.profile.timings
        if each.plan.in_float == Plan(image_size=each.plan.image_size)
    ]
    profile = replace(read.profile, timings=tuple(timings))
    baselines = {"onnx-int8": 3.0, "onnx-int8-tuned": 2.9}
    write_json(
        path := tmp_path / "odd.json", replace(read, machine="odd chip", profile=profile, baselines=baselines)
    )
    return path


@pytest.mark.slow
def test_optimize_delivers_the_tables_baseline_where_that_is_fast_enough(bundle, images, odd_table, tmp_path):
    assert optimize(bundle, images, odd_table, tmp_path / "run", "--speedup", "2.95") == 0
    result = stored(tmp_path / "run")
    assert (result["found_by"], result["on_target"]["predicted_speedup"]) == ("onnx-int8", 3)
    assert [each["speedup"] for each in result["baselines"]] == pytest.approx([1, 3, 2.9])
    assert {each["timed_on"] for each in result["baselines"]} == {"odd chip"}
    assert "speedup_over_given" not in result


@pytest.mark.slow
def test_optimize_shrinks_the_image_for_the_target_and_its_script_shows_the_prediction(
    bundle, images, odd_table, tmp_path, capsys, monkeypatch
):
    run = tmp_path / "run"
    assert optimize(bundle, images, odd_table, run, "--speedup", "2", "--relative-to", "best") == 0
    there = stored(run)["on_target"]
    assert stored(run)["plan"]["image_size"]
    assert there["predicted_speedup_over_best"] == pytest.approx(there["predicted_speedup"] / 3)
    assert there["predicted_speedup_over_best"] >= 2
    in_table = (each for each in read_json(odd_table, LatencyTable).profile.timings if each.plan.image_size)
    device = TargetDevice(odd_table, "JointCompress-v0")
    assert all(device.speedup(each.plan) == pytest.approx(each.speedup, rel=1e-6) for each in in_table)
    assert capsys.readouterr().out.startswith("Predicted on the target")

    script = runpy.run_path(run / "predict.py")
    script["main"].__globals__.update(WARM_UP_SECONDS=0.01, BENCHMARK_SECONDS=0.01)
    monkeypatch.setattr(sys, "argv", ["predict.py", "--benchmark"])
    script["main"]()
    assert f"{there['predicted_latency_ms']:.3f} ms" in capsys.readouterr().out
    assert script["SERVED"]["threads"] == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (["--relative-to", "given"], "--relative-to same or best"),
        (["--runtime", "torch"], "Leave out --runtime"),
    ],
)
def test_flags_that_the_table_cannot_serve_are_refused(bundle, images, table, tmp_path, capsys, extra, cause):
    assert optimize(bundle, images, table, tmp_path, *extra) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("extra", "cause"), [([], "is not empty"), (["--runtime", "torch"], "onnx or openvino")]
)
def test_a_bad_bundle_is_refused_before_the_model_is_read(tmp_path, capsys, extra, cause):
    (tmp_path / "mine.txt").touch()
    assert main(["latency", "--model", "absent", "--bundle", str(tmp_path), *extra]) == 2
    assert cause in capsys.readouterr().err
