"""The contract of a run, over every search space, lever and runtime."""

import json
from functools import cache

import onnx
import pytest
import torch
from sklearn.metrics import f1_score
from timm.data import create_transform
from torch.utils.data import TensorDataset
from torchvision.datasets import ImageFolder

import vitprune
from tests.helpers import FAMILIES, random_images, slow, tiny_model, tiny_vit
from tests.joint_models import tiny_resnet
from vitprune import InputError, Plan
from vitprune.cli import main
from vitprune.core.config import DEPTH_ENV, ENVIRONMENTS, JOINT_ENV
from vitprune.core.storage import write_json
from vitprune.pruning.levers import LEVERS
from vitprune.runtimes import RUNTIMES

SPEEDUP = 1.1
SEARCH = {"algo": "greedy", "compare": "none", "evaluations": 1, "epochs": 0.3, "num_threads": 1}
EXAMPLES = {
    "width": Plan(widths={"blocks.0.mlp.fc1": 32}),
    "depth": Plan(attention=(1,), gelu=(0,)),
    "tokens": Plan(merge=(3,)),
    "resolution": Plan(image_size=12),
    "bits": Plan(linear_precision="int8"),
}


def levers_of(plan):
    return {name for name, lever in LEVERS.items() if lever.is_used_by(plan)}


def int8_layers(run):
    return sum(node.op_type == "MatMulInteger" for node in onnx.load(run / "model.onnx").graph.node)


def small_vit():
    """It pools all its tokens, so that no dead ones give a speed-up without a lever."""
    return tiny_vit(depth=2, num_classes=3, global_pool="avg")


def unlabelled(model):
    return TensorDataset(random_images(60, model.patch_embed.img_size[0]))


@pytest.fixture(scope="module")
def searched(images, tmp_path_factory):
    """The run of a space and a lever on the fake runtime, whose speeds follow from the plan alone."""

    @cache
    def search(env, lever):
        options = {"env": env, "levers": lever, "speedup": SPEEDUP, "runtime": "fake", **SEARCH}
        out = tmp_path_factory.mktemp("searched")
        return vitprune.compress(small_vit(), images, skip_accuracy_check=True, out=out, **options), out

    return search


def test_every_lever_has_an_example():
    assert {name: levers_of(plan) for name, plan in EXAMPLES.items()} == {name: {name} for name in LEVERS}


