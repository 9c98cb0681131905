"""The contract of a run, over every source and task: its dense model is the user's."""

import json
from functools import partial

import onnxruntime
import pytest
import timm
import torch
from torch import nn
from torch.utils.data import TensorDataset

import vitprune
from tests.helpers import TINY_NAME, random_images, randomise, slow
from tests.sources import (
    SIDE,
    SOURCES,
    VIT,
    Source,
    Wrapper,
    hybrid,
    of_transformers,
    transformers_outputs,
)
from vitprune import InputError, Plan
from vitprune.core.config import ENVIRONMENTS, JOINT_ENV
from vitprune.core.storage import write_json
from vitprune.models import transformers_to_timm
from vitprune.pruning.pruner import Pruner
from vitprune.pruning.sizes import describe_layout

IMAGES = random_images(100, SIDE)
QUICK = {"epochs": 0, "num_threads": 1, "runtime": "fake", "skip_accuracy_check": True}
USUAL_SOURCES = (
    "vit",
    "dinov2",
    "swin",
    "clip-projection",
    "state-dict-4",
    "lora-folder",
    "timm-sequential",
    "wrapper",
)
CONSTANT = Plan(attention=(0, 1), gelu=(0, 1))
# The model's outputs, and its `problem_type`.
TASKS = {
    "classify": (3, "single_label_classification"),
    "one-logit": (1, "single_label_classification"),
    "multi-label": (4, "multi_label_classification"),
    "regression": (2, "regression"),
    "embeddings": (10, None),
}
METRICS = {"multi-label": "sample_f1", "regression": "r2", "embeddings": "similarity"}


def follow(source, plan, data, folder, **options):
    write_json(folder / "plan.json", plan)
    options = QUICK | source.options | options
    return vitprune.compress(source.model, data, plan=folder / "plan.json", out=folder / "run", **options)


@torch.no_grad()
def assert_delivers_the_sources_outputs(source, run):
    images = IMAGES[:3]
    expected = source.outputs(images)
    exported = onnxruntime.InferenceSession(run / "model.onnx").run(None, {"images": images.numpy()})[0]
    for outputs in (vitprune.load(run, source.dense)(images), torch.from_numpy(exported)):
        torch.testing.assert_close(outputs, expected, rtol=0, atol=1e-4)


@torch.no_grad()
def with_task(task, library):
    """A source whose outputs spread around 0, and images with the labels that it gives them."""
    outputs, problem = TASKS[task]
    options = {"task": "classify" if task == "one-logit" else task}
    if library == "transformers" and task == "embeddings":
        model = of_transformers("clip-projection")
        source, last = Source(model, partial(transformers_outputs, model)), None
    elif library == "transformers":
        names = {index: f"output {index}" for index in range(outputs)}
        model = of_transformers("vit", id2label=names, problem_type=problem if outputs > 1 else None)
        source, last = Source(model, partial(transformers_outputs, model)), model.classifier
    elif library == "timm":
        model = SOURCES["timm-sequential"](None).model
        model.head = last = nn.Linear(24, outputs)
        source = Source(model, model, options)
    else:
        model = nn.Sequential(SOURCES["wrapper"](None).model.backbone, nn.Linear(24, outputs))
        source, last = Source(model, model, options, dense=model), model[-1]
    if last:
        last.bias -= source.outputs(IMAGES).mean(dim=0)
    values = source.outputs(IMAGES)
    labels = {
        "classify": values.argmax(dim=1),
        "one-logit": (values[:, 0] > 0).float(),
        "multi-label": (values > 0).float(),
        "regression": values,
    }
    data = TensorDataset(IMAGES, labels[task]) if task in labels else TensorDataset(IMAGES)
    return source, data


@pytest.mark.parametrize("name", [name if name in USUAL_SOURCES else slow(name) for name in SOURCES])
def test_an_empty_plan_returns_the_librarys_own_outputs(name, tmp_path):
    source = SOURCES[name](tmp_path)
    result = follow(source, Plan(), TensorDataset(IMAGES[:20]), tmp_path)
    assert_delivers_the_sources_outputs(source, tmp_path / "run")
    assert not any("is fitted" in note for note in result.notes)


@pytest.mark.parametrize("library", [slow("transformers"), "timm", slow("custom")])
@pytest.mark.parametrize("task", TASKS)
def test_a_task_keeps_its_outputs_and_is_scored_by_its_own_metric(task, library, tmp_path):
    source, data = with_task(task, library)
    result = follow(source, Plan(), data, tmp_path, max_drop=1)
    assert_delivers_the_sources_outputs(source, tmp_path / "run")
    assert (result.metric, result.target_met) == (METRICS.get(task, "top1"), True)
    assert result.dense.accuracy == pytest.approx(100, abs=1e-3)


