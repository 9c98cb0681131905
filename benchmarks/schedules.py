"""Fixed token schedules, which the peer ToMe chooses among."""

from typing import Literal, get_args

from vitprune.core.layout import Layout
from vitprune.core.plan import MergeKind, Plan

# alternate: a share in every other block. late: a share in every block after the first quarter. staged: a
# share at each quarter of the depth. even: the same number in every block, as ToMe was published.
Schedule = Literal["alternate", "late", "staged", "even"]
SCHEDULES: tuple[Schedule, ...] = get_args(Schedule)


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
