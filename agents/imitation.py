"""Self-imitation, after Oh et al.: a policy rehearses the best of its own episodes for each target."""

import numpy as np
import torch
from torch.nn import functional

from vitprune.agents.policy import GuardedPolicy
from vitprune.core.plan import Floats, Masks
from vitprune.core.problem import Problem
from vitprune.core.progress import Deadline
from vitprune.envs.dynamics import Episodes

BATCH_SIZE = 512
LEARNING_RATE = 5e-3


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
