from dataclasses import replace
from itertools import product

import gymnasium
import numpy as np
import pytest
import torch

from benchmarks.pretraining import Schedule, pretrain
from tests.helpers import additive_profile
from tests.joint_models import chain_profile
from vitprune import Target
from vitprune.agents.base import EVAL_TAG, SearchOptions
from vitprune.agents.policy import ScoringPolicy, restored, roll_out
from vitprune.agents.ppo import Ppo
from vitprune.core.config import DEPTH_ENV, JOINT_ENV
from vitprune.core.progress import Progress
from vitprune.envs.layer_lookahead import LayerLookaheadEpisodes
from vitprune.store import bundled
from vitprune.store.run_folder import read_policy

SMALL = {
    DEPTH_ENV: additive_profile(np.array([6, 0.4, 0.3, 5, 4, 1.0, 0.8, 7])),
    JOINT_ENV: chain_profile(),
}


class Curves(Progress):
    def __init__(self):
        self.points = {}

    def scalar(self, tag, value, step):
        self.points.setdefault(tag, []).append(value)


def problem_of(env_id, speedup):
    problem = gymnasium.make(env_id, profile=SMALL[env_id]).unwrapped.episodes.problem
    return replace(problem, target=Target(speedup))


def every_return(problem):
    prediction = problem.predict(np.array(list(product(*map(problem.options, range(problem.steps))))))
    return prediction.objective[prediction.shortfall == 0]


def one_return(policy, problem):
    return problem.predict(roll_out(restored(policy), problem, 1)).objective[0]


@pytest.mark.parametrize("env_id", SMALL)
@pytest.mark.parametrize("source", ["bundled", "trained here"])
@pytest.mark.slow
def test_one_rollout_on_an_unseen_profile_beats_four_in_five_plans_that_meet_the_target(env_id, source):
    if source == "bundled":
        policy = read_policy(bundled.POLICIES / env_id)
    else:
        targets = 4 if env_id == DEPTH_ENV else 1
        policy = pretrain([SMALL[env_id]], Schedule(24, 150, 10, batch=1, targets=targets, rollouts=4))
    for speedup in (1.4, 1.6):
        problem = problem_of(env_id, speedup)
        assert one_return(policy, problem) >= np.quantile(every_return(problem), 0.8)


@pytest.mark.parametrize("env_id", SMALL)
def test_the_evaluation_curve_starts_at_the_initial_policy(env_id):
    policy, problem, curves = read_policy(bundled.POLICIES / env_id), problem_of(env_id, 1.6), Curves()
    searcher = Ppo("ppo", SearchOptions(timesteps=2_000, initial_policy=policy, draws_curve=True), curves)
    best = problem.predict(problem.encode(searcher.propose(problem)[0])).objective
    own = curves.points[EVAL_TAG]
    assert own[0] == pytest.approx(one_return(policy, problem)) and best >= own[0]
    assert own[-1] == pytest.approx(one_return(searcher.policy, problem))
    assert len(own) > 2


def test_the_scoring_policy_gives_each_distinct_action_one_probability():
    problem = problem_of(JOINT_ENV, 1.1)
    observations = torch.from_numpy(LayerLookaheadEpisodes(problem).reset(1))
    distribution = ScoringPolicy(*LayerLookaheadEpisodes.spaces(), lambda _: 0).get_distribution(observations)
    possible = (distribution.distribution.probs[0] > 1e-9).nonzero().ravel()
    assert possible.tolist() == problem.units.options(0).tolist()
