"""The real runtimes: each exported file, opened in a new process, scores as reported."""

import json
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torchvision.datasets import ImageFolder

import vitprune
from tests.helpers import slow, tiny_vit
from tests.joint_models import tiny_resnet
from vitprune import InputError, Plan, Result
from vitprune.cli import main
from vitprune.core.card import Preprocessing
from vitprune.core.deployment import Deployment
from vitprune.core.storage import read_json, write_json
from vitprune.data.images import evaluation_transform
from vitprune.runtimes import compiled, openvino_imports
from vitprune.runtimes.base import runtime_for
from vitprune.serving import export as exporting
from vitprune.serving.inference import predict_files

PLAN = Plan((1,), (2,), image_size=12, linear_precision="int8")
OPTIONS = {"epochs": 0, "num_threads": 1, "skip_accuracy_check": True}
SERVER = """
import json, sys
import numpy as np
sys.modules.update(vitprune=None, timm=None, openvino_telemetry=None)
file, hint, inputs = sys.argv[1], sys.argv[2], np.load(sys.argv[3])
if file.endswith("onnx"):
    import onnxruntime
    session = onnxruntime.InferenceSession(file)
    run = lambda batch: session.run(None, {session.get_inputs()[0].name: batch})[0]
elif file.endswith("xml"):
    import openvino
    model = openvino.compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": hint})
    run = lambda batch: model(batch)[0]
else:
    import torch
    model = torch.export.load(file).module()
    run = lambda batch: model(torch.from_numpy(batch))
print(json.dumps([int(run(each[None]).argmax()) for each in inputs]))
"""


@pytest.fixture(scope="module", params=["onnx", slow("openvino")])
def run(request, images, tmp_path_factory):
    """A random head of three classes, so that the accuracy follows each answer."""
    folder, model = tmp_path_factory.mktemp(request.param), tiny_vit(num_classes=3)
    write_json(folder / "plan.json", PLAN)
    options = OPTIONS | {
        "runtime": request.param,
        "plan": folder / "plan.json",
        "max_drop": 100,
        "batch_size": 1,
    }
    vitprune.optimize(model, images, out=folder / "run", **options)
    return folder / "run"


def served_accuracy(file, inputs, labels, dtype):
    np.save(saved := file.with_name("inputs.npy"), np.stack(inputs))
    hint = {"bfloat16": "bf16", "float16": "f16"}.get(dtype, "f32")
    picks = json.loads(subprocess.check_output([sys.executable, "-c", SERVER, file, hint, saved]))
    return 100 * np.mean(np.equal(picks, labels))


@pytest.mark.parametrize(
    "flags",
    [
        "onnx",
        "onnx --float",
        "onnx --with-preprocessing",
        "openvino",
        "openvino --with-preprocessing",
        slow("openvino --float"),
        slow("pt2"),
    ],
)
def test_exported_file_scores_as_reported_in_a_new_process(run, flags, images, tmp_path, capsys):
    capsys.readouterr()
    assert main(["export", str(run), "--out", str(tmp_path), "--json", "--format", *flags.split()]) == 0
    exported, result = json.loads(capsys.readouterr().out), json.loads((run / "result.json").read_text())
    preprocessing = Preprocessing(**json.loads((tmp_path / "model.json").read_text())["preprocessing"])
    test = ImageFolder(
        images / "test", np.array if "preprocessing" in flags else evaluation_transform(preprocessing)
    )
    file, is_the_runs = tmp_path / exported["file"], flags == result["deployment"]["runtime"]
    dtype = exported["dtype"]
    assert preprocessing.input_size == [3, 16, 16]
    assert exported["accuracy"] == pytest.approx(
        served_accuracy(file, [each for each, _ in test], test.targets, dtype)
    )
    assert exported["precision"] == ("float32" if "float" in flags or flags == "pt2" else "int8")
    assert exported["is_timed"] == is_the_runs
    if is_the_runs:
        assert exported["accuracy"] == pytest.approx(result["pruned"]["accuracy"])
        assert dtype == result["deployment"].get("dtype", "float32")
    if flags == "onnx --float":
        assert {node.domain for node in onnx.load(file).graph.node} == {""}


