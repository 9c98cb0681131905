"""Resolution: smaller input images, with the position embedding resampled."""

from collections.abc import Collection

from torch import nn

from vitprune.core.plan import Plan, Precision
from vitprune.pruning.families import adapt, has_family
from vitprune.pruning.levers.base import Lever, LeverInputs


class Resolution(Lever):
    def is_used_by(self, plan: Plan) -> bool:
        return bool(plan.image_size)

    def refusal(self, dense: nn.Module, precisions: Collection[Precision]) -> str | None:
        is_possible = has_family(dense) and adapt(dense).takes_settings
        return None if is_possible else "Only the ViT family, when it classifies, can take smaller images."

    def apply(self, model: nn.Module, plan: Plan, inputs: LeverInputs) -> nn.Module:
        if not plan.image_size:
            return model
        family = adapt(model)
        return adapt(family.stem(plan.image_size)).with_blocks(family.blocks, merging=bool(plan.merge))
