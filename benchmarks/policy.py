"""One policy for each bundled profile: its regret there and elsewhere, and the environment's speed."""

import argparse
import time
from typing import cast

import gymnasium
import numpy as np
import torch
from stable_baselines3.common.policies import BasePolicy

from benchmarks import workloads
from vitprune.agents import exact, ppo
from vitprune.agents.base import SearchOptions
from vitprune.agents.pareto import pareto_set
from vitprune.agents.policy import restored, roll_out
from vitprune.core.policy import Policy
from vitprune.core.profile import Profile
from vitprune.core.target import Target
from vitprune.envs import bundled
from vitprune.envs.site_dynamics import speedup_range
from vitprune.predictor.sites.fit import build_problem
from vitprune.predictor.sites.problem import SiteProblem

TARGETS = 20
# Training draws its targets from a continuous range under seed 0, and so meets none of these.
TARGET_SEED = 1_234
PARALLEL_EPISODES, TIMED_STEPS = 1_024, 500


def regret(network: BasePolicy, problem: SiteProblem) -> str:
    speedups = np.random.default_rng(TARGET_SEED).uniform(*speedup_range(problem), TARGETS)
    limits = np.array([Target(speedup).limits() for speedup in speedups])
    best = problem.predict(pareto_set(problem, exact.contenders(problem)), limits[:, None]).objective.max(
        axis=1
    )
    masks = roll_out(network, problem, len(limits), limits)
    met = (problem.costs.speedup(masks) >= speedups) & ~problem.outcome(masks).lacks_attention
    regrets = best - problem.predict(masks, limits).objective
    return f"{met.sum()} of {TARGETS} met, predicted regret {regrets.mean():.3f} (worst {regrets.max():.2f})"


def steps_per_second() -> float:
    envs = gymnasium.make_vec("ViTPrune-v0", PARALLEL_EPISODES)
    envs.reset(seed=0)
    actions, started = (
        np.random.default_rng(0).integers(2, size=(TIMED_STEPS, envs.num_envs)),
        time.monotonic(),
    )
    for each in actions:
        envs.step(each)
    return actions.size / (time.monotonic() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", "--n-timesteps", type=int, default=500_000)
    flags = parser.parse_args()
    torch.set_num_threads(2)
    print(f"Measured on {workloads.machine('cpu')}: {steps_per_second():,.0f} batched steps a second")
    problems = {
        name: build_problem(bundled.open_profile(name, Profile), Target()) for name in bundled.names()
    }
    for name, problem in problems.items():
        started = time.monotonic()
        searcher = ppo.Ppo("ppo", SearchOptions(timesteps=flags.n_timesteps, whole_front=True))
        searcher.propose(problem)
        trained = time.monotonic()
        network = restored(cast(Policy, searcher.policy))
        roll_out(network, problem, 1, Target(1.0).limits()[None])
        print(f"{name}: trained in {trained - started:.0f} s, answers in {time.monotonic() - trained:.3f} s")
        for other, its_problem in problems.items():
            print(f"  on {'itself' if other == name else other}: {regret(network, its_problem)}")


if __name__ == "__main__":
    workloads.run(main)
