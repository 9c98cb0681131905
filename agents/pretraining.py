"""A policy for any model: behaviour cloning on generated profiles, and then a policy gradient on them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from vitprune.agents import exact
from vitprune.agents.greedy import greedy_plan
from vitprune.agents.imitation import clone, demonstrations
from vitprune.agents.pareto import pareto_set
from vitprune.agents.policy import LogitsPolicy, MaskedPolicy, ScoringPolicy, stored
from vitprune.core.joint import JointProfile
from vitprune.core.plan import Floats
from vitprune.core.policy import Policy
from vitprune.core.profile import Profile
from vitprune.core.progress import SILENT, Progress
from vitprune.core.target import BYTES_PER_MB, Target
from vitprune.envs.base import Episodes
from vitprune.envs.batched import dynamics_of
from vitprune.envs.layer_dynamics import LayerEpisodes
from vitprune.envs.layer_lookahead import LayerLookaheadEpisodes
from vitprune.envs.site_dynamics import draw_limits
from vitprune.envs.site_lookahead import SiteLookaheadEpisodes
from vitprune.predictor.base import Problem, Rows
from vitprune.predictor.generator import P, generate
from vitprune.predictor.layers.problem import LayerProblem
from vitprune.predictor.sites.fit import build_problem

NETWORKS: dict[type, tuple[type[LogitsPolicy], type[Episodes]]] = {
    Profile: (MaskedPolicy, SiteLookaheadEpisodes),
    JointProfile: (ScoringPolicy, LayerLookaheadEpisodes),
}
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
    Profile: Schedule(profiles=200, cloning_steps=4_000, gradient_steps=150, batch=4, targets=16, rollouts=8),
    JointProfile: Schedule(
        profiles=128, cloning_steps=1_000, gradient_steps=60, batch=2, targets=1, rollouts=16
    ),
}


class SolvedProblem(NamedTuple):
    """The expert's plan for each row of `limits` or, without them, for the problem's target."""

    problem: Problem
    limits: Floats | None
    plans: Rows


def pretrain(real: Sequence[P], schedule: Schedule, seed: int = 0, progress: Progress = SILENT) -> Policy:
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    drawn = progress.track("Solving generated profiles", range(schedule.profiles))
    solved = [_solved(generate(real, rng), rng) for _ in drawn]
    kind, dynamics = NETWORKS[type(real[0])]
    network = kind(*dynamics.spaces(), lambda _: 0.0)
    pairs = (demonstrations(network, each.problem, each.plans, each.limits) for each in solved)
    observations, actions = map(torch.cat, zip(*pairs, strict=True))
    is_free = network.is_free(observations, actions)
    clone(network, observations[is_free], actions[is_free], schedule.cloning_steps)
    _reinforce(network, solved, schedule, rng, progress)
    return stored(network)


def _solved(profile: Profile | JointProfile, rng: np.random.Generator) -> SolvedProblem:
    """The expert is the predictor's optimum where that is known, and else greedy search."""
    if isinstance(profile, Profile):
        sites = build_problem(profile, Target())
        limits, plans = draw_limits(sites, rng, SITE_TARGETS), pareto_set(sites, exact.contenders(sites))
        best = sites.predict(plans, limits[:, None]).objective.argmax(axis=1)
        return SolvedProblem(sites, limits, plans[best])
    layers = LayerProblem.of(profile, Target())
    layers = replace(layers, target=_layer_target(layers, rng))
    return SolvedProblem(layers, None, layers.encode(greedy_plan(layers))[None])


def _layer_target(problem: LayerProblem, rng: np.random.Generator) -> Target:
    _, params, size = (problem.outcome(problem.smallest).shares ** rng.uniform(0.1, 0.7)).tolist()
    targets = [
        Target(fewer_params=100 * (1 - params)),
        Target(max_size_mb=size * problem.actions.profile.size_bytes / BYTES_PER_MB),
        LayerEpisodes(problem).draw_target(rng),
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
    episodes = dynamics_of(problem, network.observation_space)(problem)
    observations = episodes.reset(count, limits)
    returns, log_probabilities = torch.zeros(count), torch.zeros(count)
    while not episodes.done:
        distribution = network.get_distribution(torch.from_numpy(observations))
        actions = distribution.sample()
        observations, rewards = episodes.step(actions.numpy())
        returns += torch.from_numpy(rewards)
        log_probabilities = log_probabilities + distribution.log_prob(actions)
    return returns, log_probabilities
