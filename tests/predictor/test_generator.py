from dataclasses import replace

import numpy as np
import pytest

from tests.helpers import additive_profile
from tests.joint_models import chain_profile
from vitprune import Plan, Target
from vitprune.core.joint import Trial
from vitprune.predictor import generator
from vitprune.predictor.layers.problem import LayerProblem
from vitprune.predictor.sites.fit import build_problem


def test_drawn_errors_have_the_mean_and_the_variance_of_the_real_ones_of_their_kind(monkeypatch):
    monkeypatch.setattr(generator, "MODEL_STD", 0)
    monkeypatch.setattr(generator, "KIND_STD", 0)
    source, rng = chain_profile(errors=(np.e**2, 1.0)), np.random.default_rng(0)
    drawn = [generator.generate([source], rng) for _ in range(500)]
    logs = np.log([group.errors[-1] for each in drawn for group in each.groups])
    assert (logs.mean(), logs.std()) == pytest.approx((1, 1), abs=0.1)


def test_a_predictor_that_is_fitted_to_generated_trials_follows_the_drawn_errors():
    trials = (
        Trial(Plan(widths={"a": 32}), accuracy=80, logit_error=0.5),
        Trial(Plan(widths={"b": 32}), accuracy=89, logit_error=0.025**0.5),
    )
    source, rng = replace(chain_profile(), trials=trials), np.random.default_rng(0)
    for _ in range(5):
        profile = generator.generate([source], rng)
        problem = LayerProblem.of(profile, Target())
        fitted = [problem.outcome(problem.encode(each.plan)).squared_error for each in trials]
        assert fitted == pytest.approx([group.errors[4] for group in profile.groups], rel=0.02)


def test_generated_profiles_differ_in_their_cheapest_site_and_repeat_with_the_seed():
    real = [additive_profile(np.array([6, 0.4, 0.3, 5, 4, 1.0, 0.8, 7]))]
    drawn = [generator.generate(real, np.random.default_rng(seed)) for seed in range(8)]
    alone = (build_problem(each, Target()).predict(np.eye(8, dtype=bool)) for each in drawn)
    assert len({each.accuracy.argmax() for each in alone}) > 2
    assert drawn[0] == generator.generate(real, np.random.default_rng(0))
