"""The plans to measure, by which the tables' estimates are fitted to real models."""

from collections.abc import Iterator

import numpy as np

from vitprune.core.joint import GROUP_KINDS
from vitprune.core.plan import PRECISIONS
from vitprune.predictor.layers.actions import REMOVED, Choices, LayerActions, action

PROBED_LEVELS = {"channels": 3, "heads": 2, "ffn": 3, "embedding": 1}
PROBED_SITES, SITE_STRIDE = 2, 3
LONE_LEVEL = 6
RANDOM_WIDTHS = 3


def random_choices(actions: LayerActions, rng: np.random.Generator) -> Choices:
    """A random plan. Its share pruned and its mix of precisions are drawn too, or all would cost alike."""
    levels = rng.binomial(REMOVED, rng.uniform(0.1, 0.8), len(actions))
    precisions = rng.choice(len(PRECISIONS), len(actions), p=rng.dirichlet([1, 2, 0.5, 0.5]))
    return actions.legal(action(levels, precisions))


def kind_probes(actions: LayerActions) -> Iterator[Choices]:
    """Each kind of group pruned in the early blocks and in the late ones, and two of its sites removed."""
    groups, is_late = actions.profile.groups, actions.positions > 0
    for kind in GROUP_KINDS:
        own = sorted(
            (i for i, group in enumerate(groups) if group.kind == kind), key=lambda i: groups[i].errors[-1]
        )
        halves = [([i for i in own if is_late[i] == late], PROBED_LEVELS[kind]) for late in (False, True)]
        for chosen, level in (*halves, (own[:PROBED_SITES], REMOVED)):
            levels = np.zeros(len(actions), dtype=int)
            levels[actions.owners[chosen]] = level
            choices = actions.legal(action(levels, 0))
            if choices.any() and (level < REMOVED or choices.max() == action(REMOVED, 0)):
                yield choices


def site_probes(actions: LayerActions) -> Iterator[Choices]:
    """Each site removed alone. The order strides over the blocks, so that the first few show the trend."""
    sites = [(each.block, i) for i, each in enumerate(actions.profile.groups) if each.block is not None]
    for _, group in sorted(sites, key=lambda site: site[0] % SITE_STRIDE):
        if actions.levels(choices := _alone(actions, group, REMOVED))[group] == REMOVED:
            yield choices


def group_probes(actions: LayerActions) -> Iterator[Choices]:
    """Each group alone, heavily pruned. The greatest estimates come first, as they can be most wrong."""
    for group in np.argsort([-each.errors[LONE_LEVEL] for each in actions.profile.groups]):
        if (choices := _alone(actions, group, LONE_LEVEL)).any():
            yield choices


def whole_probes(actions: LayerActions, seed: int) -> Iterator[Choices]:
    """Full widths at each precision, and then random widths at several."""
    rng = np.random.default_rng(seed)
    yield from actions.at_each_precision
    for _ in range(RANDOM_WIDTHS):
        mixed = random_choices(actions, rng)
        yield mixed
        yield from (actions.legal(action(mixed // len(PRECISIONS), precision)) for precision in (0, 1))


def _alone(actions: LayerActions, group: int, level: int) -> Choices:
    return actions.legal(action(level * (np.arange(len(actions)) == actions.owners[group]), 0))
