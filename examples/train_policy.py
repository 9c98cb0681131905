"""Trains a stock Stable-Baselines3 agent on the bundled profile, and shows its plan for one speed-up."""

import gymnasium
from stable_baselines3 import PPO

env = gymnasium.make("vitprune:ViTPrune-v0", render_mode="ansi")
agent = PPO("MlpPolicy", env, gamma=1.0, seed=0, device="cpu").learn(30_000)

observation, done = env.reset(options={"speedup": 1.5})[0], False
while not done:
    observation, _, done, _, _ = env.step(agent.predict(observation, deterministic=True)[0])
print(env.render())
