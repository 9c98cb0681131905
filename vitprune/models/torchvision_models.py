"""torchvision's classifiers, by name."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
import torchvision
from torchvision.models import get_model_weights, list_models

from vitprune.core.card import Architecture, Preprocessing
from vitprune.core.errors import InputError
from vitprune.models import heads, torchvision_vit
from vitprune.models.architecture import create, input_size
from vitprune.models.checkpoints import Checkpoint, load_exactly, read_checkpoint
from vitprune.models.repository import downloading_weights
from vitprune.models.source_model import ALL_ASSUMED, ModelRequest, Note, SourceModel, with_stated
from vitprune.models.timm_models import per_channel

PREFIX = "torchvision:"
# Their pretrained weights, which users finetune, switch `transform_input` on.
INCEPTIONS = ("googlenet", "inception_v3")


def is_model(name: str) -> bool:
    return name in list_models(torchvision.models)


def load(request: ModelRequest, note: Note) -> SourceModel:
    name, checkpoint = request.name.removeprefix(PREFIX), request.checkpoint
    if not is_model(name):
        raise InputError(f"--model {request.name} is none of torchvision.models.list_models()'s classifiers.")
    assumed = ALL_ASSUMED if checkpoint else frozenset()
    if name in torchvision_vit.HEADS:
        with torch.device("meta"):
            names = torchvision.models.get_model(name).state_dict()
        stored, settings = _read(name, names, request, note)
        model = torchvision_vit.from_weights(stored, torchvision_vit.HEADS[name], request, note)
        has_head = bool(list(model.head.parameters()))
        source = SourceModel(
            model, preprocessing(name, input_size(model)), has_head=has_head, assumed=assumed
        )
        return with_stated(source, settings)
    arguments = dict(request.arguments)
    if name in INCEPTIONS:
        arguments = {"transform_input": True, "init_weights": False, "aux_logits": False} | arguments
    stock = Architecture(name, arguments, library="torchvision")
    model = create(stock)
    weights, settings = _read(name, model.state_dict(), request, note)
    if not arguments.get("aux_logits", True):
        weights = {key: each for key, each in weights.items() if not key.lower().startswith("aux")}
    classifier = heads.classifier_name(model)
    if classes := heads.class_count(weights, classifier):
        stock = replace(stock, arguments=arguments | {"num_classes": classes})
    model = create(stock)
    if head := heads.head_for(weights, model, request.head_activation, note):
        model.set_submodule(classifier, head)
    load_exactly(model, weights, checkpoint or name)
    return with_stated(SourceModel(model, preprocessing(name), stock=stock, assumed=assumed), settings)


def preprocessing(name: str, size: tuple[int, int, int] | None = None) -> Preprocessing:
    """That of the named model's default weights."""
    preset = _default_weights(name).transforms()
    side = preset.crop_size[0]
    size = size or (3, side, side)
    mean, std = per_channel(preset.mean, size[0]), per_channel(preset.std, size[0])
    return Preprocessing(size, mean, std, side / preset.resize_size[0], "center", preset.interpolation.value)


def _read(name: str, names: Collection[str], request: ModelRequest, note: Note) -> Checkpoint:
    if request.checkpoint:
        return read_checkpoint(request.checkpoint, names, request.use_ema, note)
    with downloading_weights(name):
        return Checkpoint(dict(_default_weights(name).get_state_dict(progress=False, weights_only=True)), {})


def _default_weights(name: str) -> Any:
    return get_model_weights(name).DEFAULT
