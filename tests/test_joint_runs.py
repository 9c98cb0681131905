"""Whole runs in JointCompress-v0, on tiny models. None asserts a speed."""

import json
import runpy
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from safetensors.torch import save_file
from sklearn.metrics import f1_score
from torch import nn
from torch.utils.data import TensorDataset

import vitprune
from tests.helpers import ROOT, random_images, randomise, tiny_vit
from tests.joint_models import BRIEF, RESNET, chain_profile, open_evaluator, rows_for, tiny_mlp, tiny_resnet
from vitprune import InputError, Plan
from vitprune.cli import main
from vitprune.compression.space import SearchSpace
from vitprune.core.config import Config
from vitprune.core.storage import read_json, write_json
from vitprune.data.datasets import read_dataset
from vitprune.evaluator.evaluator import Evaluator
from vitprune.predictor import probes
from vitprune.pruning.trainer import Trainer

CNN_PLAN = Plan(
    widths={"layer2.0.conv1": 8, "layer4.0.conv2": 12},
    precisions={"conv1": "int8", "layer2.0.conv1": "int8", "layer2.0.conv2": "int8", "fc": "int4"},
)
VIT_PLAN = Plan(
    attention=(1,),
    gelu=(2,),
    image_size=12,
    merge=(2,),
    widths={"patch_embed.proj": 16, "blocks.0.attn.qkv": 36, "blocks.0.mlp.fc1": 32},
    precisions={"blocks.0.mlp.fc1": "int4", "blocks.0.mlp.fc2": "int8", "blocks.2.mlp.fc1": "int8"},
)


def follow(model, data, plan, folder, **options):
    write_json(folder / "given.json", plan)
    options = (
        BRIEF | {"plan": folder / "given.json", "out": folder / "run", "skip_accuracy_check": True} | options
    )
    return vitprune.compress(model, data, **options)


def layers_in(path):
    """Each layer's precision and output width, read from its node and its stored weight alone."""
    graph = onnx.load(path).graph
    stored, makers = {each.name: each for each in graph.initializer}, {n.output[0]: n for n in graph.node}
    found = {}
    for node in graph.node:
        if node.op_type == "MatMulNBits":
            sizes = {each.name: each.i for each in node.attribute}
            found[node.name.removesuffix("_Q4")] = f"int{sizes['bits']}", sizes["N"]
        elif node.op_type in ("Conv", "MatMul", "MatMulInteger"):
            name = node.input[1]
            if weight := stored.get(name) or stored.get(makers[name].input[0]):
                precision = str(onnx.helper.tensor_dtype_to_np_dtype(weight.data_type))
                found[node.name.removesuffix("_quant")] = precision, weight.dims[node.op_type != "Conv"]
    return found


def exported(run, inputs):
    session = onnxruntime.InferenceSession(run / "model.onnx")
    return torch.from_numpy(session.run(None, {"images": inputs.numpy()})[0])


@pytest.mark.parametrize(
    ("make", "plan", "side"), [(tiny_resnet, CNN_PLAN, 32), (tiny_vit, VIT_PLAN, 16)], ids=["cnn", "vit"]
)
@pytest.mark.slow
def test_graph_has_each_layer_at_the_width_and_precision_of_the_plan(make, plan, side, tmp_path):
    dense = make()
    follow(dense, rows_for(dense, 150, (3, side, side)), plan, tmp_path, img_size=side)
    run = tmp_path / "run"
    layers = layers_in(run / "model.onnx")
    assert {name: each for name, (each, _) in layers.items() if each != "float32"} == plan.precisions
    assert {name: layers[name][1] for name in plan.widths} == plan.widths
    assert "BatchNormalization" not in {node.op_type for node in onnx.load(run / "model.onnx").graph.node}

    images = random_images(8, plan.image_size or side)
    reloaded = vitprune.load(run)(images)
    assert (exported(run, images) - reloaded).abs().median() < 0.2 * reloaded.std()
    assert main(["report", str(run)]) == 0


