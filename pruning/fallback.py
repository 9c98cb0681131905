"""A small classifier and a large one as one module."""

import torch
from torch import Tensor, nn


def margins(logits: Tensor) -> Tensor:
    """Returns each image's gap between its two greatest probabilities. A single logit stands against 0."""
    logits = logits.float().reshape(len(logits), -1)
    first, second = nn.functional.pad(logits, (int(logits.shape[1] == 1), 0)).softmax(dim=1).topk(2).values.T
    return first - second


class WithFallback(nn.Module):
    """Gives the `small` model's logits, or the `large` one's where the margin is below `threshold`."""

    def __init__(self, small: nn.Module, large: nn.Module, threshold: float) -> None:
        super().__init__()
        self.small, self.large, self.threshold = small, large, threshold

    def forward(self, images: Tensor) -> Tensor:
        logits = self.small(images).reshape(len(images), -1)
        if not (is_unsure := margins(logits) < self.threshold).any():
            return logits
        passed = self.large(images[is_unsure])
        return torch.index_put(logits, (is_unsure,), passed.reshape(len(passed), -1))
