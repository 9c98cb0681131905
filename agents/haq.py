"""HAQ, by Wang et al.: DDPG picks the bit widths, and the last layers lose bits to meet the budget."""

from dataclasses import replace

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from vitprune.agents.training import DdpgAgent, bins
from vitprune.core.plan import PRECISIONS
from vitprune.predictor.units import action

BY_BITS = np.array([PRECISIONS.index(each) for each in ("int4", "int8", "float16", "float32")])


class Haq(DdpgAgent):
    def environment(self) -> VecEnv:
        problem = replace(self.problem, units=self.problem.units.restricted(["bits"]))
        return self.batched(problem, decode=lambda shares: action(0, BY_BITS[bins(shares, len(BY_BITS))]))
