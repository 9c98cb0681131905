from dataclasses import replace

import numpy as np
import pytest

from tests.helpers import additive_profile, all_masks, made_up_profile, shared_file
from vitprune import InputError, Plan, Target
from vitprune.agents import ppo
from vitprune.agents.base import SearchOptions
from vitprune.agents.registry import SEARCHERS
from vitprune.core.profile import Sample
from vitprune.core.progress import SILENT
from vitprune.envs.lattice import Lattice
from vitprune.inputs.map_table import read_map_table
from vitprune.predictor.fit import build_problem

SITE_POINTS = np.array([6, 0.4, 0.3, 5, 4, 1.0, 0.8, 7])
PROBLEM = build_problem(additive_profile(SITE_POINTS), Target(speedup=1.6))
# The dense model takes 25 ms, so 9.4 ms must go. A GELU saves 3 ms and an attention layer 2 ms.
KNOWN_BEST = Plan(attention=(1, 3), gelu=(0, 2))
QUICK = SearchOptions(timesteps=20_000, trials=150)


def test_known_best_is_the_brute_force_best():
    masks = all_masks(4)
    fast_enough = masks[masks @ np.tile([2, 3], 4) >= 25 - 25 / 1.6]
    assert Plan.from_mask(fast_enough[(fast_enough @ SITE_POINTS).argmin()]) == KNOWN_BEST


def test_ppo_policy_itself_learns_the_known_best_plan_from_most_seeds():
    # Chance would hit it once in 256. Which seed misses differs with the CPU's rounding.
    agents = (ppo.train(PROBLEM, replace(QUICK, seed=seed), SILENT, lambda masks: None) for seed in range(5))
    assert [Plan.from_mask(ppo.roll_out(agent, PROBLEM)[0]) for agent in agents].count(KNOWN_BEST) >= 3


@pytest.mark.parametrize("name", SEARCHERS)
def test_searcher_proposes_distinct_plans_that_meet_the_target_best_first(name):
    plans = SEARCHERS[name](PROBLEM, replace(QUICK, proposals=3), SILENT).plans
    masks = np.array([plan.mask(4) for plan in plans])
    assert len(set(plans)) == 3
    assert (PROBLEM.costs.speedup(masks) >= 1.6).all()
    if name != "map":
        assert plans[0] == KNOWN_BEST


@pytest.mark.parametrize("name", ["ppo", "tpe"])
def test_same_seed_repeats_a_search_and_another_does_not(name):
    # Too short to converge, or any two seeds would agree.
    brief = SearchOptions(proposals=40, timesteps=500, trials=20)
    first, again, other = (
        SEARCHERS[name](PROBLEM, replace(brief, seed=seed), SILENT).plans for seed in (7, 7, 8)
    )
    assert first == again != other


def test_map_takes_its_sites_from_the_learned_scores():
    scores = np.array([4, 4, 3, 3, 2, 2, 1, 1.0])
    problem = replace(PROBLEM, target=Target(budget=3), learn_scores=lambda attention, gelu: scores)
    plan = SEARCHERS["map"](problem, QUICK, SILENT).plans[0]
    assert len(plan.attention + plan.gelu) == 3
    assert plan == Plan(range(4 - len(plan.attention), 4), range(4 - len(plan.gelu), 4))


@pytest.mark.parametrize(("budget", "enumerated"), [(8, 74.25), (10, 71.62)])
@pytest.mark.parametrize("name", SEARCHERS)
def test_lattice_search_matches_enumeration_on_the_deit_b_table(name, budget, enumerated):
    table = read_map_table(shared_file("map-deit-b.csv"), layers=12)
    rows = zip(table.attention_removed, table.gelu_removed, table.accuracy, strict=True)
    samples = [Sample(Plan(range(attention), range(gelu)), accuracy) for attention, gelu, accuracy in rows]
    problem = build_problem(made_up_profile(12, samples), Target(budget=budget))
    plan = SEARCHERS[name](problem, replace(QUICK, lattice=Lattice.from_predictor(problem)), SILENT).plans[0]
    assert len(plan.attention + plan.gelu) == budget
    assert problem.count_predictor.accuracy(plan.mask(12)) == pytest.approx(enumerated, abs=0.1)


@pytest.mark.parametrize("hyperparams", [{"learning_rat": 1}, {"ent_coef": "high"}, {"batch_size": 1}])
def test_bad_hyperparameters_are_refused(hyperparams):
    with pytest.raises(InputError, match="--hyperparams"):
        ppo.check_hyperparams(hyperparams)
