import json

import gymnasium
import numpy as np
import pytest
from PIL import Image
from stable_baselines3 import PPO

import vitprune
from tests.helpers import all_masks
from vitprune import Plan, Target
from vitprune.agents.base import Searcher
from vitprune.analysis.leaderboard import search
from vitprune.cli import main
from vitprune.core.config import TABLE_ENVS
from vitprune.predictor.problem import Problem
from vitprune.store import bundled

TRUTH = bundled.open_table("dinov2-caltech101")
PLANS = list(map(Plan.from_mask, all_masks(6)))


class Oracle(Searcher):
    def search(self):
        allowed = all_masks(6)[self.problem.predict(all_masks(6)).shortfall == 0]
        self.add(min(allowed, key=lambda mask: TRUTH.sample(Plan.from_mask(mask)).error)[None])


class Dense(Searcher):
    def search(self):
        self.add(self.problem.encode(Plan())[None])


@pytest.mark.parametrize("name", TABLE_ENVS.values())
def test_a_table_has_every_plan_and_its_profile_only_what_a_run_would_measure(name):
    table = bundled.open_table(name)
    assert len(table.top1) == 4**table.profile.depth == (65_536 if "small-vit" in name else 4_096)
    assert len(table.profile.samples) < 5 * table.profile.depth
    assert all(each.error == table.sample(each.plan).error for each in table.profile.samples)


def test_regret_is_against_the_best_plan_that_meets_the_target():
    problem = Problem.of(TRUTH.profile, Target(1.3))
    meets = problem.predict(all_masks(6)).shortfall == 0
    errors = [TRUTH.sample(plan).error for plan, fits in zip(PLANS, meets, strict=True) if fits]
    assert problem.latency_model.speedup(Plan()) < 1.3
    assert not search(TRUTH, Oracle("oracle"), 1.3, 3).error_percent.any()
    missed = search(TRUTH, Dense("dense"), 1.3, 3).error_percent
    np.testing.assert_allclose(missed, 100 * (max(errors) / min(errors) - 1))


@pytest.mark.slow
def test_the_command_ranks_a_users_searcher_and_draws_the_curves(tmp_path, capsys):
    names = f"{__name__}:Oracle,{__name__}:Dense,evo,ppo"
    flags = [
        "--searchers",
        names,
        "--tables",
        "dinov2-caltech101",
        "--seeds",
        "5",
        "--evaluations",
        "1",
        "3",
        "-n",
        "100",
    ]
    assert main(["leaderboard", *flags, "--out", str(tmp_path)]) == 0
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith(f"  {__name__}:Dense")]
    assert [line.endswith("Oracle beats it") for line in lines] == [True, True]
    for standing in json.loads((tmp_path / "leaderboard.json").read_text())["tables"][0]["standings"]:
        regrets = [each["measured"] for each in standing["regret_percent"]]
        assert regrets == sorted(regrets, reverse=True) and regrets[-1] >= 0
    assert Image.open(tmp_path / "leaderboard.png").width > 500


def test_a_class_and_an_agent_in_memory_enter_the_leaderboard(tmp_path):
    agent = PPO("MlpPolicy", gymnasium.make("ViTPrune-v0", lookahead=True), seed=0)
    options = {"tables": ["dinov2-caltech101"], "seeds": 2, "evaluations": [1]}
    (table,) = vitprune.leaderboard([Oracle, agent, "cem"], tmp_path, **options).tables
    assert [each.searcher for each in table.standings] == ["your-oracle", "your-ppo", "cem"]
    assert table.standings[0].regret_percent[0].measured == 0 < table.standings[1].regret_percent[0].measured
    with pytest.raises(vitprune.InputError, match="not trained on one of vitprune's environments"):
        vitprune.leaderboard([PPO("MlpPolicy", "CartPole-v1")], tmp_path)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--searchers", "amc"], "--searchers takes ppo"),
        (["--searchers", "absent:Class"], "No module named 'absent'"),
        (["--searchers", "json:loads"], "not json:loads"),
        (["--searchers", "none"], "each need one name"),
        (["--tables", "mine"], "not mine"),
        (["--seeds", "1"], "--seeds must be 2"),
        (["--evaluations", "0"], "--evaluations are from 1"),
        (["--n-trials", "0"], "--n-trials must be 1"),
    ],
)
def test_bad_flags_are_named_before_any_work(flags, cause, tmp_path, capsys):
    assert main(["leaderboard", *flags, "--out", str(tmp_path / "out")]) == 2
    assert cause in capsys.readouterr().err and not (tmp_path / "out").exists()
