"""Resolution: smaller input images. A transformer's position embedding is resampled for them."""

from collections.abc import Collection

import torch
from torch import nn

from vitprune.core.errors import InputError, first_line
from vitprune.core.plan import Plan, Precision
from vitprune.pruning.families import adapt, has_family
from vitprune.pruning.input_resize import with_input_resize
from vitprune.pruning.levers.base import Lever, LeverInputs


class Resolution(Lever):
    def is_used_by(self, plan: Plan) -> bool:
        return bool(plan.image_size)

    def refusal(self, dense: nn.Module, precisions: Collection[Precision]) -> str | None:
        if adapt(dense).takes_settings if has_family(dense) else _pools_any_size(dense):
            return None
        return (
            "Only the ViT family, when it classifies, and CNNs with global pooling can take smaller images."
        )

    def apply(self, model: nn.Module, plan: Plan, inputs: LeverInputs) -> nn.Module:
        if not plan.image_size:
            return model
        if has_family(model):
            family = adapt(model)
            return adapt(family.stem(plan.image_size)).with_blocks(family.blocks, merging=bool(plan.merge))
        if inputs.input_shape is None:
            return model
        _check_takes(model, inputs.input_shape, plan.image_size)
        return with_input_resize(model, inputs.input_shape[1:], plan.image_size)


def _pools_any_size(model: nn.Module) -> bool:
    kinds = {type(each) for each in model.modules()}
    return nn.AdaptiveAvgPool2d in kinds and any(issubclass(each, nn.Conv2d) for each in kinds)


@torch.no_grad()
def _check_takes(model: nn.Module, input_shape: tuple[int, ...], side: int) -> None:
    try:
        model(next(model.parameters()).new_zeros(2, input_shape[0], side, side))
    # A model's own `forward` can fail in any way.
    except Exception as error:
        raise InputError(
            f"The model cannot take images of {side} px: {first_line(error)}. Choose another image_size."
        ) from error