@pytest.mark.parametrize("runtime", [name if name == "fake" else slow(name) for name in RUNTIMES])
@torch.compiler.set_stance("force_eager")
@pytest.mark.parametrize("lever", LEVERS)
@pytest.mark.parametrize("env", ENVIRONMENTS)
def test_a_lever_delivers_a_measured_model_or_is_refused_with_the_remedy(
    searched, images, env, lever, runtime, tmp_path, capsys
):
    options = {"env": env, "levers": lever, "runtime": runtime, "out": tmp_path / "run", **SEARCH}
    remedy = JOINT_ENV if (env, lever) == (DEPTH_ENV, "width") else None
    if remedy := remedy or (lever == "bits" and runtime in ("torch", "compile") and "--runtime onnx"):
        with pytest.raises(InputError, match=f"--levers {lever} .*{remedy}"):
            vitprune.compress(small_vit(), images, speedup=SPEEDUP, **options)
        assert not options["out"].exists()
        return

    result, run = searched(env, lever)
    assert levers_of(result.plan) == {lever}
    assert result.target_met and result.speedup.low >= SPEEDUP
    if runtime == "fake":
        saved = result.dense.macs / result.pruned.macs
        assert saved == 1 if lever == "bits" else saved == pytest.approx(result.speedup.measured)
        return

    plan, run = run / "plan.json", options["out"]
    result = vitprune.compress(small_vit(), images, plan=plan, skip_accuracy_check=True, **options)
    files = [run / result.verified_file, *run.glob("model.bin")]
    assert sum(each.stat().st_size for each in files) == result.pruned.size_bytes
    assert result.pruned.params == sum(each.numel() for each in vitprune.load(run).parameters())
    assert bool(int8_layers(run)) == (lever == "bits")
    assert main(["eval", str(run), "--data", str(images), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["accuracy"] == pytest.approx(result.pruned.accuracy)


@pytest.mark.parametrize("runtime", ["fake", "torch", slow("onnx")])
@pytest.mark.parametrize("env", ENVIRONMENTS)
@pytest.mark.slow
def test_all_means_the_levers_that_the_space_and_the_runtime_have(env, runtime, tmp_path):
    model = small_vit()
    options = {"env": env, "levers": "all", "runtime": runtime, "max_size_mb": 0.055, **SEARCH}
    result = vitprune.compress(model, unlabelled(model), skip_accuracy_check=True, out=tmp_path, **options)
    expected = (
        ["width"] * (env == JOINT_ENV) + ["depth", "tokens", "resolution"] + ["bits"] * (runtime != "torch")
    )
    assert any(f"and runtime: {', '.join(expected)}." in note for note in result.notes)
    assert result.plan != Plan()
    assert result.target_met == ((tmp_path / result.verified_file).stat().st_size <= 55_000)


@pytest.mark.slow
def test_all_leaves_a_cnn_its_width_resolution_and_bits(images, tmp_path):
    options = {"env": JOINT_ENV, "levers": "all", "runtime": "fake", "speedup": 2, "img_size": 32, **SEARCH}
    result = vitprune.compress(tiny_resnet(), images, skip_accuracy_check=True, out=tmp_path, **options)
    assert any("and runtime: width, resolution, bits." in note for note in result.notes)
    assert result.target_met


@pytest.mark.parametrize("family", [name if name in ("swin", "eva02") else slow(name) for name in FAMILIES])
def test_every_family_has_depth_and_int8_in_one_file(family, tmp_path):
    model, run = tiny_model(family), tmp_path / "run"
    write_json(tmp_path / "plan.json", Plan(attention=(0,), gelu=(1,), linear_precision="int8"))
    options = {"plan": tmp_path / "plan.json", "runtime": "onnx", "epochs": 0, "num_threads": 1}
    result = vitprune.compress(model, unlabelled(model), skip_accuracy_check=True, out=run, **options)
    graph = onnx.load(run / "model.onnx").graph
    weights = {each.name for each in graph.initializer}
    assert not [node.name for node in graph.node if node.op_type == "MatMul" and node.input[1] in weights]
    assert int8_layers(run) >= 5
    assert result.pruned.params < result.dense.params


@pytest.mark.parametrize("family", [name if name in ("swin", "beit") else slow(name) for name in FAMILIES])
def test_the_layer_space_removes_sites_of_every_family(family, tmp_path):
    model = tiny_model(family)
    options = {"env": JOINT_ENV, "levers": "depth", "runtime": "fake", "fewer_params": 20, **SEARCH}
    result = vitprune.compress(model, unlabelled(model), skip_accuracy_check=True, out=tmp_path, **options)
    assert levers_of(result.plan) == {"depth"}
    assert result.target_met


@pytest.mark.parametrize("env", ENVIRONMENTS)
@pytest.mark.slow
def test_both_spaces_count_points_in_f1(env, images, tmp_path):
    options = {"env": env, "levers": "depth", "runtime": "fake", "speedup": 2, **SEARCH}
    model = small_vit()
    result = vitprune.compress(model, images, metric="f1", skip_accuracy_check=True, out=tmp_path, **options)
    card = json.loads((tmp_path / "model.json").read_text())
    test = ImageFolder(images / "test", create_transform(**card["preprocessing"]))
    pixels = torch.stack([image for image, _ in test])
    for figures, each in ((result.dense, model), (result.pruned, vitprune.load(tmp_path))):
        expected = f1_score(test.targets, each(pixels).argmax(dim=1), average="macro")
        assert figures.accuracy == pytest.approx(100 * expected)
    assert result.metric == "f1"
