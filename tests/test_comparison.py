from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from vitprune import Plan, Target
from vitprune.compression.comparison import Finding, choose
from vitprune.core.result import SearcherResult
from vitprune.evaluator.evaluator import Candidate
from vitprune.pruning.metrics import Score

# The higher the block that a plan cuts, the more accurate it is after the full repair.
EVALUATOR = SimpleNamespace(
    candidate=lambda plan, in_float=False: Candidate(
        plan, None, Score(np.arange(10) <= plan.gelu[0], 0, *np.zeros((2, 10)), True)
    )
)


def finding(name, block, shortfall=0):
    plan = Plan(gelu=(block,))
    return Finding(SearcherResult(name, plan, 0, None, 2, 1, 0), shortfall)


def test_an_accurate_plan_that_is_too_slow_does_not_win():
    findings = [finding("ppo", 7, shortfall=0.1), finding("tpe", 5)]
    assert choose(findings, Target(2), EVALUATOR).candidate.plan == Plan(gelu=(5,))


def test_without_labels_the_winner_and_the_verdict_follow_the_logit_error():
    def repair(plan, in_float):
        candidate = EVALUATOR.candidate(plan)
        score = replace(candidate.score, logit_errors=np.full(10, plan.gelu[0] / 10), has_labels=False)
        return replace(candidate, score=score)

    choice = choose([finding("ppo", 7), finding("tpe", 5)], Target(2), SimpleNamespace(candidate=repair))
    assert choice.winner.result.name == "tpe"
    assert choice.comparison.startswith("PPO lost to Optuna's TPE: -40.00% less error of the outputs")


def test_the_most_accurate_plan_wins_and_every_plan_is_scored():
    choice = choose([finding("ppo", 5), finding("map", 7), finding("tpe", 6)], Target(2), EVALUATOR)
    assert [each.selection_accuracy for each in choice.searchers] == [60, 80, 70]
    assert choice.winner.result.name == "map"
    # Two images of ten could be chance.
    assert choice.comparison.startswith("PPO tied with MAP enumeration: -20.00 points, measured on 10")
    assert "PPO tied with Optuna's TPE: -10.00 points" in choice.comparison


@pytest.mark.parametrize(("points", "verb"), [(0.01, "tied with"), (2, "beat"), (-2, "lost to")])
def test_a_predicted_gap_within_the_predictors_error_is_a_tie(points, verb):
    lead, rival = (
        replace(finding(name, block), error_points=0.5) for name, block in (("ppo", 1), ("greedy", 2))
    )
    lead = replace(lead, result=replace(lead.result, predicted_accuracy=points))
    assert choose([lead, rival], Target(2), None).comparison.startswith(f"PPO {verb} greedy search")
