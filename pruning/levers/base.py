"""The interface of a lever."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from vitprune.core.plan import Plan, Precision
from vitprune.pruning.blocks import PrunedBlock, Replacement
from vitprune.pruning.width.channels import Kept


@dataclass(frozen=True)
class LeverInputs:
    """The data that levers need beside a plan.

    Attributes:
        blocks: The dense model's blocks, whose weights pruned models share; none without a family.
        live_tokens: The number of leading tokens that the head reads, if the others may be dropped.
        replacements: For each block, the layers that replace its sites.
        kept: The masks of the channels that stay.
        images: The calibration images that channel-pruned layers are refitted on, if any.
        bfloat16: Whether the passes of that refit may use autocast.
        input_shape: The shape of one input, if a model without a family is to go on taking that.
    """

    blocks: Sequence[PrunedBlock]
    live_tokens: int | None
    replacements: Sequence[Replacement]
    kept: Kept
    images: Tensor | None
    bfloat16: bool
    input_shape: tuple[int, ...] | None


class Lever(ABC):
    """One way to make a model faster."""

    @abstractmethod
    def is_used_by(self, plan: Plan) -> bool: ...

    def refusal(self, dense: nn.Module, precisions: Collection[Precision]) -> str | None:
        """The reason why it cannot apply to this model, on a runtime with these low precisions."""
        return None

    def apply(self, model: nn.Module, plan: Plan, inputs: LeverInputs) -> nn.Module:
        """The model with this lever's part of the plan. It may share weights with the dense model."""
        return model
