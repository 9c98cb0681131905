"""Closed-form repair: least squares that steer a pruned model's activations back to the dense model's."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice

import torch
from torch import Tensor, nn

from vitprune.core.progress import SILENT, Progress
from vitprune.pruning.blocks import PrunedBlock
from vitprune.pruning.cut import StandIn, Surgeon
from vitprune.pruning.families import vit
from vitprune.pruning.fuse import linear_from
from vitprune.pruning.ridge import Ridge

# Enough rows to keep a matrix product efficient, and few enough to stay in the cache.
TOKENS_PER_BATCH = 2048
STAND_IN_STRENGTHS = (0.001, 0.01, 0.1)
REFIT_STRENGTHS = (0.01, 0.1, 1.0, 10.0)


def batches(tokens: Tensor) -> tuple[Tensor, ...]:
    return tokens.split(max(1, TOKENS_PER_BATCH // tokens.shape[1]))


def in_batches(function: Callable[[Tensor], Tensor], tokens: Tensor) -> Tensor:
    return torch.cat([function(batch) for batch in batches(tokens)])


@torch.no_grad()
def dense_trace(surgeon: Surgeon, tokens: Tensor) -> Iterator[Tensor]:
    """The residual stream before each block, and after the last."""
    yield tokens
    for block in surgeon.blocks:
        tokens = in_batches(block, tokens)
        yield tokens


@torch.no_grad()
def fit_stand_ins(surgeon: Surgeon, tokens: Tensor, progress: Progress = SILENT) -> list[StandIn]:
    """For each block, its attention's mean output and the linear map nearest to its FFN."""
    stand_ins = []
    for block in progress.track("Fitting stand-ins", surgeon.blocks):
        ridge, outputs = Ridge(STAND_IN_STRENGTHS), []
        total = torch.zeros_like(tokens[0, 0])
        for batch in batches(tokens):
            update = block.attention_branch(batch)
            total += update.mean(dim=1).sum(dim=0)
            stream = batch + update
            inputs = stream if block.post_norm else block.norm2(stream)
            response = block.mlp(inputs)
            ridge.add(inputs, response)
            outputs.append(stream + (block.norm2(response) if block.post_norm else response))
        stand_ins.append(StandIn(total / len(tokens), linear_from(*ridge.solve())))
        tokens = torch.cat(outputs)
    return stand_ins


@torch.no_grad()
def repair(
    pruned: vit.Model,
    dense: vit.Model,
    trace: Iterable[Tensor],
    start: int,
    quick: bool = False,
    progress: Progress = SILENT,
) -> None:
    """Refits `pruned` in place, from block `start` to the head, toward the `dense_trace`.

    Each fit reads the pruned model's own activations, so it also corrects the drift before it.
    A `quick` repair passes over the whole blocks that still compute every token, which are the dear ones.
    """
    streams = islice(trace, start, None)
    tokens = wanted = next(streams)
    for block, wanted in zip(progress.track("Repairing", list(pruned.blocks[start:])), streams, strict=True):
        tokens = in_batches(block.attend, tokens)
        is_dear = block.is_whole and tokens.shape == wanted.shape
        # A norm after the FFN makes its output no linear function of its weights.
        if block.post_norm or (quick and is_dear):
            tokens = tokens + in_batches(block.ffn_branch, tokens)
        else:
            tokens = _refit_ffn(block, tokens, wanted[:, : tokens.shape[1]])
    _refit_head(pruned, dense, tokens, wanted)


def _refit_ffn(block: PrunedBlock, tokens: Tensor, wanted: Tensor) -> Tensor:
    """Corrects the FFN's last layer, and returns the block's output."""
    layer = vit.ffn_output(block.mlp)
    ridge = Ridge(REFIT_STRENGTHS, intercept=layer.bias is not None)
    hidden: list[Tensor] = []
    with layer.register_forward_pre_hook(lambda _, inputs: hidden.append(inputs[0])):
        for batch, goal in zip(batches(tokens), batches(wanted), strict=True):
            error = goal - batch - block.ffn_branch(batch)
            ridge.add(hidden[-1], error)
    _correct(layer, *ridge.solve())
    return tokens + torch.cat([layer(batch) for batch in hidden])


def _refit_head(pruned: vit.Model, dense: vit.Model, tokens: Tensor, wanted: Tensor) -> None:
    if not vit.heads(pruned):
        return
    features = in_batches(partial(vit.pooled, pruned), tokens)
    logits = in_batches(partial(vit.classify, pruned), tokens)
    goal = in_batches(partial(vit.classify, dense), wanted)
    ridge = Ridge(REFIT_STRENGTHS)
    ridge.add(features[:, None], (goal - logits)[:, None])
    correction = ridge.solve()
    for head in vit.heads(pruned):
        _correct(head, *correction)


def _correct(layer: nn.Linear, weight: Tensor, bias: Tensor) -> None:
    """What is fitted is a correction, so that scarce data leaves a layer near its trained weights."""
    layer.weight += weight
    if layer.bias is not None:
        layer.bias += bias
