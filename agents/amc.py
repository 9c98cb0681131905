"""AMC, by He et al.: DDPG picks a share to prune in each layer, clipped so that the budget can be met."""

from stable_baselines3.common.vec_env import VecEnv

from vitprune.agents.training import DdpgAgent, bins
from vitprune.agents.uniform import widths_alone
from vitprune.core.layout import REMOVED
from vitprune.predictor.units import action


class Amc(DdpgAgent):
    def environment(self) -> VecEnv:
        return self.batched(
            widths_alone(self.problem), decode=lambda shares: action(bins(shares, REMOVED), 0)
        )