def test_export_copies_the_file_that_was_timed_unless_told_otherwise(run, tmp_path):
    assert main(["export", str(run), "--out", str(tmp_path)]) == 0
    timed = json.loads((run / "result.json").read_text())["verified_file"]
    assert {file.name for file in tmp_path.glob("model.*")} - {"model.json", "model.bin"} == {timed}
    for file in tmp_path.glob("model.*"):
        assert file.read_bytes() == (run / file.name).read_bytes()
    batches = "in batches of exactly 1" if timed == "model.xml" else "at any batch size"
    assert f"`{timed}` takes float32 images of shape" in (card := (run / "README.md").read_text())
    assert batches in card


ALONE = """
import runpy, sys
absent = sys.argv.pop(1).split(",")
sys.modules.update(dict.fromkeys(absent))
script = runpy.run_path(sys.argv.pop(1))
script["main"].__globals__.update(WARM_UP_SECONDS=0.01, BENCHMARK_SECONDS=0.05)
script["main"]()
"""


@pytest.mark.parametrize("flags", [None, ["--with-preprocessing"]], ids=str)
@pytest.mark.slow
def test_the_script_serves_and_times_the_measured_file_with_its_runtime_alone(
    run, flags, images, tmp_path, capsys
):
    folder, files = tmp_path if flags else run, sorted(map(str, (images / "test").glob("*/*.png")))
    assert not flags or main(["export", str(run), "--out", str(folder), *flags]) == 0
    other = "onnxruntime" if (run / "model.xml").exists() else "openvino"
    script = [sys.executable, "-c", ALONE, f"torch,vitprune,onnx,{other}", folder / "predict.py"]
    capsys.readouterr()
    assert main(["predict", str(run), *files]) == 0
    expected, found = (
        [line.split("\t") for line in each.splitlines()]
        for each in (capsys.readouterr().out, subprocess.check_output([*script, *files], text=True))
    )
    assert np.mean([a[:2] == b[:2] for a, b in zip(expected, found, strict=True)]) >= (0.9 if flags else 1)
    assert re.match(r"Measured: median \d", subprocess.check_output([*script, "--benchmark"], text=True))


def test_predict_gives_each_image_the_answer_that_it_gets_alone(run, images):
    files = sorted((images / "test").glob("*/0.png"))
    assert predict_files(run, files) == [predict_files(run, [file])[0] for file in files]


def test_the_baselines_latencies_agree_with_the_verdicts_speedups(run):
    result = read_json(run / "result.json", Result)
    latencies_ms = {each.name: each.latency_ms for each in result.baselines}
    for name, speedup in (
        ("given", result.speedup_over_given),
        (result.best_baseline, result.speedup_over_best),
    ):
        assert latencies_ms[name] / result.pruned.latency_ms == pytest.approx(speedup.measured)


def test_eval_repeats_the_runs_accuracy_on_its_runtime(run, capsys):
    capsys.readouterr()
    assert main(["eval", str(run), "--json"]) == 0
    measured, result = json.loads(capsys.readouterr().out), json.loads((run / "result.json").read_text())
    assert (measured["accuracy"], measured["deployment"]) == (
        result["pruned"]["accuracy"],
        result["deployment"],
    )


def test_preprocessing_inside_is_tested_on_images_of_different_sizes(run, images, tmp_path, capsys):
    photos = shutil.copytree(images / "test", tmp_path / "photos")
    Image.open(photos / "red/0.png").resize((31, 17)).save(photos / "red/0.png")
    assert (
        main(
            [
                "export",
                str(run),
                "--out",
                str(tmp_path / "out"),
                "--with-preprocessing",
                "--data",
                str(photos),
            ]
        )
        == 0
    )
    assert "(33 images, the whole folder)" in capsys.readouterr().out


@pytest.mark.slow
def test_int8_convolutions_behind_the_preprocessing_score_as_in_their_run(images, tmp_path, capsys):
    write_json(tmp_path / "plan.json", Plan(precisions={"conv1": "int8", "layer1.0.conv1": "int8"}))
    options = OPTIONS | {"runtime": "onnx", "plan": tmp_path / "plan.json", "env": "JointCompress-v0"}
    result = vitprune.compress(tiny_resnet(), images, img_size=32, out=tmp_path / "run", **options)
    capsys.readouterr()
    flags = ["--out", str(tmp_path / "out"), "--with-preprocessing", "--json"]
    assert main(["export", str(tmp_path / "run"), *flags]) == 0
    assert json.loads(capsys.readouterr().out)["accuracy"] == pytest.approx(result.pruned.accuracy, abs=4)


