"""Depth: removal of attention layers and GELUs, after BoundaryDPT, and of dead tokens."""

from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from vitprune.core.errors import InputError
from vitprune.core.plan import Plan, Precision
from vitprune.pruning.blocks import ConstantBranch, PrunedBlock, Replacement
from vitprune.pruning.families import adapt
from vitprune.pruning.families.layers import class_attention, ffn_output
from vitprune.pruning.fuse import linear_from
from vitprune.pruning.layers import marked
from vitprune.pruning.levers.base import Lever, LeverInputs
from vitprune.pruning.width.channels import Kept


class Depth(Lever):
    def is_used_by(self, plan: Plan) -> bool:
        return bool(plan.attention or plan.gelu)

    def refusal(self, dense: nn.Module, precisions: Collection[Precision]) -> str | None:
        try:
            adapt(dense).check()
        except InputError as error:
            return str(error)
        return None

    def apply(self, model: nn.Module, plan: Plan, inputs: LeverInputs) -> nn.Module:
        if not inputs.blocks:
            return model
        plan.check_fits(len(inputs.blocks))
        family, last = adapt(model), last_attention(plan, len(inputs.blocks))
        blocks = []
        for index, dense in enumerate(family.open_blocks() if inputs.kept else inputs.blocks):
            block = PrunedBlock(dense.norm1, dense.attn, dense.norm2, dense.mlp, dense.post_norm, dense.entry)
            if index == last and inputs.live_tokens:
                block.attn = class_attention(dense.attn, inputs.live_tokens)
                block.live_tokens = inputs.live_tokens
            remove_sites(block, index, plan, inputs.replacements[index], stream_channels(dense, inputs.kept))
            blocks.append(block)
        return family.with_blocks(blocks)


def remove_sites(
    block: PrunedBlock,
    index: int,
    plan: Plan,
    replacement: Replacement,
    channels: Tensor | slice = slice(None),
) -> None:
    """Replaces the sites that the plan removes from one block, in place."""
    if index in plan.attention:
        block.norm1 = nn.Identity()
        block.attn = ConstantBranch(replacement.attention_offset[channels].clone())
    if index in plan.gelu:
        if (whole := replacement.linear_ffn) is None:
            raise InputError(
                f"Block {index} has a gated or normalised FFN, which cannot be fused. "
                "Pass images, and a linear layer is fitted in its place."
            )
        linear: Any = linear_from(whole.weight.detach()[channels][:, channels], whole.bias.detach()[channels])
        # A fused FFN has the name of its first layer.
        linear.dense_name = next(iter(marked(block.mlp)))
        block.mlp = linear


def last_attention(plan: Plan, depth: int) -> int:
    """The block of the last attention layer that stays; `depth`, if none does."""
    return max(set(range(depth)) - set(plan.attention), default=depth)


def stream_channels(block: PrunedBlock, kept: Kept) -> Tensor | slice:
    """The channels of the residual stream that stay in a block."""
    output: Any = ffn_output(block.mlp)
    return kept.get((output.dense_name, "out"), slice(None))
