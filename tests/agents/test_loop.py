import numpy as np
import pytest

from tests.helpers import SITE_SEARCHERS, additive_profile, made_up_profile, sample_of
from vitprune import Plan, Target
from vitprune.agents.base import SearchOptions
from vitprune.agents.loop import search_loop
from vitprune.agents.registry import SEARCHERS
from vitprune.core.profile import ImagePasses, Sample
from vitprune.core.study import Screening, Study
from vitprune.predictor.probes import single_site_plans
from vitprune.predictor.problem import Problem

SITE_POINTS = np.array([6, 0.4, 0.3, 5, 4, 1.0, 0.8, 7, 3, 2.2, 2.5, 3.1])
BRIEF = SearchOptions(timesteps=2_000, trials=40)


def truth(plan, origin="search"):
    return sample_of(plan, plan.mask(6) @ SITE_POINTS, origin)


# It knows only the first two blocks, and takes every other site for an average one.
PROFILE = made_up_profile(6, [truth(plan, "walk") for plan in (Plan(), *single_site_plans(6)[:4])])


def refitted(name, evaluations, known=()):
    asked = []
    study = Study(name, lambda plan: asked.append(plan) or truth(plan))
    for sample in known:
        study.record(sample)

    def fit(samples):
        return Problem.of(PROFILE.with_samples(samples), Target(1.5))

    return search_loop(SEARCHERS[name](name, BRIEF), fit, study, evaluations), asked


@pytest.mark.parametrize("name", SITE_SEARCHERS)
def test_every_searcher_spends_its_evaluations_on_distinct_plans_and_keeps_the_best(name):
    plans, asked = refitted(name, 5)
    assert len(asked) == len(set(asked)) == 5
    assert plans[0] == max(asked, key=lambda plan: truth(plan).accuracy)


def test_refitting_finds_a_better_plan_than_as_many_evaluations_of_the_first_proposals():
    first = SEARCHERS["exact"]("exact").propose(Problem.of(PROFILE, Target(1.5)))
    assert truth(refitted("exact", 12)[0][0]).accuracy > max(truth(plan).accuracy for plan in first)


def test_a_round_ends_on_its_most_uncertain_proposal():
    problem = Problem.of(PROFILE, Target(1.5))
    proposed = SEARCHERS["exact"]("exact").propose(problem)
    uncertain = max(proposed[2:], key=lambda plan: problem.uncertainty(plan.mask(6)))
    assert refitted("exact", 3)[1] == [*proposed[:2], uncertain]


@pytest.mark.parametrize("evaluations", [1, 2, 3, 8])
def test_screening_counts_against_the_evaluations_by_its_image_passes(evaluations):
    screened = []
    study = Study("evo", truth)
    study.screening = Screening(lambda plan: screened.append(plan) or truth(plan).error, ImagePasses(100, 25))
    searcher = SEARCHERS["evo"]("evo")
    search_loop(
        searcher, lambda each: Problem.of(PROFILE.with_samples(each), Target(1.5)), study, evaluations
    )
    assert 100 * (evaluations - 1) < 100 * len(study.samples) + 25 * len(screened) <= 100 * evaluations
    assert len(screened) == len(set(screened)) and bool(screened) == (evaluations > 2)
    if screened:
        assert list(study.samples)[1] == min(screened[:4], key=lambda plan: truth(plan).error)


def test_evolution_improves_on_its_first_parent_where_the_predictor_is_wrong():
    plans, asked = refitted("evo", 12)
    assert asked[0] == refitted("greedy", 1)[1][0]
    assert truth(plans[0]).accuracy > truth(asked[0]).accuracy


def test_known_plans_compete_and_are_not_evaluated_again():
    plans, asked = refitted("exact", 9)
    again, newly_asked = refitted("exact", 12, known=[truth(plan) for plan in asked])
    assert not set(newly_asked) & set(asked)
    assert truth(again[0]).accuracy >= truth(plans[0]).accuracy


def test_the_loop_ends_when_no_plan_that_meets_the_target_is_left():
    asked, profile = [], additive_profile(SITE_POINTS[:2])
    study = Study("exact", lambda plan: asked.append(plan) or Sample(plan, 50))
    search_loop(SEARCHERS["exact"]("exact"), lambda _: Problem.of(profile, Target(1.0)), study, 50)
    assert sorted(asked, key=str) == sorted([Plan(), Plan(gelu=(0,))], key=str)
