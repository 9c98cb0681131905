"""Surgery: from a dense model and a plan to a smaller model."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from vitprune.core.errors import InputError
from vitprune.core.plan import Plan
from vitprune.pruning.blocks import ConstantBranch, PrunedBlock
from vitprune.pruning.families import adapt, supported
from vitprune.pruning.families.layers import ffn_output, fused_ffn, has_plain_keys, narrowed_attention
from vitprune.pruning.fuse import linear_from
from vitprune.pruning.tokens import TokenMerge

NO_SETTINGS = "Only the ViT family, when it classifies, can merge tokens or take smaller images."


@dataclass(frozen=True)
class StandIn:
    """What takes the place of one block's attention layer, and of its FFN, when they are removed."""

    attention_offset: Tensor
    linear_ffn: nn.Linear | None


class Surgeon:
    """Cuts any number of plans from one dense model, which it leaves as it is.

    With `drop_dead_tokens`, a model whose head reads only the class token computes no other token after
    its last attention layer. The logits stay the same, but the patch features are gone.
    """

    def __init__(self, dense: nn.Module, drop_dead_tokens: bool = False) -> None:
        self.dense, self.family = supported(dense), adapt(dense)
        self.blocks = [block.eval() for block in self.family.open_blocks()]
        self.live_tokens = self.family.live_tokens if drop_dead_tokens else None

    @property
    def device(self) -> torch.device:
        return next(self.dense.parameters()).device

    def cut(self, plan: Plan, stand_ins: Sequence[StandIn]) -> nn.Module:
        return copy.deepcopy(self.view(plan, stand_ins)).requires_grad_().eval()

    def blank(self, plan: Plan) -> nn.Module:
        """With zeros in place of the removed layers: to be timed, or to have weights loaded into it."""
        return self.cut(plan, self.blank_stand_ins())

    def view(self, plan: Plan, stand_ins: Sequence[StandIn]) -> nn.Module:
        """The pruned model, sharing its weights with all other views. It must not be changed."""
        if plan.is_joint:
            raise InputError("A plan with widths or precisions needs a run with --env JointCompress-v0.")
        if plan.setting != Plan() and not self.family.takes_settings:
            raise InputError(f"{NO_SETTINGS} Leave image_size and merge out of the plan.")
        stem = adapt(self.family.stem(plan.image_size))
        plan.patches_left(stem.patch_count, len(self.blocks))
        blocks = (self._cut_block(index, plan, stand_in) for index, stand_in in enumerate(stand_ins))
        return stem.with_blocks(blocks, merging=bool(plan.merge)).eval()

    def first_change(self, plan: Plan) -> int:
        """How many leading blocks compute just what the dense model's do."""
        if plan.image_size:
            return 0
        merging = [index for index, count in enumerate(plan.merge or ()) if count]
        return min([self._first_narrow_block(plan), *plan.attention, *plan.gelu, *merging])

    def identity_stand_ins(self) -> list[StandIn]:
        """The published surgery: attention leaves nothing, and the identity replaces the GELU."""
        return [StandIn(_zeros(block)[0].clone(), fused_ffn(block.mlp)) for block in self.blocks]

    def blank_stand_ins(self) -> list[StandIn]:
        zeros = map(_zeros, self.blocks)
        return [StandIn(each[0].clone(), linear_from(each, each[0].clone())) for each in zeros]

    def _first_narrow_block(self, plan: Plan) -> int:
        """The block after whose attention only the live tokens go on; past the last, if there is none."""
        kept = set(range(len(self.blocks))) - set(plan.attention)
        return max(kept) if kept and self.live_tokens else len(self.blocks)

    def _cut_block(self, index: int, plan: Plan, stand_in: StandIn) -> PrunedBlock:
        dense, narrow = self.blocks[index], self._first_narrow_block(plan)
        block = PrunedBlock(dense.norm1, dense.attn, dense.norm2, dense.mlp, dense.post_norm, dense.entry)
        if index in plan.attention:
            block.norm1, block.attn = nn.Identity(), ConstantBranch(stand_in.attention_offset)
        elif self.live_tokens and index == narrow:
            block.attn = narrowed_attention(dense.attn, self.live_tokens)
            block.live_tokens = self.live_tokens
        if plan.merge_kind and index < narrow and (count := plan.merges(len(self.blocks))[index]):
            block.merge = TokenMerge(plan.merge_kind, count, self.family.prefix_tokens)
            block.guides_merge = has_plain_keys(block.attn)
        if index in plan.gelu:
            if stand_in.linear_ffn is None:
                raise InputError(
                    f"Block {index} has a gated or normalised FFN, which cannot be fused. "
                    "Pass images, and a linear layer is fitted in its place."
                )
            block.mlp = stand_in.linear_ffn
        return block


def _zeros(block: PrunedBlock) -> Tensor:
    """A square matrix of the block's width."""
    output = ffn_output(block.mlp)
    return output.weight.new_zeros(output.out_features, output.out_features)
