import json

import numpy as np
import pytest
from PIL import Image

from tests.helpers import all_masks
from vitprune import Plan, Target
from vitprune.agents.base import Searcher
from vitprune.analysis.leaderboard import search
from vitprune.cli import main
from vitprune.core.ground_truth import GroundTruth
from vitprune.core.storage import read_json
from vitprune.envs import bundled
from vitprune.predictor.sites.costs import plan_speedup
from vitprune.predictor.sites.fit import build_problem

TRUTH = read_json(bundled.GROUND_TRUTH, GroundTruth)
PLANS = list(map(Plan.from_mask, all_masks(6)))


class Oracle(Searcher):
    def search(self):
        allowed = all_masks(6)[self.problem.predict(all_masks(6)).shortfall == 0]
        self.add(min(allowed, key=lambda mask: TRUTH.sample(Plan.from_mask(mask)).error)[None])


class Dense(Searcher):
    def search(self):
        self.add(self.problem.encode(Plan())[None])


def test_the_table_has_every_plan_and_the_profile_only_what_a_run_would_measure():
    assert [TRUTH.index(plan) for plan in PLANS] == list(range(len(TRUTH.accuracy))) == list(range(4_096))
    assert len(TRUTH.profile.samples) < 32
    assert all(each.error == TRUTH.sample(each.plan).error for each in TRUTH.profile.samples)


def test_regret_is_against_the_best_plan_that_meets_the_target():
    problem = build_problem(TRUTH.profile, Target(1.3))
    layout, latency = TRUTH.profile.layout, TRUTH.profile.latency
    meets = problem.predict(all_masks(6)).shortfall == 0
    errors = [TRUTH.sample(plan).error for plan, fits in zip(PLANS, meets, strict=True) if fits]
    assert plan_speedup(layout, latency, Plan()) < 1.3
    assert not search(TRUTH, Oracle("oracle"), 1.3, 3).error_percent.any()
    missed = search(TRUTH, Dense("dense"), 1.3, 3).error_percent
    np.testing.assert_allclose(missed, 100 * (max(errors) / min(errors) - 1))


def test_the_command_ranks_a_users_searcher_and_draws_the_curves(tmp_path, capsys):
    names = f"{__name__}:Oracle,{__name__}:Dense,evo,ppo"
    flags = ["--searchers", names, "--seeds", "5", "--evaluations", "1", "3", "-n", "100"]
    assert main(["leaderboard", *flags, "--out", str(tmp_path)]) == 0
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith(f"  {__name__}:Dense")]
    assert [line.endswith("Oracle beats it") for line in lines] == [True, True]
    for standing in json.loads((tmp_path / "leaderboard.json").read_text())["standings"]:
        regrets = [each["measured"] for each in standing["regret_percent"]]
        assert regrets == sorted(regrets, reverse=True) and regrets[-1] >= 0
    assert Image.open(tmp_path / "leaderboard.png").width > 500


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--searchers", "amc"], "--searchers takes ppo"),
        (["--searchers", "absent:Class"], "No module named 'absent'"),
        (["--searchers", "json:loads"], "not json:loads"),
        (["--searchers", "none"], "--searchers needs one"),
        (["--seeds", "1"], "--seeds must be 2"),
        (["--evaluations", "0"], "--evaluations are from 1"),
        (["--n-trials", "0"], "--n-trials must be 1"),
    ],
)
def test_bad_flags_are_named_before_any_work(flags, cause, tmp_path, capsys):
    assert main(["leaderboard", *flags, "--out", str(tmp_path / "out")]) == 2
    assert cause in capsys.readouterr().err and not (tmp_path / "out").exists()
