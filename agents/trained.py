"""A user's own Stable-Baselines3 agent as a searcher."""

from typing import Any, ClassVar

import torch
from stable_baselines3.common.base_class import BaseAlgorithm

from vitprune.agents.base import Searcher
from vitprune.agents.policy import roll_out
from vitprune.core.config import DEPTH_ENV, JOINT_ENV
from vitprune.core.errors import InputError
from vitprune.envs.plan_env import EPISODES


class TrainedAgent(Searcher):
    """Proposes the best plans among an agent's episodes. The agent is left as it is."""

    agent: ClassVar[Any]

    @classmethod
    def of(cls, agent: BaseAlgorithm) -> type[Searcher]:
        """Returns the searcher of an agent, for the environment whose observations that was trained on."""
        spaces = agent.observation_space, agent.action_space
        own = [
            DEPTH_ENV if has_sites else JOINT_ENV
            for (has_sites, _), kind in EPISODES.items()
            if kind.spaces() == spaces
        ]
        if not own:
            raise InputError(
                f"This {type(agent).__name__} was not trained on one of vitprune's environments."
            )
        return type(type(agent).__name__, (cls,), {"agent": agent, "environments": tuple(own)})

    def search(self) -> None:
        torch.manual_seed(self.seed)
        self.add(roll_out(self.agent.policy, self.problem, 1))
        self.add(roll_out(self.agent.policy, self.problem, self.options.trials, deterministic=False))
