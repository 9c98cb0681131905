"""The plans that a profile scores and times, so that the predictors can be fitted."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, zip_longest

import numpy as np

from vitprune.core.layout import GROUP_KINDS, REMOVED, GroupFacts
from vitprune.core.plan import ATTENTION_SITES, GELU_SITES, PRECISIONS, Floats, Plan
from vitprune.core.profile import Profile
from vitprune.predictor.accuracy import MIN_SQUARED_ERROR, block_places
from vitprune.predictor.error_curve import squared_errors
from vitprune.predictor.units import Layers, Rows, action

# BoundaryDPT walks 8 of 12 layers. Further on, accuracy collapses, and the fit would follow the collapse.
WALKED_SHARE = 2 / 3
# The level at which each kind of group is probed as a whole, and that at which a group is probed alone.
PROBED_LEVELS, LONE_LEVEL = {"channels": 3, "heads": 2, "ffn": 3, "embedding": 1}, 6
# The sites of each kind that are removed together, and the stride of the blocks whose sites come first.
PROBED_SITES, SITE_STRIDE = 2, 3
RANDOM_WIDTHS = 3


def single_site_plans(depth: int) -> list[Plan]:
    return [Plan.from_mask(mask) for mask in np.eye(2 * depth, dtype=bool)]


def site_groups(profile: Profile) -> tuple[GroupFacts, ...]:
    """Returns a profile's sites, each with the error of its own sample, or else with the median error."""
    samples = profile.borrowed or [each for each in profile.samples if each.plan.setting == profile.base]
    errors = squared_errors(samples, max((each.accuracy for each in samples), default=0))
    by_sites = {
        (each.plan.attention, each.plan.gelu): error
        for each, error in zip(samples[::-1], errors[::-1], strict=True)
    }
    alone = [by_sites.get((each.attention, each.gelu)) for each in single_site_plans(profile.depth)]
    usual = np.median([each for each in alone if each] or [1.0])
    return tuple(
        replace(
            group,
            errors=(
                *[0.0] * REMOVED,
                float(max(usual if error is None else error, 1e-3 * usual, MIN_SQUARED_ERROR)),
            ),
        )
        for group, error in zip(profile.groups, alone, strict=True)
    )


def site_errors(profile: Profile) -> Floats:
    return np.array([group.errors[REMOVED] for group in profile.groups])


def three_walks(site_errors: Floats) -> tuple[list[Plan], ...]:
    """Returns MAP's walks: attention only, GELU only, and both in turn. The sites of least error go first."""
    attention = tuple(np.argsort(site_errors[ATTENTION_SITES], kind="stable"))[:-1]
    gelu = tuple(np.argsort(site_errors[GELU_SITES], kind="stable"))
    steps = math.ceil(WALKED_SHARE * len(gelu))
    return (
        [Plan(attention=attention[:step]) for step in range(1, steps + 1)],
        [Plan(gelu=gelu[:step]) for step in range(1, steps + 1)],
        [Plan(attention[: step // 2], gelu[: step - step // 2]) for step in range(2, len(gelu) + 1)],
    )


def walk_plans(site_errors: Floats) -> list[Plan]:
    """Returns the three walks interleaved, so that the list is of use however early it is cut off."""
    return list(dict.fromkeys(chain([Plan()], *zip_longest(*three_walks(site_errors), fillvalue=Plan()))))


def depth_probes(depth: int) -> list[Plan]:
    """Returns models whose times separate the cost of attention, FFNs, fused FFNs and dead tokens."""
    blocks = tuple(range(depth))
    plans = (Plan(), Plan(gelu=blocks), Plan(blocks[:-1], blocks), Plan(blocks[1:], blocks))
    return list(dict.fromkeys([*plans, Plan(blocks[:-1]), Plan(blocks[1:])]))


def random_site_plans(depth: int, count: int, rng: np.random.Generator) -> list[Plan]:
    """Returns plans of the density that searches end on, each with an attention layer left."""
    masks = rng.random((count, 2 * depth)) < rng.uniform(0.15, 0.6, (count, 1))
    masks[masks[ATTENTION_SITES].all(axis=-1), 0] = False
    return [Plan.from_mask(mask) for mask in masks]


def kind_probes(units: Layers) -> Iterator[Rows]:
    """Yields each kind of group pruned in the early blocks and in the late ones, and two sites removed."""
    groups, is_late = units.profile.groups, block_places(units.profile.groups) > 0
    for kind in GROUP_KINDS:
        own = sorted(
            (i for i, group in enumerate(groups) if group.kind == kind), key=lambda i: groups[i].errors[-1]
        )
        halves = [([i for i in own if is_late[i] == late], PROBED_LEVELS[kind]) for late in (False, True)]
        for chosen, level in (*halves, (own[:PROBED_SITES], REMOVED)):
            row = _at_level(units, chosen, level)
            if row.any() and (level < REMOVED or row.max() == action(REMOVED, 0)):
                yield row


def site_probes(units: Layers) -> Iterator[Rows]:
    """Yields each site removed alone. The order strides over the blocks, so the first few show the trend."""
    sites = [(each.block, i) for i, each in enumerate(units.profile.groups) if each.block is not None]
    for _, group in sorted(sites, key=lambda site: site[0] % SITE_STRIDE):
        if (row := _at_level(units, [group], REMOVED)).max() == action(REMOVED, 0):
            yield row


def group_probes(units: Layers) -> Iterator[Rows]:
    """Yields each group alone, heavily pruned. The greatest estimates can be most wrong, and come first."""
    for group in np.argsort([-each.errors[LONE_LEVEL] for each in units.profile.groups]):
        if (row := _at_level(units, [group], LONE_LEVEL)).any():
            yield row


def random_row(units: Layers, rng: np.random.Generator) -> Rows:
    """Returns a random plan.

    Its share pruned and its mix of precisions are drawn, or all would cost alike.
    """
    levels = rng.binomial(REMOVED, rng.uniform(0.1, 0.8), len(units))
    precisions = rng.choice(len(PRECISIONS), len(units), p=rng.dirichlet([1, 2, 0.5, 0.5]))
    return units.legal(action(levels, precisions))


def width_probes(units: Layers, seed: int) -> list[Plan]:
    """Returns models to time: full widths at each precision, and then random widths at several."""
    rng, rows = np.random.default_rng(seed), list(units.starts)
    for mixed in (random_row(units, rng) for _ in range(RANDOM_WIDTHS)):
        rows += [mixed, *(units.legal(action(mixed // len(PRECISIONS), each)) for each in (0, 1))]
    return list(dict.fromkeys(map(units.decode, rows)))


def _at_level(units: Layers, groups: Sequence[int], level: int) -> Rows:
    return units.legal(action(level * np.isin(np.arange(len(units)), units.owners[list(groups)]), 0))
