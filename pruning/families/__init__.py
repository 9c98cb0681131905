"""One adapter for each family of models. Nothing outside this package knows timm's class names."""

from contextlib import suppress

import torch
from torch import nn

from vitprune.core.errors import InputError
from vitprune.pruning.blocks import PrunedBlock
from vitprune.pruning.families.backbone import Backbone, BackboneFamily
from vitprune.pruning.families.base import Family
from vitprune.pruning.families.beit import BeitFamily
from vitprune.pruning.families.eva import EvaFamily
from vitprune.pruning.families.swin import SwinFamily
from vitprune.pruning.families.vit import VitFamily
from vitprune.pruning.families.wrapper import WrapperFamily, Wrapping
from vitprune.pruning.layers import hooked

FAMILIES: tuple[type[Family], ...] = (VitFamily, BeitFamily, EvaFamily, SwinFamily)


def adapt(model: nn.Module) -> Family:
    if isinstance(model, Backbone):
        return BackboneFamily(model, adapt(model.model))
    if isinstance(wrapping := getattr(model, "wrapping", None), Wrapping):
        return WrapperFamily(model, adapt(model.get_submodule(wrapping.backbone)))
    for family in FAMILIES:
        # A user's own subclass may change the forward pass, and is then marked as opaque.
        if isinstance(model, family.model_types) and not getattr(model, "is_opaque", False):
            return family(model)
    raise InputError(
        f"Only transformers of the ViT, BEiT, EVA and Swin families have sites to remove, not a "
        f"{type(model).__name__}; in a module of your own, only timm's. "
        "Give --env JointCompress-v0 with width or bits, or another --model."
    )


def has_family(model: nn.Module) -> bool:
    """Whether an adapter knows the model and its blocks, be they dense or pruned."""
    try:
        adapt(model).check()
    except InputError:
        return False
    return True


@torch.no_grad()
def mark_custom(model: nn.Module, input_shape: tuple[int, ...]) -> None:
    """Marks a user's module as opaque, or as a wrapper if one transformer's tokens give its output."""
    vars(model)["is_opaque"] = True
    backbones = [name for name, module in model.named_modules() if name and has_family(module)]
    if len(backbones) != 1:
        return
    images = torch.randn(2, *input_shape, generator=torch.Generator().manual_seed(0))
    images = images.to(next(model.parameters()))
    heads: list[str | None] = [None]
    linears = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    # A user's `forward` can fail in any way on the adapter's substitutes.
    with suppress(Exception):
        with hooked(linears, before=lambda name, inputs: heads.append(name if inputs.ndim == 2 else None)):
            expected = model(images)
        vars(model)["wrapping"] = Wrapping(backbones[0], heads[-1], input_shape)
        family = adapt(model)
        outputs = family.outputs(nn.Sequential(*family.open_blocks()).eval()(family.embed(images)))
        if torch.allclose(outputs, expected, rtol=0, atol=1e-4 * float(expected.abs().max())):
            return
    vars(model).pop("wrapping", None)


def check_unpruned(model: nn.Module) -> None:
    if any(isinstance(module, PrunedBlock) for module in model.modules()):
        raise InputError("This model is already pruned. Start from the dense model.")
