"""A dense model from whatever names it: a folder, a Hub ID, a library's name for it, or a module."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import timm
from timm.layers import freeze_batch_norm_2d, unfreeze_batch_norm_2d
from timm.layers.norm_act import FrozenBatchNormAct2d
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

from vitprune.core.card import Architecture, Preprocessing
from vitprune.core.errors import InputError
from vitprune.core.storage import read_object
from vitprune.models import heads, timm_models, torchvision_models, torchvision_vit
from vitprune.models.architecture import build, input_size
from vitprune.models.modules import plain_copy
from vitprune.models.repository import find_repository
from vitprune.models.source_model import ALL_ASSUMED, ModelRequest, Note, SourceModel
from vitprune.models.timm_models import Check

FROZEN_NORMS = (FrozenBatchNorm2d, FrozenBatchNormAct2d)


def load_model(request: ModelRequest, check: Check, note: Note) -> SourceModel:
    """The named model. A folder wins over a timm name, and that over torchvision's if the weights fit it."""
    name, checkpoint = request.name, request.checkpoint
    if checkpoint is not None and not checkpoint.exists():
        raise InputError(f"--checkpoint {checkpoint} is not a file. Check the path.")
    if name.startswith(torchvision_models.PREFIX):
        return torchvision_models.load(request, note)
    if repository := find_repository(name):
        config = read_object(repository.require("config.json", "adapter_config.json"))
        if "architecture" in config and "architectures" not in config:
            return timm_models.load(replace(request, name=repository.timm_name), check, note)
        # The library takes seconds to import.
        from vitprune.models import transformers_models

        return transformers_models.load(repository, request, note)
    if torchvision_models.is_model(name) and not timm.is_model(name):
        return torchvision_models.load(request, note)
    timm_models.check_name(name)
    try:
        return timm_models.load(request, check, note)
    except InputError as error:
        if checkpoint and torchvision_models.is_model(name):
            with suppress(InputError):
                return torchvision_models.load(request, note)
        raise error


def adopt(module: Any, request: ModelRequest, note: Note) -> SourceModel:
    """A copy of a library's model. The caller's stays as it is."""
    if _library(module) == "transformers":
        from vitprune.models import transformers_models

        return transformers_models.adopt(module, request, note)
    if not isinstance(module, torchvision_vit.Model):
        return timm_models.as_source(unfrozen_copy(module).cpu().float(), ALL_ASSUMED - {"size"})
    model = torchvision_vit.from_module(module).cpu().float()
    return replace(
        timm_models.as_source(model, ALL_ASSUMED - {"size"}),
        preprocessing=torchvision_models.preprocessing("vit_b_16", input_size(model)),
        original=unfrozen_copy(module).cpu().float(),
    )


def adopt_custom(module: nn.Module, image_size: int | None, has_normalisation: bool) -> SourceModel:
    """A copy of a user's own module, with the preprocessing of the timm or torchvision model in it."""
    inner: Any = next((each for each in module.modules() if hasattr(each, "pretrained_cfg")), None)
    if inner is not None:
        preprocessing = timm_models.preprocessing_of(inner)
    elif any(type(each).__module__.startswith("torchvision.models") for each in module.modules()):
        preprocessing = torchvision_models.preprocessing("resnet18")
    elif image_size and has_normalisation:
        preprocessing = Preprocessing((3, image_size, image_size), (0,) * 3, (1,) * 3)
    else:
        raise InputError(
            f"A {type(module).__name__} needs float tensors, and does not show how they are made. "
            "Give a Dataset of those, pass transform, or give img_size, mean and std."
        )
    return SourceModel(
        module=unfrozen_copy(module).cpu().float(),
        preprocessing=preprocessing.at(image_size),
        stock=Architecture(type(module).__name__, {}, library="custom"),
        assumed=ALL_ASSUMED,
    )


def unwrapped(module: Any) -> nn.Module:
    """The model inside `torch.compile` or `DataParallel`, with any PEFT adapter merged into a copy."""
    module = getattr(module, "_orig_mod", module)
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        module = module.module
    if _library(module) == "peft":
        module = plain_copy(module).merge_and_unload()
    return module


def is_library_model(module: nn.Module) -> bool:
    """Whether it is timm's or transformers', or torchvision's ViT, and so can be rebuilt from JSON."""
    return _library(module) in ("timm", "transformers") or isinstance(module, torchvision_vit.Model)


def as_prunable(module: nn.Module) -> nn.Module:
    """A copy in eval mode, on the same device. The vision transformers of other libraries are converted."""
    module = unwrapped(module)
    if _library(module) == "timm" or not is_library_model(module):
        return unfrozen_copy(module)
    return adopt(module, ModelRequest("The model", needs_processor=False), lambda _: None).module.to(
        next(module.parameters())
    )


def unfrozen_copy(module: nn.Module) -> Any:
    """A copy in eval mode, with a plain BatchNorm for each frozen one, whose channels cannot be pruned."""
    model = plain_copy(module)
    for norm in frozen_norms(model).values():
        vars(norm).update(affine=True, num_features=len(norm.weight))
    model = unfreeze_batch_norm_2d(model)
    model.eval()
    return model


def refreeze(model: nn.Module, like: nn.Module) -> None:
    for name in frozen_norms(like):
        model.set_submodule(name, freeze_batch_norm_2d(model.get_submodule(name)).eval())


def frozen_norms(model: nn.Module) -> dict[str, Any]:
    return {name: each for name, each in model.named_modules() if isinstance(each, FROZEN_NORMS)}


def with_new_head(source: SourceModel, classes: int) -> SourceModel:
    """The model with an untrained linear head, or with none for 0 classes. A timm model changes in place."""
    model, stock = source.module, source.stock
    if stock is None:
        if heads.pools_token_and_mean(model):
            model.attn_pool, model.global_pool, model.pool_include_prefix = None, "token", False
        model.reset_classifier(classes)
        return source
    if not classes:
        raise InputError(f"--task features needs a vision transformer or a timm model, not a {stock.name}.")
    if stock.library == "transformers":
        from vitprune.models.transformers_models import with_classes

        stock = with_classes(stock, classes)
        rebuilt = build(stock)
        rebuilt.model.base_model.load_state_dict(model.model.base_model.state_dict())
    else:
        stock = replace(stock, arguments=stock.arguments | {"num_classes": classes})
        rebuilt = build(stock)
        shapes = {name: each.shape for name, each in rebuilt.state_dict().items()}
        fitting = {name: each for name, each in model.state_dict().items() if each.shape == shapes.get(name)}
        rebuilt.load_state_dict(fitting, strict=False)
    return replace(source, module=rebuilt, stock=stock)


def _library(module: nn.Module) -> str:
    return type(module).__module__.partition(".")[0]
