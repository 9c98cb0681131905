"""A policy for any model: behaviour cloning on generated profiles, and then a policy gradient on them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from vitprune.agents import exact
from vitprune.agents.greedy import greedy_plan
from vitprune.agents.imitation import clone, demonstrations
from vitprune.agents.policy import LogitsPolicy, MaskedPolicy, ScoringPolicy, episodes_for, stored
from vitprune.core.config import DEPTH_ENV, JOINT_ENV
from vitprune.core.plan import Floats
from vitprune.core.policy import Policy
from vitprune.core.profile import Profile
from vitprune.core.progress import SILENT, Progress
from vitprune.core.target import BYTES_PER_MB, Target
from vitprune.envs.plan_env import EPISODES
from vitprune.envs.site_episodes import draw_limits
from vitprune.predictor.generator import generate
from vitprune.predictor.pareto import pareto_set
from vitprune.predictor.problem import Problem, shares_of
from vitprune.predictor.units import Rows

SITE_TARGETS = 64
# Of JointCompress-v0's targets. The others are speed-ups.
PARAMS_SHARE, SIZE_SHARE = 0.15, 0.15
LEARNING_RATE = 1e-3
# A missed target would otherwise outweigh all else in its batch.
MAX_ADVANTAGE_POINTS = 10.0


@dataclass(frozen=True)
class Schedule:
    """Each policy-gradient step plays `rollouts` episodes for `targets` targets of `batch` profiles."""

    profiles: int
    cloning_steps: int
    gradient_steps: int
    batch: int
    targets: int
    rollouts: int


SCHEDULES = {
    DEPTH_ENV: Schedule(
        profiles=200, cloning_steps=4_000, gradient_steps=150, batch=4, targets=16, rollouts=8
    ),
    JOINT_ENV: Schedule(
        profiles=128, cloning_steps=1_000, gradient_steps=60, batch=2, targets=1, rollouts=16
    ),
}


class SolvedProblem(NamedTuple):
    """The expert's plan for each row of `limits` or, without them, for the problem's target."""

    problem: Problem
    limits: Floats | None
    plans: Rows


def pretrain(
    real: Sequence[Profile], schedule: Schedule, seed: int = 0, progress: Progress = SILENT
) -> Policy:
    """Returns a policy with `lookahead` that is trained on problems generated from the `real` profiles."""
    rng, has_sites, sources = np.random.default_rng(seed), real[0].has_sites, list(map(Problem.of, real))
    torch.manual_seed(seed)
    drawn = progress.track("Solving generated profiles", range(schedule.profiles))
    solved = [_solved(generate(sources, rng), rng) for _ in drawn]
    network = (MaskedPolicy if has_sites else ScoringPolicy)(
        *EPISODES[has_sites, True].spaces(), lambda _: 0.0
    )
    pairs = (demonstrations(network, each.problem, each.plans, each.limits) for each in solved)
    observations, actions = map(torch.cat, zip(*pairs, strict=True))
    is_free = network.is_free(observations, actions)
    clone(network, observations[is_free], actions[is_free], schedule.cloning_steps)
    _reinforce(network, solved, schedule, rng, progress)
    return stored(network)


def _solved(problem: Problem, rng: np.random.Generator) -> SolvedProblem:
    """The expert is the predictor's optimum where that is known, and else greedy search."""
    if problem.profile.has_sites:
        limits = draw_limits(problem, rng, SITE_TARGETS)
        plans = pareto_set(problem, exact.contenders(problem))
        return SolvedProblem(
            problem, limits, plans[problem.predict(plans, limits[:, None]).objective.argmax(axis=1)]
        )
    problem = replace(problem, target=_layer_target(problem, rng))
    return SolvedProblem(problem, None, problem.encode(greedy_plan(problem))[None])


def _layer_target(problem: Problem, rng: np.random.Generator) -> Target:
    latency, params, size = (shares_of(problem.outcome(problem.smallest)) ** rng.uniform(0.1, 0.7)).tolist()
    targets = [
        Target(fewer_params=max(100 * (1 - params), 1)),
        Target(max_size_mb=size * problem.profile.size_bytes / BYTES_PER_MB),
        Target(speedup=max(1 / latency, 1)),
    ]
    return targets[rng.choice(len(targets), p=[PARAMS_SHARE, SIZE_SHARE, 1 - PARAMS_SHARE - SIZE_SHARE])]


def _reinforce(
    network: LogitsPolicy,
    solved: Sequence[SolvedProblem],
    schedule: Schedule,
    rng: np.random.Generator,
    progress: Progress,
) -> None:
    """REINFORCE whose baseline is the mean return of the rollouts for one target, after Kool et al."""
    optimiser = torch.optim.Adam(network.parameters(), LEARNING_RATE, fused=True)
    for step in progress.track("Policy gradient", range(schedule.gradient_steps)):
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / schedule.gradient_steps)
        optimiser.zero_grad()
        for index in rng.integers(len(solved), size=schedule.batch):
            problem, limits, _ = solved[index]
            if limits is not None:
                limits = rng.choice(limits, schedule.targets).repeat(schedule.rollouts, axis=0)
            returns, log_probabilities = _sample(
                network, problem, schedule.targets * schedule.rollouts, limits
            )
            returns = returns.view(schedule.targets, schedule.rollouts)
            advantages = returns - returns.mean(dim=1, keepdim=True)
            clipped = advantages.ravel().clip(-MAX_ADVANTAGE_POINTS, MAX_ADVANTAGE_POINTS)
            (-clipped * log_probabilities).mean().backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimiser.step()


def _sample(
    network: LogitsPolicy, problem: Problem, count: int, limits: Floats | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """So many episodes' returns, and the logarithms of their probabilities."""
    episodes = episodes_for(network, problem)
    observations = episodes.reset(count, limits)
    returns, log_probabilities = torch.zeros(count), torch.zeros(count)
    while not episodes.done:
        distribution = network.get_distribution(torch.from_numpy(observations))
        actions = distribution.sample()
        observations, rewards = episodes.step(actions.numpy())
        returns += torch.from_numpy(rewards)
        log_probabilities = log_probabilities + distribution.log_prob(actions)
    return returns, log_probabilities
