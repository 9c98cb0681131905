"""The joint environment, its predictions and its searchers, on a problem small enough to enumerate."""

from dataclasses import replace
from itertools import product

import gymnasium
import numpy as np
import pytest

from tests.joint_models import chain_profile
from vitprune import InputError, Plan, Target
from vitprune.agents.base import SearchOptions
from vitprune.agents.registry import SEARCHERS
from vitprune.core.profile import Sample
from vitprune.predictor.problem import Problem, shares_of
from vitprune.predictor.reach import check_reachable


def every_plan(problem):
    return np.array(list(product(*map(problem.units.options, range(len(problem.units))))))


def search(name, problem, steps=6_000):
    return SEARCHERS[name](name, SearchOptions(timesteps=steps, trials=100)).propose(problem)[0]


def episode(env, seed, **reset):
    env.reset(seed=seed, **reset)
    env.action_space.seed(seed)
    total, done = 0, False
    while not done:
        _, reward, done, _, info = env.step(env.action_space.sample())
        total += reward
    return total, info


@pytest.mark.parametrize("seed", range(5))
def test_random_actions_meet_the_target_and_rewards_sum_to_the_loss(seed):
    env = gymnasium.make("JointCompress-v0", profile=chain_profile())
    total, info = episode(env, seed, options={"speedup": 4})
    # A plan can be exactly on the target, where the last bit depends on the CPU.
    assert info["is_success"] and round(info["predicted_speedup"], 9) >= 4
    assert total == pytest.approx(info["predicted_accuracy"] - 90)


def test_product_reward_is_accuracy_times_a_power_of_the_speedup():
    arguments = {"reward": "product", "latency_power": 0.5, "size_power": 0}
    total, info = episode(gymnasium.make("JointCompress-v0", profile=chain_profile(), **arguments), 0)
    assert total == pytest.approx(info["predicted_accuracy"] * info["predicted_speedup"] ** 0.5 - 90)


def test_costs_are_those_of_the_algebra():
    problem = Problem.of(chain_profile(), Target())
    plan = Plan(widths={"a": 32, "b": 16}, precisions={"b": "int8"})
    latency, params, size = shares_of(problem.outcome(problem.encode(plan)))
    assert 3 * latency == pytest.approx(1 / 2 + 2 / 8 + 1 / 4)
    assert 3 * params == pytest.approx(1 / 2 + 1 / 8 + 1 / 4)
    assert 3 * size == pytest.approx(1 / 2 + 1 / 32 + 1 / 4)


def test_every_plan_survives_the_way_through_its_arrays():
    problem = Problem.of(chain_profile(), Target())
    for choices in every_plan(problem):
        assert (problem.encode(problem.decode(choices)) == choices).all()


def test_trials_correct_estimates_that_rank_the_groups_wrongly():
    truth, cuts = Problem.of(chain_profile((0.2, 0.6)), Target()), []
    for name, width in product("ab", (16, 40)):
        plan = Plan(widths={name: width})
        error = truth.outcome(truth.encode(plan)).squared_error
        cuts.append(Sample(plan, accuracy=90, logit_error=float(error) ** 0.5))
    plans = every_plan(truth)[1:]
    fitted = Problem.of(chain_profile((1.0, 0.5)).with_samples(cuts), Target())
    np.testing.assert_allclose(fitted.outcome(plans).squared_error, truth.outcome(plans).squared_error, 0.2)


@pytest.mark.parametrize("name", ["ppo", "dqn", "tpe", "greedy", "cem", "random"])
@pytest.mark.slow
def test_searcher_comes_near_the_best_of_all_plans(name):
    problem = Problem.of(chain_profile(), Target(speedup=2.5))
    found = problem.predict(problem.encode(search(name, problem)))
    values = problem.predict(every_plan(problem)).objective
    assert found.shortfall == 0 and (values > found.objective + 1e-9).mean() < 0.03


@pytest.mark.slow
def test_agent_leaves_in_float_the_layer_that_int8_slows():
    plan = search("ppo", Problem.of(chain_profile(), Target(speedup=1.45)))
    assert plan == Plan(precisions={"a": "int8", "c": "int8"})


def test_each_baseline_uses_only_its_own_lever():
    scores = [np.arange(64.0) + 40, np.arange(64.0)]
    problem = replace(Problem.of(chain_profile(), Target(speedup=1.4)), learn_channels=lambda: scores)
    plans = {name: search(name, problem, 2_000) for name in ("amc", "haq", "decore", "uniform")}
    assert all(problem.predict(problem.encode(plan)).shortfall == 0 for plan in plans.values())
    assert plans["haq"].widths is None and plans["haq"].precisions
    assert plans["amc"].widths and plans["amc"].precisions is None
    assert plans["uniform"].widths == {"a": 48, "b": 48}
    assert plans["decore"].importance == "decore" and list(plans["decore"].widths) == ["b"]


def test_target_beyond_the_smallest_plan_is_refused_with_what_is_possible():
    with pytest.raises(InputError, match=r"out of reach.*1\.(49|50)x"):
        check_reachable(Problem.of(chain_profile(), Target(speedup=2), ["bits"]))
