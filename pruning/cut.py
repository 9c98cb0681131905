"""Surgery: from a dense model and a plan to a smaller model."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from vitprune.core.errors import InputError
from vitprune.core.plan import Plan
from vitprune.pruning.blocks import ConstantBranch, PrunedBlock
from vitprune.pruning.families import vit
from vitprune.pruning.fuse import linear_from
from vitprune.pruning.tokens import TokenMerge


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
        self.dense = vit.supported(dense)
        self.blocks = [vit.open_block(block).eval() for block in self.dense.blocks]
        self.live_tokens = vit.live_tokens(self.dense) if drop_dead_tokens else None

    @property
    def device(self) -> torch.device:
        return next(self.dense.parameters()).device

    def cut(self, plan: Plan, stand_ins: Sequence[StandIn]) -> vit.Model:
        return copy.deepcopy(self.view(plan, stand_ins)).requires_grad_().eval()

    def blank(self, plan: Plan) -> vit.Model:
        """With zeros in place of the removed layers: to be timed, or to have weights loaded into it."""
        return self.cut(plan, self.blank_stand_ins())

    def view(self, plan: Plan, stand_ins: Sequence[StandIn]) -> vit.Model:
        """The pruned model, sharing its weights with all other views. It must not be changed."""
        stem = vit.stem(self.dense, plan.image_size)
        plan.patches_left(vit.patch_count(stem), len(self.blocks))
        blocks = (self._cut_block(index, plan, stand_in) for index, stand_in in enumerate(stand_ins))
        return vit.with_blocks(stem, blocks, merging=bool(plan.merge)).eval()

    def first_change(self, plan: Plan) -> int:
        """How many leading blocks compute just what the dense model's do."""
        if plan.image_size:
            return 0
        merging = [index for index, count in enumerate(plan.merge or ()) if count]
        return min([self._first_narrow_block(plan), *plan.attention, *plan.gelu, *merging])

    def identity_stand_ins(self) -> list[StandIn]:
        """The published surgery: attention leaves nothing, and the identity replaces the GELU."""
        return [StandIn(self._zeros(), vit.fused_ffn(block.mlp)) for block in self.blocks]

    def blank_stand_ins(self) -> list[StandIn]:
        width = self.dense.embed_dim
        return [StandIn(self._zeros(), linear_from(self._zeros(width), self._zeros())) for _ in self.blocks]

    def _zeros(self, *rows: int) -> Tensor:
        return next(self.dense.parameters()).new_zeros(*rows, self.dense.embed_dim)

    def _first_narrow_block(self, plan: Plan) -> int:
        """The block after whose attention only the live tokens go on; past the last, if there is none."""
        kept = set(range(len(self.blocks))) - set(plan.attention)
        return max(kept) if kept and self.live_tokens else len(self.blocks)

    def _cut_block(self, index: int, plan: Plan, stand_in: StandIn) -> PrunedBlock:
        dense, narrow = self.blocks[index], self._first_narrow_block(plan)
        block = PrunedBlock(dense.norm1, dense.attn, dense.norm2, dense.mlp, dense.post_norm)
        if index in plan.attention:
            block.norm1, block.attn = nn.Identity(), ConstantBranch(stand_in.attention_offset)
        elif self.live_tokens and index == narrow:
            block.attn = vit.narrowed_attention(dense.attn, self.live_tokens)
            block.live_tokens = self.live_tokens
        if plan.merge_kind and index < narrow and (count := plan.merges(len(self.blocks))[index]):
            block.merge = TokenMerge(plan.merge_kind, count, self.dense.num_prefix_tokens)
            block.guides_merge = vit.has_plain_keys(block.attn)
        if index in plan.gelu:
            if stand_in.linear_ffn is None:
                raise InputError(
                    f"Block {index} has a gated or normalised FFN, which cannot be fused. "
                    "Pass images, and a linear layer is fitted in its place."
                )
            block.mlp = stand_in.linear_ffn
        return block
