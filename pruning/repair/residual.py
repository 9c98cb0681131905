"""Repair of a transformer: least squares that move its residual stream back to the dense model's."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice

import torch
from torch import Tensor, nn

from vitprune.core.plan import Plan
from vitprune.core.progress import SILENT, Progress
from vitprune.pruning.blocks import PrunedBlock, Replacement
from vitprune.pruning.families import adapt
from vitprune.pruning.families.layers import ffn_output
from vitprune.pruning.fuse import linear_from
from vitprune.pruning.levers.depth import stream_channels
from vitprune.pruning.micro_batches import MicroBatches
from vitprune.pruning.process_group import current_group
from vitprune.pruning.pruner import Pruner
from vitprune.pruning.repair.ridge import Ridge
from vitprune.pruning.token_merging import Stream
from vitprune.pruning.width.channels import Kept

# Enough rows to keep a matrix product efficient, and few enough to stay in a CPU's cache.
TOKENS_PER_BATCH = 2048
# With fewer, a GPU waits for its kernels to be launched.
TOKENS_PER_GPU_BATCH = 16_384
REPLACEMENT_STRENGTHS = (0.001, 0.01, 0.1)
REFIT_STRENGTHS = (0.01, 0.1, 1.0, 10.0)


def batches(tokens: Tensor) -> tuple[Tensor, ...]:
    rows = TOKENS_PER_BATCH if tokens.is_cpu else TOKENS_PER_GPU_BATCH
    return tokens.split(max(1, rows // tokens.shape[1]))


def in_batches(function: Callable[[Tensor], Tensor], tokens: Tensor) -> Tensor:
    micro_batches = MicroBatches()
    return torch.cat([each for batch in batches(tokens) for each in micro_batches.apply(function, batch)])


@torch.no_grad()
def dense_trace(pruner: Pruner, tokens: Tensor) -> Iterator[Tensor]:
    """The residual stream before each block, and after the last."""
    yield tokens
    for block in pruner.blocks:
        tokens = in_batches(block, tokens)
        yield tokens


@torch.no_grad()
def fit_replacements(pruner: Pruner, tokens: Tensor, progress: Progress = SILENT) -> list[Replacement]:
    """For each block, its attention's mean output and the linear map nearest to its FFN."""
    replacements, images = [], int(current_group().all_reduce(torch.tensor(len(tokens))))
    for block in progress.track("Fitting replacements", pruner.blocks):
        ridge, outputs = Ridge(REPLACEMENT_STRENGTHS), []
        tokens = in_batches(block.enter, tokens)
        total = torch.zeros_like(tokens[0, 0])
        for batch in batches(tokens):
            update = block.attention_branch(batch)
            total += update.mean(dim=1).sum(dim=0)
            stream = batch + update
            inputs = stream if block.post_norm else block.norm2(stream)
            response = block.mlp(inputs)
            outputs.append(stream + (block.norm2(response) if block.post_norm else response))
            ridge.add(inputs, response, None if block.post_norm else _error_units(stream, outputs[-1]))
        replacements.append(
            Replacement(current_group().all_reduce(total) / images, linear_from(*ridge.solve()))
        )
        tokens = torch.cat(outputs)
    return replacements


