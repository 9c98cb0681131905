"""Trains one PPO policy on the bundled profile, then asks it for three speed-ups."""

import gymnasium
from stable_baselines3 import PPO

env = gymnasium.make("vitprune:ViTPrune-v0")
agent = PPO("MlpPolicy", env, gamma=1.0, seed=0, device="cpu").learn(50_000)

for speedup in (1.2, 1.5, 2.0):
    observation, info = env.reset(options={"speedup": speedup})
    done = False
    while not done:
        action, _ = agent.predict(observation, deterministic=True)
        observation, _, done, _, info = env.step(action)
    predicted = f"{info['predicted_speedup']:.2f}x and {info['predicted_accuracy']:.1f}%"
    print(f"For {speedup}x: {info['plan']}. Predicted: {predicted}.")
