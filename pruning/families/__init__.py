"""One adapter for each family of models. Nothing outside this package knows timm's class names."""

from torch import nn

from vitprune.core.errors import InputError
from vitprune.pruning.blocks import PrunedBlock
from vitprune.pruning.families.backbone import Backbone, BackboneFamily
from vitprune.pruning.families.base import Family
from vitprune.pruning.families.beit import BeitFamily
from vitprune.pruning.families.eva import EvaFamily
from vitprune.pruning.families.swin import SwinFamily
from vitprune.pruning.families.vit import VitFamily

FAMILIES: tuple[type[Family], ...] = (VitFamily, BeitFamily, EvaFamily, SwinFamily)


def adapt(model: nn.Module) -> Family:
    if isinstance(model, Backbone):
        return BackboneFamily(model, adapt(model.model))
    for family in FAMILIES:
        # A user's own subclass may change the forward pass, and is then marked as opaque.
        if isinstance(model, family.model_types) and not getattr(model, "is_opaque", False):
            return family(model)
    raise InputError(
        f"Only transformers of the ViT, BEiT, EVA and Swin families have sites to remove, not a "
        f"{type(model).__name__}. Give --env JointCompress-v0 with width or bits, or another --model."
    )


def has_family(model: nn.Module) -> bool:
    """Whether an adapter knows the model and its blocks, be they dense or pruned."""
    try:
        adapt(model).check()
    except InputError:
        return False
    return True


def check_unpruned(model: nn.Module) -> None:
    if any(isinstance(module, PrunedBlock) for module in model.modules()):
        raise InputError("This model is already pruned. Start from the dense model.")
