import numpy as np
import pytest

from tests.joint_models import chain_profile
from vitprune.core.config import DEPTH_ENV, JOINT_ENV
from vitprune.predictor import generator
from vitprune.predictor.problem import Problem
from vitprune.store.bundled import open_profile


def test_drawn_errors_have_the_mean_and_the_variance_of_the_real_ones_of_their_kind(monkeypatch):
    monkeypatch.setattr(generator, "MODEL_STD", 0)
    monkeypatch.setattr(generator, "KIND_STD", 0)
    source, rng = Problem.of(chain_profile(errors=(np.e**2, 1.0))), np.random.default_rng(0)
    logs = np.log([generator.generate([source], rng).accuracy_model.group_errors[:, -1] for _ in range(500)])
    assert (logs.mean(), logs.std()) == pytest.approx((1, 1), abs=0.1)


@pytest.mark.parametrize("env", [DEPTH_ENV, JOINT_ENV])
def test_predictors_that_are_fitted_to_a_generated_profile_follow_the_generated_ones(env):
    rng = np.random.default_rng(0)
    problem = generator.generate([Problem.of(open_profile("dinov2-small-digits", env))], rng)
    profile = generator.generated_profile(problem)
    rows = np.array([problem.encode(each.plan) for each in profile.samples if each.logit_error])
    own, refitted = problem.outcome(rows), Problem.of(profile).outcome(rows)
    assert np.median(np.abs(refitted.squared_error / own.squared_error - 1)) < 0.1
    assert refitted.latency_share == pytest.approx(own.latency_share, rel=0.1)


def test_generated_problems_differ_in_their_cheapest_site_and_repeat_with_the_seed():
    real, alone = [Problem.of(open_profile("dinov2-small-digits"))], np.eye(24, dtype=bool)
    drawn = [generator.generate(real, np.random.default_rng(seed)).predict(alone) for seed in (0, *range(8))]
    assert len({each.accuracy.argmax() for each in drawn}) > 2
    assert (drawn[0].accuracy == drawn[1].accuracy).all() and (drawn[0].speedup == drawn[1].speedup).all()