@pytest.mark.slow
def test_command_searches_a_cnn_checkpoint_and_its_model_serves_the_other_commands(
    images, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(probes, "RANDOM_WIDTHS", 0)
    save_file(tiny_resnet().state_dict(), tmp_path / "dense.safetensors")
    flags = ["--model", "resnet18", "--checkpoint", tmp_path / "dense.safetensors", "--img-size", 32]
    flags += ["--model-kwargs", *(f"{name}={value}" for name, value in RESNET.items()), "--data", images]
    flags += ["--env", "JointCompress-v0", "--fewer-params", 50, "--algo", "decore", "--compare", "greedy"]
    flags += ["--evaluations", 1, "--epochs", 1, "--num-threads", 1, "--skip-accuracy-check"]
    run = tmp_path / "run"
    assert main(["run", *map(str, flags), "--out", str(run)]) == 0
    assert "DECORE" in capsys.readouterr().out

    result = read_json(run / "result.json", vitprune.Result)
    dense, pruned = (
        sum(p.numel() for p in model.parameters()) for model in (tiny_resnet(), vitprune.load(run))
    )
    assert (result.dense.params, result.pruned.params) == (dense, pruned) and pruned <= dense / 2
    assert main(["eval", str(run), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["accuracy"] == pytest.approx(result.pruned.accuracy)
    assert main(["predict", str(run), str(images / "test" / "red" / "0.png")]) == 0


@pytest.mark.slow
def test_any_module_is_searched_under_f1_and_resumes_without_measuring_again(tmp_path, monkeypatch):
    monkeypatch.setattr(probes, "RANDOM_WIDTHS", 1)
    data = rows_for(tiny_mlp())
    options = BRIEF | {"metric": "f1", "fewer_params": 60, "out": tmp_path, "batch_size": 200, "resume": True}

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "train", interrupt)
        vitprune.compress(tiny_mlp(), data, **options)
    interrupted = vitprune.load(tmp_path, dense=tiny_mlp(seed=1))
    for measurement in ("_score", "speedup_of"):
        monkeypatch.setattr(Evaluator, measurement, None)
    result = vitprune.compress(tiny_mlp(), data, **options)
    assert result.target_met and str(interrupted) == str(vitprune.load(tmp_path, dense=tiny_mlp(seed=1)))

    test = read_dataset(data).test
    picks = exported(tmp_path, torch.stack([each.read() for each in test])).argmax(dim=1)
    assert result.pruned.accuracy == pytest.approx(100 * f1_score([int(e.class_id) for e in test], picks))
    with pytest.raises(InputError, match=r"dense=Sequential"):
        vitprune.load(tmp_path)


@pytest.mark.slow
def test_metric_may_be_a_function(tmp_path):
    result = follow(
        tiny_mlp(),
        rows_for(tiny_mlp()),
        Plan(widths={"0": 16}),
        tmp_path,
        metric=lambda labels, _: labels.mean(),
    )
    share = np.mean([int(each.class_id) for each in read_dataset(rows_for(tiny_mlp())).test])
    assert result.metric == "custom" and result.pruned.accuracy == pytest.approx(100 * share)


@pytest.mark.slow
def test_max_drop_alone_delivers_a_model_within_it(tmp_path, monkeypatch):
    monkeypatch.setattr(probes, "RANDOM_WIDTHS", 0)
    options = BRIEF | {
        "max_drop": 30,
        "algo": "greedy",
        "compare": "none",
        "out": tmp_path,
        "batch_size": 256,
    }
    assert vitprune.compress(tiny_mlp(), rows_for(tiny_mlp()), **options).target_met


class Moody(nn.Module):
    def forward(self, values):
        return values if values.sum() > 0 else torch.from_numpy(values.detach().numpy().clip(0))


def test_layer_that_cannot_be_traced_is_named(tmp_path):
    model = tiny_mlp()
    model[4] = Moody()
    with pytest.raises(InputError, match=r"cannot be traced.*the layer 4 \(Moody\)"):
        vitprune.compress(model, rows_for(model), **BRIEF, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (Plan(precisions={"0": "int4"}), "no int4 kernel for the layer 0 .* float32 or int8"),
        (Plan(precisions={"3": "float16"}), "no float16 kernel for the layer 3"),
        (Plan(widths={"3": 1}), "The layer 3 sets no width"),
        (Plan(widths={"0": 9}), "The layer 0 can keep .* up to 8"),
        (Plan(attention=(0,)), "lever depth.* Only transformers"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_plan_that_cannot_run_is_refused_by_the_name_of_its_layer(plan, message, tmp_path):
    model = nn.Sequential(nn.Conv1d(2, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16, 2))
    with pytest.raises(InputError, match=message):
        follow(model, rows_for(model, 60, (2, 4)), plan, tmp_path)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--fewer-params 50", "--fewer-params 50.0 needs --env JointCompress-v0"),
        ("--env JointCompress-v0 --budget 3", "--budget 3 needs --env ViTPrune-v0"),
        ("--levers width", "--levers width needs --env JointCompress-v0"),
        (f"--env JointCompress-v0 -i {ROOT}/tests/fixtures/run-v1", "not a policy of JointCompress-v0"),
        ("--env JointCompress-v0 --algo map", "not map"),
        ("--env JointCompress-v0 -i pretrained --env-kwargs reward=product", "on the default reward"),
        ("--env JointCompress-v0 --env-kwargs reward=sum", "--env-kwargs takes"),
        ("--env JointCompress-v0 --profile dinov2-small-cifar10 --stop-after search", "resnet18-neu-det"),
    ],
)
def test_flags_of_the_other_environment_are_refused(flags, message, capsys):
    assert main(["run", *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_bundled_profile_is_searched_with_no_model(tmp_path, capsys):
    flags = "--env JointCompress-v0 --profile resnet18-neu-det --stop-after search --speedup 3 -n 1000"
    assert main(["run", *flags.split(), "--out", str(tmp_path)]) == 0
    assert "predicted; no model was made" in capsys.readouterr().out
    assert read_json(tmp_path / "plan.json", Plan).is_joint


@pytest.mark.slow
def test_fraud_example_runs(tmp_path, monkeypatch, capsys):
    example, compress = runpy.run_path(str(ROOT / "examples" / "fraud.py"))["main"], vitprune.compress
    example.__globals__.update(WIDTH=32, TRAINING_ROWS=1_000, OTHER_ROWS=1_000)
    write_json(tmp_path / "given.json", Plan(widths={"3": 8}))
    brief = BRIEF | {"plan": tmp_path / "given.json", "out": tmp_path / "run"}
    monkeypatch.setattr(vitprune, "compress", lambda *inputs, **options: compress(*inputs, **options | brief))
    example()
    assert "Linear(in_features=32, out_features=8" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.Sequential(nn.Linear(6, 1), nn.Sigmoid()), {}, "Leave out its last Sigmoid"),
        (nn.Sequential(nn.Linear(6, 2), nn.Softmax(1)), {}, "Leave out its last Sigmoid or Softmax"),
        (nn.Sequential(*[nn.Linear(6, 6)] * 2), {}, r"0\.weight and 1\.weight are one tensor"),
        (tiny_mlp(), {"flipped": True}, "near chance"),
        (tiny_mlp(), {"metric": "f1", "unlabelled": True}, "--metric needs labels"),
    ],
    ids=["sigmoid", "softmax", "tied", "flipped", "unlabelled"],
)
def test_module_that_would_be_misread_is_refused(model, options, message, tmp_path):
    values, labels = rows_for(tiny_mlp()).tensors
    tensors = (
        [values] if "unlabelled" in options else [values, 1 - labels if "flipped" in options else labels]
    )
    with pytest.raises(InputError, match=message):
        vitprune.compress(
            model, TensorDataset(*tensors), metric=options.get("metric", "top1"), **BRIEF, out=tmp_path
        )


def test_depthwise_model_with_one_logit_is_pruned_and_finetuned(tmp_path):
    layers = [nn.Conv1d(2, 8, 1), nn.ReLU(), nn.Conv1d(8, 8, 3, groups=8), nn.Flatten(), nn.Linear(16, 1)]
    model = randomise(nn.Sequential(*layers, nn.Flatten(0)))
    values = torch.randn(200, 2, 4, generator=torch.Generator().manual_seed(0))
    data = TensorDataset(values, (model(values) > 0).long())
    result = follow(model, data, Plan(widths={"0": 4}), tmp_path)
    assert result.dense.accuracy == 100 and result.recovery.epochs == 1
    assert vitprune.load(result.folder, dense=model)[2].groups == 4


@pytest.mark.parametrize(
    ("change", "message"),
    [({"input_shape": (7,)}, "input shapes"), ({"levers": ("bits",)}, r"--levers \(bits")],
)
def test_profile_of_other_inputs_or_fewer_levers_is_refused(change, message):
    workload, config = open_evaluator(tiny_mlp(), rows_for(tiny_mlp())).workload, Config.of(BRIEF)
    own = replace(chain_profile(), fingerprint=workload.fingerprint, input_shape=(6,), levers=config.levers)
    SearchSpace(config)._check_profile(own, workload)
    with pytest.raises(InputError, match=message):
        SearchSpace(config)._check_profile(replace(own, **change), workload)


def test_search_alone_misses_a_drop_that_its_plan_is_predicted_to_exceed(tmp_path):
    flags = "--env JointCompress-v0 --profile resnet18-neu-det --stop-after search --speedup 8 --max-drop 1"
    assert (
        main(["run", *flags.split(), "--algo", "uniform", "--compare", "none", "--out", str(tmp_path)]) == 3
    )