@torch.no_grad()
def repair_stream(
    pruned: nn.Module,
    pruner: Pruner,
    plan: Plan,
    kept: Kept,
    trace: Iterable[Tensor],
    resized_trace: Iterable[Tensor] | None = None,
    quick: bool = False,
    progress: Progress = SILENT,
) -> None:
    """Refits `pruned` in place, from the plan's first change to the head, toward the `dense_trace`.

    Each fit reads the pruned model's own activations, so it also corrects the drift before it.
    At another image size, patches follow `resized_trace`, which is the dense model's at that size, and
    only the live tokens and the head make up for the detail that is lost.
    A `quick` repair skips the expensive blocks: the dense ones that compute more than the live tokens.
    """
    start, family = pruner.first_change(plan), adapt(pruned)
    traces = (
        ((each, each) for each in trace) if resized_trace is None else zip(trace, resized_trace, strict=True)
    )
    targets = islice(traces, start, None)
    full, resized = next(targets)
    sizes = [len(batch) for batch in batches(full)]
    channels = [stream_channels(block, kept) for block in pruner.blocks]
    streams = [Stream(batch) for batch in resized[..., channels[0]].split(sizes)]
    is_live_only = False
    blocks = progress.track("Repairing", family.blocks[start:])
    for block, own, (full, resized) in zip(blocks, channels[start:], targets, strict=True):
        is_live_only = is_live_only or block.live_tokens is not None
        target = (full if is_live_only else resized)[..., own]
        streams = repair_block(block, streams, target, skips_dense=quick and not is_live_only)
    repair_head(pruned, pruner, streams, full)


@torch.no_grad()
def repair_block(
    block: PrunedBlock, streams: list[Stream], target: Tensor, skips_dense: bool
) -> list[Stream]:
    """Refits the block in place toward the dense block's output, and returns its own."""
    # A norm after the FFN makes its output no linear function of its weights.
    if block.post_norm or (skips_dense and block.is_dense):
        return [block.step(stream) for stream in streams]
    targets = target.split([len(stream.tokens) for stream in streams])
    return _refit_ffn(block, [block.attend(stream) for stream in streams], targets)


@torch.no_grad()
def repair_head(pruned: nn.Module, pruner: Pruner, streams: list[Stream], dense_tokens: Tensor) -> None:
    family = adapt(pruned)
    if family.heads and family.pools:
        outputs = [stream.restored() for stream in streams]
        features = torch.cat([family.pooled(tokens) for tokens in outputs])
        logits = torch.cat([family.outputs(tokens) for tokens in outputs])
        correct_head(pruned, features, in_batches(pruner.family.outputs, dense_tokens) - logits)


@torch.no_grad()
def correct_head(model: nn.Module, features: Tensor, errors: Tensor) -> None:
    """Fits the head to the `errors` of its logits, on the images that gave these pooled features."""
    ridge = Ridge(REFIT_STRENGTHS)
    ridge.add(features[:, None], errors[:, None])
    correction = ridge.solve()
    for head in adapt(model).heads:
        _correct(head, *correction)


def _refit_ffn(block: PrunedBlock, streams: list[Stream], targets: Iterable[Tensor]) -> list[Stream]:
    """Corrects the FFN's last layer, and returns the block's output."""
    layer = ffn_output(block.mlp)
    ridge = Ridge(REFIT_STRENGTHS, intercept=layer.bias is not None)
    hidden: list[Tensor] = []
    with layer.register_forward_pre_hook(lambda _, inputs: hidden.append(inputs[0])):
        for stream, target in zip(streams, targets, strict=True):
            wanted, output = stream.merged_alike(target), stream.tokens + block.ffn_branch(stream.tokens)
            ridge.add(hidden[-1], wanted - output, _error_units(wanted, output))
    _correct(layer, *ridge.solve())
    return [stream.plus(layer(batch)) for stream, batch in zip(streams, hidden, strict=True)]


def _error_units(one: Tensor, other: Tensor) -> Tensor:
    """Each token's length, since the layers that follow see it through a norm.

    A trained ViT has a few tokens that are tens of times longer than the rest, and would dominate the fit.
    """
    return torch.maximum(one.norm(dim=2, keepdim=True), other.norm(dim=2, keepdim=True)).clamp(min=1e-6)


def _correct(layer: nn.Linear, weight: Tensor, bias: Tensor) -> None:
    """Adds a correction, so that scarce data leaves a layer near its trained weights."""
    layer.weight.add_(weight)
    if layer.bias is not None:
        layer.bias.add_(bias)
