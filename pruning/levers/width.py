"""Width: structured pruning of channels and attention heads, as in HAD-MC."""

from torch import nn

from vitprune.core.plan import Plan
from vitprune.pruning.autocast import autocast
from vitprune.pruning.levers.base import Lever, LeverInputs
from vitprune.pruning.repair.channels import repair_channels
from vitprune.pruning.width.channels import without_channels


class Width(Lever):
    def is_used_by(self, plan: Plan) -> bool:
        return bool(plan.widths)

    def apply(self, model: nn.Module, plan: Plan, inputs: LeverInputs) -> nn.Module:
        if not inputs.kept:
            return model
        pruned = without_channels(model, inputs.kept)
        # The refit pairs each layer with the dense model's, which later levers would no longer allow.
        if inputs.images is not None:
            with autocast(inputs.images.device, inputs.bfloat16):
                repair_channels(pruned, model, inputs.kept, inputs.images)
        return pruned