@pytest.mark.parametrize("has_labels", [True, False])
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.slow
def test_a_constant_model_misses_the_limit_on_the_drop(task, has_labels, tmp_path):
    source, data = with_task(task, "timm")
    result = follow(source, CONSTANT, data if has_labels else TensorDataset(IMAGES), tmp_path, max_drop=5)
    outputs = vitprune.load(tmp_path / "run")(IMAGES).detach()
    assert outputs.std(dim=0).max() < 1e-4
    assert result.target_met is False
    assert result.drop_points.measured > 20


@pytest.mark.parametrize("env", ENVIRONMENTS)
@pytest.mark.parametrize(
    ("task", "library"),
    [
        ("one-logit", "timm"),
        ("multi-label", "transformers"),
        ("regression", "custom"),
        ("embeddings", "transformers"),
    ],
)
@pytest.mark.slow
def test_a_task_is_searched_and_finetuned_in_both_environments(task, library, env, tmp_path):
    source, data = with_task(task, library)
    search = {"algo": "greedy", "compare": "none", "evaluations": 1, "speedup": 2, "env": env, "epochs": 2}
    result = vitprune.compress(source.model, data, out=tmp_path, **QUICK | source.options | search)
    assert result.target_met
    assert result.recovery.epochs == 2
    assert vitprune.load(tmp_path, source.dense)(IMAGES).shape == source.outputs(IMAGES).shape


@pytest.mark.parametrize(
    "name", ["dinov2", "dinov3", "beit", "swin", "clip", "siglip-tower", "wrapper", "wrapper-swin"]
)
@pytest.mark.slow
def test_a_transformer_takes_depth(name, tmp_path):
    source = SOURCES[name](tmp_path)
    result = follow(source, Plan((0,), (1,)), TensorDataset(IMAGES[:40]), tmp_path, epochs=1)
    assert result.pruned.macs < 0.8 * result.dense.macs
    assert vitprune.load(tmp_path / "run", source.dense)(IMAGES).shape == source.outputs(IMAGES).shape


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet", "convnext", "timm-frozen-norms"])
def test_a_cnn_takes_width_and_bits(name, tmp_path):
    source = SOURCES[name](tmp_path)
    search = {"algo": "greedy", "compare": "none", "evaluations": 1, "fewer_params": 30, "epochs": 1}
    data = TensorDataset(IMAGES[:40])
    result = vitprune.compress(source.model, data, out=tmp_path / "run", **QUICK | source.options | search)
    assert result.target_met
    assert result.plan.widths


def test_a_conversion_that_differs_stops_the_run(tmp_path, monkeypatch):
    monkeypatch.setitem(transformers_to_timm.ACTIVATIONS, "gelu", "relu")
    with pytest.raises(InputError, match="would not be yours: its outputs differ"):
        follow(SOURCES["vit"](tmp_path), Plan(), TensorDataset(IMAGES), tmp_path)
    assert not (tmp_path / "run").exists()


def test_a_module_that_reads_inner_blocks_is_not_taken_for_a_wrapper(tmp_path):
    class Pyramid(Wrapper):
        def forward(self, images):
            maps = self.backbone.forward_intermediates(images, intermediates_only=True)
            return self.out(self.hidden(sum(maps).mean(dim=(2, 3))))

    with pytest.raises(InputError, match=rf"cannot prune Pyramid.*{JOINT_ENV}"):
        follow(Source(Pyramid(), None), Plan(gelu=(0,)), TensorDataset(IMAGES), tmp_path)


def test_a_model_that_cannot_be_cut_is_refused_by_name(images):
    with pytest.raises(InputError, match=r"cannot prune vitamin_small_224.*GeGluMlp"):
        vitprune.compress("vitamin_small_224", images)


def test_a_hybrids_tokens_are_counted_at_every_size():
    model = hybrid().eval()
    layout = describe_layout(Pruner(model), (3, SIDE, SIDE))
    smaller = vitprune.apply(model, Plan(image_size=16))
    assert layout.tokens_left(Plan(image_size=16))[0] == smaller.forward_features(random_images(1)).shape[1]


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        ({"num_classes": 0}, {}, "a backbone with no head"),
        ({"num_classes": 7}, {}, "head is for 7 other classes"),
        ({}, {"new_head": True}, "--new-head drops"),
    ],
)
def test_the_note_says_why_a_head_is_fitted(arguments, options, cause, images, tmp_path):
    source = Source(timm.create_model(TINY_NAME, **VIT | arguments), None, options)
    result = follow(source, Plan(), images, tmp_path)
    assert any(cause in note for note in result.notes)
    assert result.dense.accuracy == 100


