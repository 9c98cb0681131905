"""BoundaryDPT's step 2: which sites go, learned through straight-through masks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vitprune.core.plan import ATTENTION_SITES, GELU_SITES, Floats
from vitprune.core.progress import Progress
from vitprune.pruning.blocks import Replacement
from vitprune.pruning.pruner import Pruner

STEPS = 48
IMAGES_PER_STEP = 8


def learn_site_scores(
    pruner: Pruner,
    replacements: Sequence[Replacement],
    tokens: Tensor,
    answers: Tensor,
    counts: tuple[int, int],
    seed: int,
    progress: Progress,
) -> Floats:
    """A score for each site, lowest for those to remove. `counts` is how many of each kind must go.

    The weights stay frozen. A masked site is replaced by its fitted replacement, so that it is judged
    after recovery, as it is for the other searchers. The masks close one by one over the first half.
    """
    generator = torch.Generator().manual_seed(seed)
    scores = tokens.new_zeros(2 * len(pruner.blocks))
    total = torch.zeros_like(scores)
    for step in progress.track("Learning site scores", range(STEPS)):
        keep = torch.ones_like(scores)
        # Gradients at the two kinds differ by orders of magnitude, so each kind is ranked apart.
        for kind, count in zip((ATTENTION_SITES, GELU_SITES), counts, strict=True):
            keep[kind][scores[kind].argsort(stable=True)[: min(count, 2 * (count + 1) * step // STEPS)]] = 0
        batch = torch.randperm(len(tokens), generator=generator)[:IMAGES_PER_STEP]
        scores -= mask_gradient(pruner, replacements, tokens[batch], answers[batch], keep)
        # A site near the threshold flips in and out, so the last scores alone would be noise.
        total += step * scores
    return total.cpu().double().numpy()


def mask_gradient(
    pruner: Pruner, replacements: Sequence[Replacement], tokens: Tensor, answers: Tensor, keep: Tensor
) -> Tensor:
    outputs = _masked_outputs(pruner, replacements, tokens, keep.requires_grad_())
    return torch.autograd.grad(pruner.task.loss(outputs, answers.to(outputs.device)), keep)[0]


def _masked_outputs(
    pruner: Pruner, replacements: Sequence[Replacement], tokens: Tensor, keep: Tensor
) -> Tensor:
    for block, replacement, (attention, gelu) in zip(
        pruner.blocks, replacements, keep.view(-1, 2), strict=True
    ):
        assert replacement.linear_ffn is not None
        tokens = block.enter(tokens)
        constant, attended = replacement.attention_offset, block.attention_branch(tokens)
        tokens = tokens + constant + attention * (attended - constant)
        linear, whole = block.ffn_branch(tokens, replacement.linear_ffn), block.ffn_branch(tokens)
        tokens = tokens + linear + gelu * (whole - linear)
    return pruner.task.canonical(pruner.family.outputs(tokens))
