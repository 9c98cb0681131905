from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from vitprune import Plan, Target
from vitprune.core.progress import Deadline
from vitprune.core.result import SearcherResult
from vitprune.evaluator.evaluator import Candidate
from vitprune.finalists import Finding, choose
from vitprune.pruning.metrics import Score

# The higher the block that a plan cuts, the more accurate it is after the full repair.
EVALUATOR = SimpleNamespace(
    candidate=lambda plan: Candidate(
        plan, None, Score(np.arange(10) <= plan.gelu[0], 0, *np.zeros((2, 10)), True)
    )
)


def finding(name, block, divergence, shortfall=0):
    plan = Plan(gelu=(block,))
    return Finding(SearcherResult(name, plan, 0, None, 2, 1, 0), shortfall, divergence=divergence)


@pytest.mark.parametrize(
    ("divergence", "winner", "accuracy", "verdict"),
    [(0.3, "ppo", 80, "PPO beat GRID"), (6.0, "grid", None, "PPO lost to GRID")],
)
def test_only_a_hopeless_plan_goes_without_the_full_repair(divergence, winner, accuracy, verdict):
    choice = choose([finding("ppo", 7, divergence), finding("grid", 5, 0.1)], Target(2), EVALUATOR)
    assert (choice.winner.result.name, choice.searchers[0].selection_accuracy) == (winner, accuracy)
    assert choice.comparison.startswith(verdict)


def test_a_faithful_plan_that_is_too_slow_rules_out_no_other():
    findings = [finding("ppo", 7, 0.1, shortfall=0.1), finding("tpe", 5, 6.0)]
    assert choose(findings, Target(2), EVALUATOR).candidate.plan == Plan(gelu=(5,))


def test_when_time_is_up_only_the_most_faithful_plan_that_is_fast_enough_is_repaired():
    findings = [finding("ppo", 7, 0.3), finding("map", 6, 0.1, shortfall=0.1), finding("tpe", 5, 0.2)]
    choice = choose(findings, Target(2), EVALUATOR, Deadline.after(0))
    assert [each.selection_accuracy for each in choice.searchers] == [None, None, 60]
    assert choice.candidate.plan == Plan(gelu=(5,))
    assert choice.comparison.endswith(
        "a divergence of 0.300 against 0.200 from the dense model, measured after the quick repair."
    )


def test_without_labels_the_winner_and_the_verdict_follow_the_logit_error():
    def repair(plan):
        candidate = EVALUATOR.candidate(plan)
        score = replace(candidate.score, logit_errors=np.full(10, plan.gelu[0] / 10), has_labels=False)
        return replace(candidate, score=score)

    choice = choose(
        [finding("ppo", 7, 0.1), finding("tpe", 5, 0.1)], Target(2), SimpleNamespace(candidate=repair)
    )
    assert choice.winner.result.name == "tpe"
    assert choice.comparison.startswith(
        "PPO lost to TPE, the best of the others: an output error of 0.7 against 0.5"
    )
