from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.joint_models import chain_profile
from vitprune.core.joint import Trial
from vitprune.core.plan import Plan
from vitprune.spaces import layer_merges


def best_merges(best_power, monkeypatch, least_power=0):
    """A plan merges 4 tokens for each power of the speed-up of 2. Below `least_power` it is too slow."""

    def mildest(layout, size, kind, speedup):
        return Plan(merge=(round(4 * min(layer_merges.math.log2(speedup), 3)),))

    def measure(plan):
        return Trial(plan, speedup=2, accuracy=90, logit_error=1 + abs(sum(plan.merges(2)) / 4 - best_power))

    def problem(profile):
        is_fast = sum(profile.setting.merges(2)) >= 4 * least_power
        return SimpleNamespace(greatest_speedup=10 if is_fast else 1, setting=profile.setting)

    monkeypatch.setattr(layer_merges.MergeModel, "measured", lambda *_: SimpleNamespace(mildest=mildest))
    monkeypatch.setattr(layer_merges, "greedy_plan", lambda problem: problem.setting)
    profile = replace(chain_profile(), trials=())
    search = layer_merges.MergeSearch(
        profile, None, 2, lambda own, setting: replace(own, setting=setting), problem, measure, None
    )
    return search.best()


@pytest.mark.parametrize(("best_power", "last_power"), [(0, 0.5), (0.5, 1), (1, 1.25), (1.25, 2)])
def test_merging_grows_for_as_long_as_the_error_falls(monkeypatch, best_power, last_power):
    profile = best_merges(best_power, monkeypatch)
    assert profile.setting == Plan(merge=(int(4 * best_power),))
    assert max(sum(each.plan.merges(2)) for each in profile.trials) == 4 * last_power


def test_merging_gives_what_the_other_cuts_cannot(monkeypatch):
    assert best_merges(0, monkeypatch, least_power=2).setting == Plan(merge=(8,))
