"""The parts that the Stable-Baselines3 agents share: their environment, training and curves."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from stable_baselines3 import DDPG
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecMonitor, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from vitprune.agents.base import Searcher
from vitprune.core.config import JOINT_ENV
from vitprune.core.plan import Floats
from vitprune.core.progress import Progress
from vitprune.envs.sb3 import Sb3VecEnv
from vitprune.envs.vector import PlanVectorEnv
from vitprune.predictor.problem import Problem
from vitprune.predictor.units import Rows

SITE_EPISODES, LAYER_EPISODES = 128, 64
REWARD_UNIT_POINTS = 10.0
# A later round starts from the last one's network, and gets this much less of the steps.
LATER_STEPS_DIVISOR = 3


class Agent(Searcher):
    """A searcher that trains a network, and proposes the best plans of all the episodes played."""

    network: Any = None

    @abstractmethod
    def algorithm(self, env: VecEnv) -> BaseAlgorithm: ...

    def environment(self) -> VecEnv:
        return self.batched(self.problem)

    def batched(
        self,
        problem: Problem,
        lookahead: bool = False,
        draw_limits: Callable[[int], Floats] | None = None,
        decode: Callable[[np.ndarray], Rows] | None = None,
    ) -> VecEnv:
        """Returns the run's own environment on a problem, with its rewards on a scale that suits a critic."""
        profile = problem.profile
        count = SITE_EPISODES if profile.has_sites else LAYER_EPISODES
        vector = gymnasium.make_vec(profile.env, count, profile=problem, lookahead=lookahead)
        assert isinstance(vector, PlanVectorEnv)
        vector.draw_limits = draw_limits
        env = Sb3VecEnv(vector, self.add, decode)
        # One model's widths differ by tenths of a point and another's by tens.
        return (
            CentredRewards(env)
            if profile.has_sites
            else VecNormalize(VecMonitor(env), norm_obs=False, gamma=1.0)
        )

    def search(self) -> None:
        agent = self.algorithm(self.environment())
        agent.set_logger(Logger(None, [_Curves(self.progress)]))
        if self.network:
            agent.policy.load_state_dict(self.network.state_dict())
        self.network = agent.policy
        timesteps = self.options.timesteps // (LATER_STEPS_DIVISOR if self.rounds else 1)
        timesteps = max(timesteps, self.problem.steps * agent.n_envs)
        with self.progress.task(f"Searching with {self.name.upper()}", timesteps) as advance:
            self.train(agent, timesteps, advance)

    def train(self, agent: BaseAlgorithm, timesteps: int, advance: Callable[[int], object]) -> None:
        self.learn(agent, timesteps, advance)

    def learn(
        self,
        agent: BaseAlgorithm,
        timesteps: int,
        advance: Callable[[int], object],
        callbacks: Sequence[BaseCallback] = (),
    ) -> None:
        logged_every = 1 if isinstance(agent, OnPolicyAlgorithm) else agent.n_envs
        callbacks = [_ProgressCallback(advance), *callbacks]
        agent.learn(timesteps, callbacks, logged_every, reset_num_timesteps=False)


class DdpgAgent(Agent):
    """DDPG, by Lillicrap et al., with one continuous action for each layer."""

    environments = (JOINT_ENV,)

    def algorithm(self, env: VecEnv) -> DDPG:
        return DDPG(
            "MlpPolicy",
            env,
            buffer_size=50_000,
            learning_starts=self.problem.steps * env.num_envs,
            gamma=1.0,
            tau=0.02,
            action_noise=NormalActionNoise(np.zeros(1), np.full(1, 0.3)),
            policy_kwargs={"net_arch": [64, 64]},
            seed=self.seed,
            device="cpu",
        )


def bins(shares: np.ndarray, count: int) -> Rows:
    return np.minimum(shares * count, count - 1).astype(int)


class CentredRewards(VecEnvWrapper):
    """Rewards without the dense model's value, a constant that would dominate the critic."""

    def __init__(self, env: Sb3VecEnv) -> None:
        super().__init__(VecMonitor(env))
        self._vector = env.env

    def reset(self) -> VecEnvObs:
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        # The last step starts new episodes, whose targets may value the dense model otherwise.
        dense_value = self._vector.episodes.dense_value
        observations, rewards, dones, infos = self.venv.step_wait()
        return observations, (rewards - dones * dense_value) / REWARD_UNIT_POINTS, dones, infos


class _ProgressCallback(BaseCallback):
    """Reports each step of the training to a progress bar."""

    def __init__(self, advance: Callable[[int], object]) -> None:
        super().__init__()
        self._advance = advance

    def _on_step(self) -> bool:
        self._advance(self.training_env.num_envs)
        return True


class _Curves(KVWriter):
    """Passes on what Stable-Baselines3 logs."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def write(self, key_values: Mapping[str, Any], key_excluded: Mapping[str, Any], step: int = 0) -> None:
        for tag, number in key_values.items():
            if "tensorboard" not in key_excluded[tag]:
                self._progress.scalar(tag, float(number), step)
