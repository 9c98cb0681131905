"""Behaviour cloning, and self-imitation after Oh et al.: the cloning of a policy's own best episodes."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from vitprune.agents.policy import LogitsPolicy, episodes_for
from vitprune.core.plan import Floats, Masks
from vitprune.predictor.problem import SPEEDUP, Problem
from vitprune.predictor.units import Rows

BATCH_SIZE = 512
LEARNING_RATE = 5e-3
# The least and the most by which a boundary target lies off a plan's speed-up, as shares of it.
BOUNDARY_GAPS = (1e-4, 1e-2)


def imitate(
    network: LogitsPolicy,
    problem: Problem,
    played: Masks,
    limits: Floats,
    steps: int,
    smoothing: float,
) -> None:
    """Behaviour cloning of the best `played` plan for each target. Label smoothing keeps it exploring."""
    if not steps:
        return
    limits = _with_boundary_targets(limits, problem.predict(played).speedup)
    best = played[problem.predict(played, limits[:, None]).objective.argmax(axis=1)]
    clone(network, *demonstrations(network, problem, best, limits), steps, smoothing)


def demonstrations(
    network: LogitsPolicy, problem: Problem, plans: Rows, limits: Floats | None
) -> tuple[Tensor, Tensor]:
    """The observations and actions of the episodes that end in these plans."""
    episodes = episodes_for(network, problem)
    seen = [episodes.reset(len(plans), limits), *(episodes.step(actions)[0] for actions in plans.T)]
    return torch.from_numpy(np.vstack(seen[:-1])), torch.from_numpy(plans.T.ravel()).long()


def clone(
    network: LogitsPolicy,
    observations: Tensor,
    actions: Tensor,
    steps: int,
    smoothing: float = 0.0,
) -> None:
    optimiser = torch.optim.Adam(network.parameters(), LEARNING_RATE, fused=True)
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * min(10 * (step + 1) / steps, 1 - step / steps)
        batch = torch.randint(len(actions), (BATCH_SIZE,))
        logits = network.logits(observations[batch])
        optimiser.zero_grad()
        functional.cross_entropy(logits, actions[batch], label_smoothing=smoothing).backward()
        optimiser.step()


def _with_boundary_targets(limits: Floats, speedups: Floats) -> Floats:
    """Moves every other speed-up beside the nearest plan's, where the best plan changes."""
    limits, rows = limits.copy(), np.flatnonzero(~np.isnan(limits[:, SPEEDUP]))[::2]
    nearest = speedups[np.abs(limits[rows, SPEEDUP, None] - speedups).argmin(axis=1)]
    gaps = np.geomspace(*BOUNDARY_GAPS, 16)
    limits[rows, SPEEDUP] = nearest * (1 + np.resize([*gaps, *-gaps], len(rows)))
    return limits
