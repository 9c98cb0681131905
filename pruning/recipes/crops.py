"""Random resized crops and flips of images that are already preprocessed."""

import torch
from torch import Tensor
from torch.nn import functional

MIN_AREA, MAX_LOG_ASPECT = 0.5, 0.15


def draw_crops(count: int, generator: torch.Generator) -> Tensor:
    """Affine matrices, each from an output's coordinates to a window within its image."""
    area, aspect, flip, left, top = torch.rand(5, count, generator=generator)
    side, stretch = (MIN_AREA + (1 - MIN_AREA) * area).sqrt(), (MAX_LOG_ASPECT * (2 * aspect - 1)).exp()
    width, height, zero = (side * stretch).clamp(max=1), (side / stretch).clamp(max=1), torch.zeros(count)
    across = torch.where(flip < 0.5, -width, width), zero, (1 - width) * (2 * left - 1)
    down = zero, height, (1 - height) * (2 * top - 1)
    return torch.stack([*across, *down], dim=1).view(count, 2, 3)


def cropped(images: Tensor, crops: Tensor) -> Tensor:
    grid = functional.affine_grid(crops.to(images), list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, "bicubic", "border", align_corners=False)
