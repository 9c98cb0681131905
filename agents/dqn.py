"""Stable-Baselines3's DQN, by Mnih et al., trained for the problem's target."""

from stable_baselines3 import DQN
from stable_baselines3.common.vec_env import VecEnv

from vitprune.agents.policy import roll_out
from vitprune.agents.training import Agent


class Dqn(Agent):
    def algorithm(self, env: VecEnv) -> DQN:
        return DQN(
            "MlpPolicy",
            env,
            learning_rate=2e-3,
            buffer_size=100_000,
            learning_starts=self.problem.steps * env.num_envs,
            batch_size=256,
            gamma=1.0,
            train_freq=1,
            n_steps=3,
            target_update_interval=10 * env.num_envs,
            exploration_fraction=0.5,
            seed=self.seed,
            device="cpu",
        )

    def search(self) -> None:
        super().search()
        self.add(roll_out(self.network, self.problem, 1))
