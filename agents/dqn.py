"""Stable-Baselines3's DQN, trained on ViTPrune-v0 for the problem's target."""

from stable_baselines3 import DQN

from vitprune.agents.base import Proposals, SearchOptions, Shortlist
from vitprune.agents.policy import roll_out
from vitprune.agents.training import CentredRewards, Watch, curves
from vitprune.core.problem import Problem
from vitprune.core.progress import Progress
from vitprune.envs.batched import BatchedEnv

PARALLEL_EPISODES = 128


def search(problem: Problem, options: SearchOptions, progress: Progress) -> Proposals:
    """Proposes the best plans of all the episodes played, the trained agent's own among them."""
    shortlist = Shortlist("dqn", problem, options, progress)
    one_round = problem.sites * PARALLEL_EPISODES
    timesteps = max(options.timesteps, one_round)
    agent = DQN(
        "MlpPolicy",
        CentredRewards(BatchedEnv(shortlist.problem, PARALLEL_EPISODES, shortlist.add)),
        learning_rate=2e-3,
        buffer_size=100_000,
        learning_starts=one_round,
        batch_size=256,
        gamma=1.0,
        train_freq=1,
        n_steps=3,
        target_update_interval=10 * PARALLEL_EPISODES,
        exploration_fraction=0.5,
        seed=options.seed,
        device="cpu",
    )
    agent.set_logger(curves(progress, "dqn/"))
    with progress.task("Searching with DQN", timesteps) as advance:
        agent.learn(timesteps, Watch(advance, options.deadline), log_interval=PARALLEL_EPISODES)
    shortlist.add(roll_out(agent.policy, shortlist.problem, problem.target.limits()[None]))
    return shortlist.proposals()
