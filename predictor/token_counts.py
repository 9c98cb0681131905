"""A token count for each block: the merges of least error for each latency, by dynamic programming."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.optimize import lsq_linear

from vitprune.core.layout import Layout
from vitprune.core.plan import Floats, MergeKind, Plan

LIKELIEST_KIND: MergeKind = "ward"
PROBED_BLOCKS, TIMED_MERGES = 6, 4
MIN_TOKEN_SHARE = 0.3
# Halving the tokens was measured to give about six times the squared error of merging a quarter.
DISTORTION_POWER = 1.6
# Of a block's time. That part comes before its merge.
ATTENTION_SHARE = 0.4
TOKEN_LEVELS, TIME_STEPS = 48, 400


class Merges(NamedTuple):
    """Each block's merged tokens, and their predicted speed-up over merging none."""

    counts: tuple[int, ...]
    speedup: float


@dataclass(frozen=True)
class MergeModel:
    """The error and the latency of any token counts.

    Attributes:
        sensitivities: For each block but the last, the squared error of halving the tokens there alone.
        overhead: A merge's own latency, in the time that all tokens take in one block.
        token_share: The share of the latency that follows the tokens. At batch 1, reading weights does not.
        first_overhead: The share of the latency that any merging adds, since later attention needs a bias.
    """

    sensitivities: tuple[float, ...]
    overhead: float
    token_share: float = 1.0
    first_overhead: float = 0.0

    @classmethod
    def measured(
        cls,
        layout: Layout,
        kind: MergeKind,
        error: Callable[[Plan], float],
        speedup: Callable[[Plan], float],
    ) -> "MergeModel":
        """From the errors of a few plans and the timings of three. `speedup` is over merging nothing."""

        def halving(block: int) -> Plan:
            return Plan(merge=(0,) * block + (layout.patches() // 2,), merge_kind=kind)

        blocks = range(layout.depth - 1)
        if not blocks:
            return cls((), 0.0)
        probed = np.unique(np.linspace(0, blocks[-1], PROBED_BLOCKS).round().astype(int))
        logs = [2 * np.log(max(error(halving(block)), 1e-9)) for block in probed.tolist()]
        sensitivities = tuple(np.exp(np.interp(blocks, probed, logs)).tolist())

        eighth = max(layout.patches() // 8, 1)
        spread = Plan(merge=(eighth,) * min(TIMED_MERGES, len(blocks), layout.patches() - 1), merge_kind=kind)
        timed = [halving(0), halving(len(blocks) // 2), spread]
        terms = [[-_saved(layout, plan), 1, np.count_nonzero(plan.merges(layout.depth))] for plan in timed]
        added = [1 / speedup(plan) - 1 for plan in timed]
        bounds = (MIN_TOKEN_SHARE, 0, 0), (1, np.inf, np.inf)
        token_share, first, each = lsq_linear(terms, added, bounds, "bvls").x.tolist()
        return cls(sensitivities, each * layout.depth / token_share, token_share, first)

    def front(self, layout: Layout, image_size: int | None = None) -> tuple[Merges, ...]:
        """The counts that none beat in both error and latency, from merging nothing to the fastest."""
        return _front(self, layout.patches(image_size), layout.prefix_tokens, layout.blocks[0].tokens)

    def mildest(self, layout: Layout, kind: MergeKind, speedup: float, image_size: int | None = None) -> Plan:
        """Returns the setting of least error that is predicted to give the speed-up, or else the fastest."""
        front = self.front(layout, image_size)
        merges = next((each for each in front if each.speedup >= speedup), front[-1])
        return Plan(image_size=image_size, merge=merges.counts, merge_kind=kind)


def most_merges(layout: Layout) -> Plan:
    """Returns the setting that halves the patch tokens in every block but the last."""
    left = [layout.patches()]
    for _ in range(layout.depth - 1):
        left.append(left[-1] - left[-1] // 2)
    return Plan(merge=tuple((-np.diff(left)).tolist()), merge_kind=LIKELIEST_KIND)


def distortion(patches: int, left: Floats) -> Floats:
    """The squared error of so few tokens, over that of half as many as there were."""
    return (patches / left - 1) ** DISTORTION_POWER


def _block_time(entering: Floats, leaving: Floats) -> Floats:
    return ATTENTION_SHARE * entering + (1 - ATTENTION_SHARE) * leaving


def _saved(layout: Layout, plan: Plan) -> float:
    """The share of the tokens' time that the merges save."""
    gone = 1 - np.array(layout.tokens_left(plan)) / layout.blocks[0].tokens
    return float(_block_time(gone[:-2], gone[1:-1]).sum()) / layout.depth


@lru_cache(16)
def _front(model: MergeModel, patches: int, prefix: int, dense_tokens: int) -> tuple[Merges, ...]:
    """A state is the patches left and the time spent. The stem and the last block count as one block."""
    levels = np.unique(np.linspace(1, patches, TOKEN_LEVELS).round().astype(int))[::-1]
    before, after = levels[:, None], levels[None, :]
    shares = (levels + prefix) / (patches + prefix)
    overheads = (after < before) * model.overhead * dense_tokens / (patches + prefix)
    unit = int(np.ceil(TIME_STEPS / max(blocks := len(model.sensitivities), 1)))
    steps = (unit * (_block_time(shares[:, None], shares) + overheads)).round().astype(int)
    is_legal = (after <= before) & (before - after <= before // 2)
    added = distortion(patches, after) - distortion(patches, before)

    times, sources = np.arange(unit * blocks + 1), np.arange(len(levels))[:, None, None]
    earlier = times - steps[..., None]
    errors, choices = np.full((len(levels), len(times)), np.inf), []
    errors[0, 0] = 0
    for sensitivity in model.sensitivities:
        reached = errors[sources, earlier.clip(min=0)] + sensitivity * added[..., None]
        reached = np.where(is_legal[..., None] & (earlier >= 0), reached, np.inf)
        errors = reached.min(axis=0)
        choices.append(reached.argmin(axis=0))

    def merges(time: int) -> Merges:
        saved, path = (blocks - time / unit) / (blocks + 1), [errors[:, time].argmin()]
        speedup = 1 / (1 - model.token_share * saved + model.first_overhead * (saved > 0))
        for choice in reversed(choices):
            path.append(choice[path[-1], time])
            time -= steps[path[-1], path[-2]]
        return Merges(tuple(np.diff(levels[path])[::-1].tolist()), speedup)

    least = errors.min(axis=0)
    is_on_front = least < np.minimum.accumulate([np.inf, *least[:-1]])
    none, *others = map(merges, times[is_on_front][::-1].tolist())
    return none, *(each for each in others if each.speedup > 1)
