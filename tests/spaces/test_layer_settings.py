from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.joint_models import chain_profile
from vitprune.core.joint import Trial
from vitprune.core.plan import Plan
from vitprune.core.profile import BlockShape, Layout
from vitprune.core.progress import NO_DEADLINE, Deadline
from vitprune.spaces import layer_settings

LAYOUT = Layout((BlockShape(257, 8, 32, 1, 1),) * 2, 100, patch_size=14, image_size=224)


def search_for(best_size, monkeypatch):
    def measure(plan):
        error = 1 if plan.image_size == best_size else 3 if plan.image_size else 2
        return Trial(plan, speedup=2, accuracy=90, logit_error=error)

    monkeypatch.setattr(
        layer_settings, "under_setting", lambda own, setting, _: replace(own, setting=setting)
    )
    workload, problem = SimpleNamespace(layout=LAYOUT), SimpleNamespace(greatest_speedup=10)
    return layer_settings.SettingSearch(chain_profile(), 2, workload, lambda _: problem, measure, None)


@pytest.mark.parametrize("best_size", [None, 154, 182])
def test_the_size_of_least_error_wins_even_where_the_dense_one_leads_at_first(monkeypatch, best_size):
    assert search_for(best_size, monkeypatch).best(True, False, NO_DEADLINE).setting.image_size == best_size


@pytest.mark.parametrize(("latest", "sizes"), [(NO_DEADLINE, {154, None}), (Deadline(0), {154})])
def test_after_the_deadline_each_lever_is_still_tried_unless_it_is_too_late(monkeypatch, latest, sizes):
    profile = search_for(None, monkeypatch).best(True, False, Deadline(0), latest)
    assert {each.plan.image_size for each in profile.trials} == sizes


@pytest.mark.parametrize(("best_power", "last_power"), [(0, 0.5), (0.5, 1), (1, 1.25), (1.25, 1.25)])
def test_after_the_deadline_merging_grows_for_as_long_as_the_error_falls(monkeypatch, best_power, last_power):
    def measure(plan):
        return Trial(plan, speedup=2, accuracy=90, logit_error=1 + abs(sum(plan.merges(2)) / 4 - best_power))

    search = search_for(None, monkeypatch)
    search._measure, search._setting = measure, lambda _, power: Plan(merge=(int(4 * power),))
    profile = search.best(False, True, Deadline(0))
    assert profile.setting == Plan(merge=(int(4 * best_power),))
    assert max(sum(each.plan.merges(2)) for each in profile.trials) == 4 * last_power
