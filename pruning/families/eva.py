"""timm's `Eva`: EVA, EVA-02, DINOv3 and the other models with rotary positions."""

from collections.abc import Sequence

import torch
from timm.models.eva import Eva, EvaBlock, EvaBlockPostNorm
from torch import Tensor, nn

from vitprune.pruning.blocks import PrunedBlock
from vitprune.pruning.families.base import Family
from vitprune.pruning.families.layers import PositionalAttention, open_block


class EvaFamily(Family):
    model_types = (Eva,)
    block_types = (EvaBlock, EvaBlockPostNorm)

    def open_blocks(self) -> list[PrunedBlock]:
        blocks = [
            open_block(block, post_norm=True)
            if type(block) is EvaBlockPostNorm
            else open_block(block, (block.gamma_1, block.gamma_2))
            for block in self.blocks
        ]
        for block, rope in zip(blocks, self._ropes(), strict=True):
            block.attn = PositionalAttention(block.attn, "rope", rope)
        return blocks

    @torch.no_grad()
    def _ropes(self) -> Sequence[Tensor | None]:
        """The rotations that the model hands to each block. timm has several ways of making them."""
        recorders = [_RopeRecorder() for _ in self.blocks]
        blank = next(self.model.parameters()).new_zeros(
            1, self.model.in_chans, *self.model.patch_embed.img_size
        )
        self._with_modules(blocks=nn.Sequential(*recorders)).forward_features(blank)
        return [recorder.rope for recorder in recorders]


class _RopeRecorder(nn.Module):
    def forward(self, tokens: Tensor, rope: Tensor | None = None, **_: object) -> Tensor:
        self.rope = rope
        return tokens
