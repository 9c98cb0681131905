"""The whole models to time, and the fit that turns their timings into a table of layer costs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import nnls

from vitprune.core.plan import ATTENTION_SITES, MERGE_KINDS, Floats, Plan
from vitprune.core.profile import Cost, LatencyTable, Layer, Layout
from vitprune.predictor.sites.costs import Knots, plan_speedup
from vitprune.predictor.sites.settings import SCHEDULES, image_sizes, merging

# Other token counts are timed through smaller images, with these shares of the dense side.
PROBED_SIDES = (0.75, 0.5, 0.3)


def probe_plans(depth: int) -> list[Plan]:
    """Models that together separate the cost of every kind of layer."""
    blocks = tuple(range(depth))
    plans = (Plan(), Plan(gelu=blocks), Plan(blocks[:-1], blocks), Plan(blocks[1:], blocks))
    return list(dict.fromkeys([*plans, Plan(blocks[:-1]), Plan(blocks[1:])]))


def stage_probes(layout: Layout) -> list[Plan]:
    """Models that separate the costs of blocks of different shapes."""
    stages = defaultdict(list)
    for index, block in enumerate(layout.blocks):
        stages[block.tokens, block.width, block.hidden].append(index)
    plans = [plan for blocks in map(tuple, stages.values()) for plan in (Plan(blocks), Plan(gelu=blocks))]
    return plans if len(stages) > 1 else []


def probed_sizes(layout: Layout) -> list[int]:
    sides = {max(round(share * layout.patches() ** 0.5), 1) for share in PROBED_SIDES}
    return [side * layout.patch_size for side in sorted(sides) if side**2 < layout.patches()]


def size_probes(layout: Layout) -> list[Plan]:
    """Models at smaller sizes. Costs on the live tokens do not change, so four are enough for each."""
    plans = probe_plans(layout.depth)[:4]
    return [replace(plan, image_size=size) for size in probed_sizes(layout) for plan in plans]


def merge_probes(layout: Layout) -> list[Plan]:
    """Models that merge one token in each block, since a merge costs much the same however many go.

    Without the FFNs, the merges are a share of the time that stands out from the noise.
    """
    blocks = tuple(range(layout.depth))
    return [
        Plan((), blocks, size, (1,) * min(layout.depth - 1, layout.patches(size) - 1), kind)
        for kind in MERGE_KINDS
        for size in (None, *probed_sizes(layout)[-2:][:1])
    ]


def merge_knots(layout: Layout, precision: str) -> list[Layer]:
    ends = (layout.prefix_tokens, layout.blocks[0].tokens)
    return [
        Layer(kind, tokens, (layout.blocks[0].width,), precision) for kind in MERGE_KINDS for tokens in ends
    ]


def random_plans(depth: int, count: int, rng: np.random.Generator) -> list[Plan]:
    """Plans of the density that searches end on, each with an attention layer left."""
    masks = rng.random((count, 2 * depth)) < rng.uniform(0.15, 0.6, (count, 1))
    masks[masks[ATTENTION_SITES].all(axis=-1), 0] = False
    return [Plan.from_mask(mask) for mask in masks]


def with_random_setting(plan: Plan, layout: Layout, rng: np.random.Generator) -> Plan:
    sizes = [None, *image_sizes(layout)]
    size, kind = sizes[rng.integers(len(sizes))], MERGE_KINDS[rng.integers(len(MERGE_KINDS))]
    schedule = SCHEDULES[rng.integers(len(SCHEDULES))]
    return merging(layout, size, kind, schedule, rng.uniform(0, 0.6)).with_sites(plan.mask(layout.depth))


def fit_costs(
    knots: Iterable[Layer], models: Sequence[Sequence[Layer]], latencies_ms: Sequence[float]
) -> tuple[Cost, ...]:
    """The knots' costs, none below 0, whose sums best match the timings of whole models.

    A layer timed alone runs from a warm cache, and no runtime fuses it with its neighbours.
    """
    columns = {layer: column for column, layer in enumerate(dict.fromkeys(knots))}
    blend, design = Knots(columns), np.zeros((len(models), len(columns)))
    for row, layers in zip(design, models, strict=True):
        for layer in layers:
            for knot, weight in blend.weights(layer).items():
                row[columns[knot]] += weight
    # Timing noise grows with the time, so it is relative errors that are minimised.
    solution = nnls(design / np.array(latencies_ms)[:, None], np.ones(len(models)))[0]
    return tuple(Cost(layer, float(ms)) for layer, ms in zip(columns, solution, strict=True))


def errors_percent(layout: Layout, table: LatencyTable, plans: Sequence[Plan], speedups: Floats) -> Floats:
    """The error of each predicted latency. Through the measured speed-ups, the machine's speed cancels."""
    return 100 * np.abs(speedups / [plan_speedup(layout, table, plan) for plan in plans] - 1)
