"""BEiT, whose attention adds a learned bias for each relative position."""

from timm.models.beit import Beit, Block

from vitprune.pruning.blocks import PrunedBlock
from vitprune.pruning.families.base import Family
from vitprune.pruning.families.layers import PositionalAttention, open_block


class BeitFamily(Family):
    model_types = (Beit,)
    block_types = (Block,)

    def open_blocks(self) -> list[PrunedBlock]:
        shared_bias = None if self.model.rel_pos_bias is None else self.model.rel_pos_bias()
        blocks = [open_block(block, (block.gamma_1, block.gamma_2)) for block in self.blocks]
        for block in blocks:
            block.attn = PositionalAttention(block.attn, "shared_rel_pos_bias", shared_bias)
        return blocks