def test_a_failed_export_can_be_tried_again_in_the_same_folder(run, tmp_path, monkeypatch):
    def fail(*_):
        raise InputError("An image is damaged.")

    command = ["export", str(run), "--out", str(tmp_path)]
    with monkeypatch.context() as patch:
        patch.setattr(exporting, "_measure", fail)
        assert main(command) == 2
    assert main(command) == 0


def test_export_refuses_a_class_that_the_model_does_not_know(run, images, tmp_path, capsys):
    photos = shutil.copytree(images / "test", tmp_path / "photos")
    (photos / "red").rename(photos / "rose")
    assert main(["export", str(run), "--out", str(tmp_path / "out"), "--data", str(photos)]) == 2
    assert "the class rose" in capsys.readouterr().err


def test_export_overwrites_nothing(run, capsys):
    assert main(["export", str(run), "--out", str(run)]) == 2
    assert "is not empty" in capsys.readouterr().err


@pytest.mark.parametrize("floors_crop", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        Preprocessing((3, 32, 32), (0.4, 0.5, 0.6), (0.2, 0.3, 0.25), 0.875),
        Preprocessing((3, 24, 40), (0.5,) * 3, (0.5,) * 3, 0.9, interpolation="bilinear"),
        Preprocessing((1, 32, 32), (0.5,), (0.5,), 1.0, "squash"),
        Preprocessing((3, 32, 32), (0.4, 0.6, 0.8), (0.5,) * 3, 1.0, "border", bgr=True),
    ],
    ids=str,
)
@pytest.mark.parametrize("runtime", ["onnx", "openvino"])
def test_preprocessing_inside_gives_pillows_pixels_to_a_level(settings, floors_crop, runtime):
    identity = torch.nn.Sequential(torch.nn.PReLU(init=1), torch.nn.Flatten())
    engine = runtime_for(Deployment("cpu", runtime, 1, 1)).build(
        identity, settings.input_size, traceable=True
    )
    engine = engine.with_preprocessing(SimpleNamespace(preprocessing=settings, floors_crop=floors_crop))
    rng = np.random.default_rng(0)
    for size in ((90, 61), (50, 77), (64, 64), (20, 27)):
        pixels = rng.integers(40, 216, (*size, settings.input_size[0]), np.uint8)
        expected = evaluation_transform(settings, floors_crop)(Image.fromarray(pixels.squeeze()))
        found = engine(torch.from_numpy(pixels[None])).numpy().reshape(expected.shape)
        assert (np.abs(found - expected.numpy()) * np.reshape(settings.std, (-1, 1, 1))).max() < 1.01 / 255


@pytest.mark.parametrize(
    ("runtime", "line"), [("openvino", "pip install openvino nncf"), ("compile", "apt install g")]
)
def test_absent_runtime_is_left_out_of_auto_and_named_with_its_install_line(
    runtime, line, images, tmp_path, monkeypatch
):
    monkeypatch.setattr(openvino_imports, "find_spec", lambda _: None)
    monkeypatch.setattr(shutil, "which", lambda _: None)
    monkeypatch.setattr(compiled, "COMPILERS", {})
    with pytest.raises(InputError, match=line):
        vitprune.optimize(tiny_vit(), images, runtime=runtime, out=tmp_path)
    result = vitprune.optimize(tiny_vit(), images, latency_ms=1000, out=tmp_path, **OPTIONS)
    assert any(f"leave out {runtime}" in note and line in note for note in result.notes)
    assert {each.runtime for each in result.baselines} == {"torch", "onnx", "fake"}


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["torch", "compile"])
def test_a_16_bit_deployment_is_judged_against_the_float32_model(runtime, images, tmp_path):
    write_json(tmp_path / "plan.json", Plan((1,), merge=(3,)))
    options = OPTIONS | {"plan": tmp_path / "plan.json", "runtime": runtime, "dtype": "bfloat16"}
    result = vitprune.compress(tiny_vit(), images, out=tmp_path / "run", **options)
    assert str(result.deployment).startswith(f"cpu, {runtime} with bfloat16 for floats")
    assert result.pruned.accuracy > 90
    assert next(vitprune.load(tmp_path / "run").parameters()).dtype == torch.float32
