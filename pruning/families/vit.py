"""timm's `VisionTransformer`: ViT, DeiT, DINOv2, and the towers of CLIP and SigLIP."""

import copy
from typing import Any

from timm.models.deit import VisionTransformerDistilled
from timm.models.vision_transformer import Block, ResPostBlock, VisionTransformer
from torch import nn

from vitprune.core.plan import grid_side
from vitprune.pruning.blocks import PrunedBlock
from vitprune.pruning.families.base import Family
from vitprune.pruning.families.layers import open_block
from vitprune.pruning.input_resize import resize_inputs


class VitFamily(Family):
    model_types = (VisionTransformer,)
    block_types = (Block, ResPostBlock)
    takes_settings = True

    def open_blocks(self) -> list[PrunedBlock]:
        return [
            open_block(block, post_norm=True)
            if type(block) is ResPostBlock
            else open_block(block, tuple(getattr(scale, "gamma", None) for scale in (block.ls1, block.ls2)))
            for block in self.blocks
        ]

    @property
    def heads(self) -> list[nn.Linear]:
        distilled = getattr(self.model, "head_dist", None)
        return [*super().heads, distilled] if isinstance(distilled, nn.Linear) else super().heads

    @property
    def live_tokens(self) -> int | None:
        return 2 if isinstance(self.model, VisionTransformerDistilled) else super().live_tokens

    def stem(self, image_size: int | None = None) -> nn.Module:
        """For another image size it is a copy, with its positions resampled. It takes the dense size too."""
        stem: Any = super().stem()
        if image_size is not None:
            grid_side(image_size, self.patch_size)
            stem = copy.deepcopy(stem)
            size = stem.patch_embed.img_size
            stem.set_input_size((image_size, image_size))
            if size and tuple(size) != (image_size, image_size):
                resize_inputs(stem.patch_embed, size, image_size)
        return stem
