"""Swin V1 and V2: stages on ever coarser grids, with attention inside shifted windows."""

import copy
import math
from collections.abc import Iterable
from typing import Any

from timm.models.swin_transformer import SwinTransformer, SwinTransformerBlock
from timm.models.swin_transformer_v2 import SwinTransformerV2, SwinTransformerV2Block
from torch import Tensor, nn

from vitprune.pruning.autocast import without_autocast
from vitprune.pruning.blocks import PrunedBlock
from vitprune.pruning.families.base import Family

Grid = tuple[int, int]


def _as_map(tokens: Tensor, grid: Grid) -> Tensor:
    # After `unflatten`, the tracing exporter takes the batch size for a constant.
    return tokens.reshape(-1, *grid, tokens.shape[-1])


class Downsampling(nn.Module):
    def __init__(self, merging: nn.Module, grid: Grid) -> None:
        super().__init__()
        self.merging, self.grid = merging, grid

    def forward(self, tokens: Tensor) -> Tensor:
        # Under autocast, the residual stream would go on in 16 bits.
        return self.merging(_as_map(tokens, self.grid)).flatten(1, 2).type_as(tokens)


class WindowAttention(nn.Module):
    """timm shifts, pads and masks the windows in the block, so that is kept, without its other layers."""

    def __init__(self, block: Any, grid: Grid) -> None:
        super().__init__()
        del block.norm1, block.norm2, block.mlp
        self.windows, self.grid = block, grid

    def forward(self, tokens: Tensor, attn_mask: None = None) -> Tensor:
        return self.windows._attn(_as_map(tokens, self.grid)).flatten(1, 2)


class Stage(nn.Module):
    """Takes and gives feature maps, channels last, as timm's stages do."""

    def __init__(self, blocks: Iterable[nn.Module], grid: Grid) -> None:
        super().__init__()
        self.blocks, self.grid = nn.Sequential(*blocks), grid

    def forward(self, features: Tensor) -> Tensor:
        return _as_map(self.blocks(features.flatten(1, 2)), self.grid)


class SwinFamily(Family):
    model_types = (SwinTransformer, SwinTransformerV2)
    block_types = (SwinTransformerBlock, SwinTransformerV2Block)

    def open_blocks(self) -> list[PrunedBlock]:
        blocks = []
        for index, stage in enumerate(copy.deepcopy(self.model.layers)):
            entry = Downsampling(stage.downsample, self._grid(index - 1)) if index else None
            for block in stage.blocks:
                norm1, norm2, mlp = block.norm1, block.norm2, block.mlp
                attention = WindowAttention(block, self._grid(index))
                post_norm = type(block) is SwinTransformerV2Block
                blocks.append(PrunedBlock(norm1, attention, norm2, mlp, post_norm, entry))
                entry = None
        return blocks

    @property
    def blocks(self) -> list[Any]:
        return [block for stage in self.model.layers for block in stage.blocks]

    @property
    def head(self) -> nn.Module:
        return self.model.head.fc

    @property
    def prefix_tokens(self) -> int:
        return 0

    def with_blocks(self, blocks: Iterable[nn.Module], merging: bool = False) -> nn.Module:
        stages: list[list[nn.Module]] = [[]]
        for block in blocks:
            if block.entry is not None:
                stages.append([])
            stages[-1].append(block)
        return self._with_modules(
            layers=nn.Sequential(*(Stage(each, self._grid(index)) for index, each in enumerate(stages)))
        )

    def stem(self, image_size: int | None = None) -> nn.Module:
        return self._with_modules(layers=nn.Sequential(*(stage.downsample for stage in self.model.layers)))

    def embed(self, images: Tensor) -> Tensor:
        with without_autocast(images):
            return self.model.patch_embed(images).flatten(1, 2)

    def features(self, tokens: Tensor) -> Tensor:
        return self.norm(_as_map(tokens, self._grid(len(self.model.layers) - 1)))

    def _grid(self, stage: int) -> Grid:
        height, width = self.model.patch_embed.grid_size
        return math.ceil(height / 2**stage), math.ceil(width / 2**stage)
