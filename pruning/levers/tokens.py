"""Tokens: merging patch tokens between the two branches of a block."""

from collections.abc import Collection

from torch import nn

from vitprune.core.plan import Plan, Precision, grid_side
from vitprune.pruning.families import adapt, has_family
from vitprune.pruning.families.layers import has_plain_keys
from vitprune.pruning.levers.base import Lever, LeverInputs
from vitprune.pruning.token_merging import TokenMerge


class Tokens(Lever):
    def is_used_by(self, plan: Plan) -> bool:
        return bool(plan.merge)

    def refusal(self, dense: nn.Module, precisions: Collection[Precision]) -> str | None:
        is_possible = has_family(dense) and adapt(dense).takes_settings
        return None if is_possible else "Only the ViT family, when it classifies, can merge tokens."

    def apply(self, model: nn.Module, plan: Plan, inputs: LeverInputs) -> nn.Module:
        if not plan.merge_kind:
            return model
        family = adapt(model)
        patches = (
            grid_side(plan.image_size, family.patch_size) ** 2 if plan.image_size else family.patch_count
        )
        plan.patches_left(patches, len(family.blocks))
        for block, count in zip(family.blocks, plan.merges(len(family.blocks)), strict=True):
            if block.live_tokens:
                break
            if count:
                block.merge = TokenMerge(plan.merge_kind, count, family.prefix_tokens)
                block.guides_merge = has_plain_keys(block.attn)
        return family.with_blocks(family.blocks, merging=True)
