"""What the Stable-Baselines3 agents share: their rewards, their deadline and their curves."""

from collections.abc import Callable, Mapping
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.vec_env import VecEnvWrapper, VecMonitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from vitprune.core.progress import Deadline, Progress
from vitprune.envs.batched import BatchedEnv

REWARD_UNIT_POINTS = 10.0


class CentredRewards(VecEnvWrapper):
    """Takes out the dense model's worth, which no action changes and which would swamp the critic."""

    def __init__(self, env: BatchedEnv) -> None:
        super().__init__(VecMonitor(env))
        self._episodes = env.episodes

    def reset(self) -> VecEnvObs:
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        # The last step starts new episodes, whose targets may value the dense model otherwise.
        dense_value = self._episodes.dense_value
        observations, rewards, dones, infos = self.venv.step_wait()
        return observations, (rewards - dones * dense_value) / REWARD_UNIT_POINTS, dones, infos


class Watch(BaseCallback):
    """Stops at the deadline, but not before the first episodes have ended."""

    def __init__(self, advance: Callable[[int], object], deadline: Deadline) -> None:
        super().__init__()
        self._advance, self._deadline = advance, deadline

    def _on_step(self) -> bool:
        self._advance(self.training_env.num_envs)
        return not (self._deadline.passed and self.locals["dones"].all())


def curves(progress: Progress, prefix: str = "") -> Logger:
    return Logger(None, [_Curves(progress, prefix)])


class _Curves(KVWriter):
    def __init__(self, progress: Progress, prefix: str) -> None:
        self._progress, self._prefix = progress, prefix

    def write(self, key_values: Mapping[str, Any], key_excluded: Mapping[str, Any], step: int = 0) -> None:
        for tag, number in key_values.items():
            if "tensorboard" not in key_excluded[tag]:
                self._progress.scalar(self._prefix + tag, float(number), step)
