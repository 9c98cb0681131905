"""The usual scores of a site, beside which step 2's learned ones are judged. The lowest go first."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from vitprune.core.plan import Floats
from vitprune.pruning.blocks import Replacement
from vitprune.pruning.pruner import Pruner
from vitprune.pruning.repair.residual import in_batches
from vitprune.pruning.site_scores import IMAGES_PER_STEP, mask_gradient


def magnitudes(pruner: Pruner) -> Floats:
    """The mean absolute weight of the site's branch, with its LayerScale folded in."""

    def magnitude(branch: nn.Module) -> float:
        weights = [
            layer.weight.detach().flatten() for layer in branch.modules() if isinstance(layer, nn.Linear)
        ]
        return float(torch.cat(weights).abs().mean())

    return np.array([magnitude(branch) for block in pruner.blocks for branch in (block.attn, block.mlp)])


def gradients(pruner: Pruner, replacements: Sequence[Replacement], tokens: Tensor, answers: Tensor) -> Floats:
    """The mean size of the loss's gradient at each site's mask, with every site kept: a Taylor score."""
    keep = tokens.new_ones(2 * len(pruner.blocks))
    batches = zip(tokens.split(IMAGES_PER_STEP), answers.split(IMAGES_PER_STEP), strict=True)
    sizes = [mask_gradient(pruner, replacements, *batch, keep).abs() for batch in batches]
    return torch.stack(sizes).mean(dim=0).cpu().double().numpy()


@torch.no_grad()
def entropies(pruner: Pruner, tokens: Tensor) -> Floats:
    """The entropy of the branch's output, with each channel taken for a Gaussian, less a constant."""
    scores = []
    for block in pruner.blocks:
        tokens = in_batches(block.enter, tokens)
        for branch in (block.attention_branch, block.ffn_branch):
            update = in_batches(branch, tokens)
            scores.append(float(update.flatten(0, 1).std(dim=0).clamp(min=1e-12).log().mean()))
            tokens = tokens + update
    return np.array(scores)
