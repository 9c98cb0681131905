"""timm's models, by name, from a repository or from a checkpoint."""

import copy
import difflib
import statistics
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import timm
from timm.data import resolve_model_data_config
from torch import nn

from vitprune.core.card import Architecture, Preprocessing
from vitprune.core.errors import InputError
from vitprune.core.plan import grid_side
from vitprune.models import heads
from vitprune.models.architecture import create, has_fixed_size, input_size, patch_grid_size
from vitprune.models.checkpoints import load_exactly, read_checkpoint, shows_image_size, trained_image_size
from vitprune.models.repository import downloading_weights
from vitprune.models.source_model import (
    ALL_ASSUMED,
    ModelRequest,
    Note,
    SourceModel,
    stated_size,
    with_stated,
)

# Refuses an architecture before its weights are fetched.
Check = Callable[[nn.Module], object]


def load(request: ModelRequest, check: Check, note: Note) -> SourceModel:
    name, arguments = request.name, dict(request.arguments)
    model = create(Architecture(name, arguments))
    check(model)
    if request.image_size and has_fixed_size(model) and not _can_resize(model):
        arguments["img_size"] = request.image_size
    if request.checkpoint is None:
        return as_source(_download(name, arguments, model), assumed=frozenset())
    weights, settings = read_checkpoint(request.checkpoint, model.state_dict(), request.use_ema, note)
    stated = None if request.image_size or "img_size" in arguments else stated_size(settings)
    if stated and has_fixed_size(model) and not shows_image_size(weights):
        arguments["img_size"] = stated
    arguments["num_classes"] = heads.class_count(weights, heads.classifier_name(model))
    if "img_size" not in arguments and (size := trained_image_size(model, weights)):
        arguments["img_size"] = size
    if "img_size" in arguments and not (stated or request.image_size or "img_size" in request.arguments):
        size = arguments["img_size"]
        note(
            f"The positions in {request.checkpoint} fit {size} by {size} pixels, so that size is assumed. "
            "If its images were not square, give --model-kwargs 'img_size=(HEIGHT, WIDTH)'."
        )
    model = create(Architecture(name, arguments))
    if head := heads.head_for(weights, model, request.head_activation, note):
        model.set_submodule(heads.classifier_name(model), head)
    load_exactly(model, weights, request.checkpoint)
    if not (stated or request.image_size or "img_size" in arguments or shows_image_size(weights)):
        note(
            f"{request.checkpoint} does not show its image size, so {input_size(model)[-1]} is assumed. "
            "If it was trained at another, give --img-size."
        )
    source = as_source(
        model, ALL_ASSUMED - {"size"} if stated or "img_size" in request.arguments else ALL_ASSUMED
    )
    return with_stated(resized(source, stated) if stated and not has_fixed_size(model) else source, settings)


def as_source(model: Any, assumed: frozenset[str]) -> SourceModel:
    classes = heads.class_count(model.state_dict(), heads.classifier_name(model))
    config = getattr(model, "pretrained_cfg", {})
    names = config.get("label_names") or ()
    if isinstance(names, dict):
        names = [names[index] for index in sorted(names, key=int)]
    head = model.get_classifier() if hasattr(model, "get_classifier") else model
    return SourceModel(
        module=model,
        preprocessing=preprocessing_of(model),
        label_names=tuple(names) if len(names) == classes else (),
        has_head=bool(classes) or (isinstance(head, nn.Module) and bool(list(head.parameters()))),
        assumed=assumed,
    )


def preprocessing_of(model: Any) -> Preprocessing:
    # timm's data config knows neither an overridden image size nor an overridden channel count.
    config, size = resolve_model_data_config(model), input_size(model)
    mean, std = (per_channel(config[key], size[0]) for key in ("mean", "std"))
    return Preprocessing(size, mean, std, config["crop_pct"], config["crop_mode"], config["interpolation"])


def per_channel(values: Any, channels: int) -> tuple[float, ...]:
    """For a grey model, timm's loader takes the mean of the colours' values."""
    return tuple(values) if len(values) == channels else (statistics.fmean(values),) * channels


def has_projection(model: Any) -> bool:
    """Whether the head is CLIP's projection, which timm stores as a classifier."""
    config = getattr(model, "pretrained_cfg", {})
    name = f"{config.get('architecture')}.{config.get('tag')}"
    if "clip" not in name or "ft_" in name or config.get("label_names") or name not in timm.list_pretrained():
        return False
    # A saved model's own configuration has the size of the finetuned head.
    published: Any = timm.get_pretrained_cfg(name)
    return published.num_classes == model.num_classes != 1000


def resized(source: SourceModel, size: int) -> SourceModel:
    """A copy for square images of another size, with its position embedding resampled."""
    if source.preprocessing.input_size[1:] == (size, size):
        return source
    module = source.module
    if has_fixed_size(module):
        if patch_grid_size(module):
            grid_side(size, module.patch_embed.feat_ratio(), "--img-size")
        if not _can_resize(module):
            raise InputError(
                f"A {type(module).__name__} cannot be resized. Make it with img_size={size} instead."
            )
        module = copy.deepcopy(module)
        module.set_input_size((size, size))
    original = source.original if module is source.module else None
    return replace(source, module=module, preprocessing=source.preprocessing.at(size), original=original)


def check_name(name: str) -> None:
    if not timm.is_model(name):
        close = difflib.get_close_matches(name, timm.list_models(), n=3)
        hint = f"Did you mean {', '.join(close)}?" if close else "Give a folder, a Hub ID or a timm name."
        raise InputError(f"--model {name} is unknown. {hint}")


def _can_resize(model: Any) -> bool:
    """A model without a position embedding would change its windows too, and so what it computes."""
    return hasattr(model, "pos_embed") and hasattr(model, "set_input_size")


def _download(name: str, arguments: dict[str, Any], blank: Any) -> Any:
    # Asked for another class count, timm would put a random head in place of the trained one.
    if arguments.get("num_classes") not in (None, 0, blank.pretrained_cfg.get("num_classes")):
        arguments = arguments | {"num_classes": 0}
    with downloading_weights(name, "the connection and --model-kwargs"):
        return timm.create_model(name, pretrained=True, **arguments).eval()
