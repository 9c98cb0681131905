"""Self-imitation, after Oh et al.: a policy rehearses the best of its own episodes for each target."""

import numpy as np
import torch
from torch.nn import functional

from vitprune.agents.policy import GuardedPolicy
from vitprune.core.plan import Floats, Masks
from vitprune.core.problem import SPEEDUP, Problem
from vitprune.core.progress import Deadline
from vitprune.envs.dynamics import Episodes

BATCH_SIZE = 512
LEARNING_RATE = 5e-3
# The least and the most by which a close call lies off a plan's speed-up, as shares of it.
CLOSE_CALL_GAPS = (1e-4, 1e-2)


def imitate(
    network: GuardedPolicy,
    problem: Problem,
    played: Masks,
    limits: Floats,
    steps: int,
    doubt: float,
    deadline: Deadline,
) -> None:
    """`doubt` is the label smoothing, which keeps a policy trying the plans next to its best."""
    if not steps or deadline.passed:
        return
    limits = _with_close_calls(limits, problem.costs.speedup(played))
    best = played[problem.objective(played, limits[:, None]).argmax(axis=1)]
    episodes = Episodes(problem)
    seen = [episodes.reset(limits), *(episodes.step(actions)[0] for actions in best.T)]
    observations, actions = torch.from_numpy(np.vstack(seen[:-1])), torch.from_numpy(best.T.ravel()).long()

    optimiser = torch.optim.Adam(network.parameters(), LEARNING_RATE, fused=True)
    for step in range(steps):
        if deadline.passed:
            break
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * min(10 * (step + 1) / steps, 1 - step / steps)
        batch = torch.randint(len(actions), (BATCH_SIZE,))
        logits = network.logits(observations[batch])
        optimiser.zero_grad()
        functional.cross_entropy(logits, actions[batch], label_smoothing=doubt).backward()
        optimiser.step()


def _with_close_calls(limits: Floats, speedups: Floats) -> Floats:
    """Moves every other speed-up beside the nearest plan's, where the best plan changes."""
    limits, rows = limits.copy(), np.flatnonzero(~np.isnan(limits[:, SPEEDUP]))[::2]
    nearest = speedups[np.abs(limits[rows, SPEEDUP, None] - speedups).argmin(axis=1)]
    gaps = np.geomspace(*CLOSE_CALL_GAPS, 16)
    limits[rows, SPEEDUP] = nearest * (1 + np.resize([*gaps, *-gaps], len(rows)))
    return limits
