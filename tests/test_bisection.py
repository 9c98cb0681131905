import numpy as np
import pytest

from vitprune import Progress
from vitprune.bisection import ATTEMPTS, RISK, fastest_within


class Notes(Progress):
    def __init__(self):
        self.texts = []

    def note(self, text):
        self.texts.append(text)


def test_bisection_ends_just_below_the_speedup_at_which_accuracy_breaks():
    dense = np.ones(5000, dtype=bool)

    def attempt(speedup, left):
        return speedup, dense if speedup <= 1.8 else ~dense

    found = fastest_within(1, dense, 4, attempt, Notes())
    assert 0 <= 1 / found - 1 / 1.8 <= (1 - 1 / 4) / 2**ATTEMPTS


def test_too_few_images_are_named_and_nothing_is_tried():
    notes = Notes()
    assert fastest_within(1, np.ones(50, dtype=bool), 4, lambda *_: pytest.fail("tried"), notes) is None
    assert "50 selection images are too few" in notes.texts[0]


def test_model_just_over_the_limit_seldom_passes_by_luck():
    rng, dense = np.random.default_rng(0), np.arange(1000) < 900

    def attempt(speedup, left):
        # 3.6 points lost and 1.5 gained.
        return speedup, dense ^ (rng.random(1000) < np.where(dense, 0.04, 0.15))

    passed = [fastest_within(2, dense, 4, attempt, Notes()) is not None for _ in range(200)]
    assert np.mean(passed) < RISK
