"""The image sizes and token schedules that are worth a trial."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Literal, get_args

from vitprune.core.plan import MERGE_KINDS, MergeKind, Plan
from vitprune.core.profile import Layout
from vitprune.predictor.sites.costs import smallest_mask

# alternate: a share in every other block. late: a share in every block after the first quarter. staged: a
# share at each quarter of the depth. even: the same number in every block, as ToMe was published.
# They serve to time models and to run the peers. A search takes its counts from a `MergeModel`.
Schedule = Literal["alternate", "late", "staged", "even"]
SCHEDULES: tuple[Schedule, ...] = get_args(Schedule)
EASED_SHARE = 0.85

# From a plan to its predicted speed-up.
Speedup = Callable[[Plan], float]


def image_sizes(layout: Layout) -> list[int]:
    """Smaller sizes, down to half the dense side, greatest first."""
    if layout.image_size is None:
        return []
    side = layout.image_size // layout.patch_size
    return [each * layout.patch_size for each in range(side - 1, math.ceil(side / 2) - 1, -1)]


def merging(
    layout: Layout, image_size: int | None, kind: MergeKind, schedule: Schedule, strength: float
) -> Plan:
    """The setting that follows a schedule, from merging nothing at strength 0 to the most at 1."""
    depth, patches = layout.depth, layout.patches(image_size)
    blocks_taking_a_share = {
        "alternate": range(depth // 6, depth - 2, 2),
        "late": range(depth // 4, depth),
        "staged": [depth * quarter // 4 for quarter in (1, 2, 3)],
    }
    left, unrounded, counts = patches, float(patches), []
    for block in range(depth - 1):
        if schedule == "even":
            unrounded -= strength * patches / 4
        elif block in blocks_taking_a_share[schedule]:
            unrounded *= 1 - strength / 2
        counts.append(min(left - round(unrounded), left // 2))
        left -= counts[-1]
    return Plan(image_size=image_size, merge=tuple(counts), merge_kind=kind)


def eased(layout: Layout, setting: Plan) -> Plan:
    """A somewhat milder setting, which leaves a part of the speed-up to the removal of layers."""
    if setting.merge:
        return replace(setting, merge=tuple(int(EASED_SHARE * count) for count in setting.merge))
    larger = [size for size in image_sizes(layout) if size > (setting.image_size or math.inf)]
    return Plan(image_size=min(larger, default=None))


def fastest_plan(layout: Layout, predict: Speedup, levers: Collection[str]) -> Plan:
    """The fastest of all that these levers offer."""
    sizes = [None, *image_sizes(layout)[-1:]] if "resolution" in levers else [None]
    plans = [Plan(image_size=size) for size in sizes]
    if "tokens" in levers:
        plans += [merging(layout, size, kind, "even", 1) for size in sizes for kind in MERGE_KINDS]
    if "depth" in levers:
        plans = [plan.with_sites(smallest_mask(layout.depth)) for plan in plans]
    return max(plans, key=predict)