def test_a_cnn_of_transformers_gets_a_head_for_other_classes(images, tmp_path):
    model = of_transformers("resnet", id2label=dict(enumerate("abcde")))
    result = follow(Source(model, None, {"env": JOINT_ENV, "img_size": SIDE}), Plan(), images, tmp_path)
    assert result.dense.accuracy == 100
    assert json.loads((tmp_path / "run/model.json").read_text())["labels"] == ["blue", "green", "red"]


def test_a_head_whose_names_are_nearly_the_datas_is_not_replaced(images, tmp_path):
    model = of_transformers("vit", id2label={0: "blues", 1: "greens", 2: "red"})
    with pytest.raises(InputError, match=r"none is 'blue'.*--class-map.*--new-head"):
        follow(Source(model, None), Plan(), images, tmp_path)


@pytest.mark.parametrize(
    ("outputs", "labels", "cause"), [(1, None, "one output"), (1, torch.arange(100), "--task regression")]
)
def test_an_unclear_task_is_asked_for(outputs, labels, cause, tmp_path):
    source = Source(timm.create_model(TINY_NAME, **VIT | {"num_classes": outputs}), None)
    with pytest.raises(InputError, match=cause):
        follow(source, Plan(), TensorDataset(IMAGES, *[labels][: labels is not None]), tmp_path)


def test_targets_in_another_unit_stop_the_run(tmp_path):
    source, data = with_task("regression", "timm")
    with pytest.raises(InputError, match=r"regression.*near chance.*unit"):
        follow(
            source,
            Plan(),
            TensorDataset(IMAGES, 40 + 10 * data.tensors[1]),
            tmp_path,
            skip_accuracy_check=False,
        )


def test_a_run_says_what_it_assumed(images, tmp_path):
    source = Source(timm.create_model(TINY_NAME, **VIT), None, {"crop_pct": 1, "skip_accuracy_check": True})
    assert follow(source, Plan(), images, tmp_path).notes[0] == (
        "Preprocessing: 32x32; RGB (assumed); bicubic resize of the shorter side (assumed); centre crop 1; "
        "mean 0.5 0.5 0.5, std 0.5 0.5 0.5 (assumed). "
        "Task: classify (assumed), 3 classes in natural order (assumed)."
    )


@pytest.mark.parametrize("library", ["transformers", "timm"])
def test_probabilities_of_labels_are_not_taken_for_logits(library, tmp_path):
    source, data = with_task("multi-label", library)
    name = "head" if library == "timm" else "classifier"
    source.model.set_submodule(name, nn.Sequential(source.model.get_submodule(name), nn.Sigmoid()))
    with pytest.raises(InputError, match="Leave out its last Sigmoid"):
        follow(source, Plan(), data, tmp_path)


@pytest.mark.parametrize("classes_in_data", [12, 11])
@pytest.mark.parametrize(
    "names", [sorted(map(str, range(12))), list("lkjihgfedcba")], ids=["digits", "words"]
)
@torch.no_grad()
def test_a_datasets_labels_are_indices_of_the_heads_own_classes(names, classes_in_data, tmp_path):
    model = of_transformers("vit", id2label=dict(enumerate(names)))
    model.classifier.bias -= model(IMAGES).logits.mean(dim=0)
    labels = model(IMAGES).logits.argmax(dim=1)
    data = TensorDataset(IMAGES[labels < classes_in_data], labels[labels < classes_in_data])
    assert follow(Source(model, None), Plan(), data, tmp_path).dense.accuracy == 100
    assert vitprune.load(tmp_path / "run").pretrained_cfg["label_names"] == names


def test_a_finetuned_clip_of_timm_keeps_its_head(tmp_path):
    model = randomise(timm.create_model("vit_base_patch16_clip_224.openai", **VIT))
    timm.models.save_for_hf(model, tmp_path / "model", model_args=VIT, safe_serialization=True)
    source = Source(tmp_path / "model", model)
    assert follow(source, Plan(), TensorDataset(IMAGES[:20]), tmp_path).metric == "agreement"
    assert_delivers_the_sources_outputs(source, tmp_path / "run")


def test_a_checkpoints_trained_pooler_is_not_dropped(tmp_path):
    backbone = of_transformers("vit-backbone")
    backbone.save_pretrained(tmp_path)
    torch.save(
        nn.ModuleDict({"vit": backbone, "classifier": nn.Linear(24, 3)}).state_dict(), tmp_path / "a.pt"
    )
    with pytest.raises(InputError, match="pooler layer beside its head"):
        follow(
            Source(tmp_path, None, {"checkpoint": tmp_path / "a.pt"}), Plan(), TensorDataset(IMAGES), tmp_path
        )
