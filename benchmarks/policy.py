"""The pretrained policies' regret on every bundled profile. With --train, they are first trained again."""

import argparse
import time
import timeit
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import gymnasium
import numpy as np
import torch
from stable_baselines3.common.policies import BasePolicy

from benchmarks import workloads
from benchmarks.pretraining import SCHEDULES, pretrain
from vitprune.agents import exact
from vitprune.agents.greedy import greedy_plan
from vitprune.agents.policy import restored, roll_out
from vitprune.core.config import DEPTH_ENV, ENVIRONMENTS, TABLE_ENVS
from vitprune.core.storage import write_json
from vitprune.core.target import Target
from vitprune.envs.plan_env import PlanEnv
from vitprune.predictor.pareto import pareto_set
from vitprune.store import bundled
from vitprune.store.run_folder import read_policy, write_policy

TARGETS, TARGET_SEED = 20, 1_234
PARALLEL_EPISODES, TIMED_STEPS = 1_024, 500


@dataclass(frozen=True)
class Row:
    """Regrets are predicted, and against the optimum where that is known, or else against greedy search."""

    env: str
    profile: str
    split: str
    met: int
    mean_regret_points: float
    worst_regret_points: float
    greedy_regret_points: float
    longest_seconds: float


@dataclass(frozen=True)
class Record:
    machine: str
    steps_per_second: float
    generated_reset_ms: float
    rows: tuple[Row, ...]


def train(name: str, folder: Path) -> None:
    """Trains the policy of an environment, or the leaderboard's, which sees none of its tables' models."""
    env = DEPTH_ENV if name == bundled.LEADERBOARD_POLICY else name
    real = [bundled.open_profile(each, env) for each in bundled.splits(env)["training"]]
    if name == DEPTH_ENV:
        # The others are of a model that is held out.
        real += [
            bundled.open_table(each).profile for each in TABLE_ENVS.values() if each.startswith("small-vit")
        ]
    folder.mkdir(parents=True, exist_ok=True)
    write_policy(folder, pretrain(real, SCHEDULES[real[0].env], progress=workloads.PROGRESS))


def rows(env: str, folder: Path) -> Iterator[Row]:
    network = restored(read_policy(folder))
    for split, names in bundled.splits(env).items():
        for name in names:
            own = gymnasium.make(env, profile=name).unwrapped
            assert isinstance(own, PlanEnv)
            met, regret, greedy_regret, seconds = answers(network, own).T
            figures = (regret.mean(), regret.max(), greedy_regret.mean(), seconds.max())
            yield Row(env, name, split, int(met.sum()), *map(float, figures))


def answers(network: BasePolicy, env: PlanEnv) -> np.ndarray:
    """For each drawn speed-up: whether one rollout meets it, its regret, greedy's, and its seconds."""
    rng, base, figures = np.random.default_rng(TARGET_SEED), env.episodes.problem, []
    front = pareto_set(base, exact.contenders(base)) if base.profile.has_sites else None
    for speedup in rng.uniform(1, env.episodes.working_speedup(), TARGETS):
        problem = replace(base, target=Target(float(speedup)))
        started = time.monotonic()
        own = problem.predict(roll_out(network, problem, 1)[0])
        seconds = time.monotonic() - started
        greedy = problem.predict(problem.encode(greedy_plan(problem))).objective
        best = greedy if front is None else problem.predict(front).objective.max()
        figures.append((own.shortfall == 0, best - own.objective, best - greedy, seconds))
    return np.array(figures, dtype=float)


def steps_per_second() -> float:
    envs = gymnasium.make_vec(DEPTH_ENV, PARALLEL_EPISODES)
    envs.reset(seed=0)
    actions = np.random.default_rng(0).integers(2, size=(TIMED_STEPS, envs.num_envs))
    started = time.monotonic()
    for each in actions:
        envs.step(each)
    return actions.size / (time.monotonic() - started)


def generated_reset_ms() -> float:
    env = gymnasium.make(DEPTH_ENV, profile="generated")
    return 1_000 * float(np.median(timeit.repeat(env.reset, number=1, repeat=TIMED_STEPS)))


def table(record: Record) -> Iterator[str]:
    yield "| Environment | Profile | Split | Targets met | Predicted regret | Worst | Greedy's | Seconds |"
    yield "|---" * 8 + "|"
    for row in record.rows:
        regrets = (row.mean_regret_points, row.worst_regret_points, row.greedy_regret_points)
        figures = " | ".join(f"{each:z.2f}" for each in (*regrets, row.longest_seconds))
        yield f"| {row.env} | `{row.profile}` | {row.split} | {row.met} of {TARGETS} | {figures} |"
    yield f"\nMeasured on {record.machine}. `make_vec` takes {record.steps_per_second:,.0f} steps a second."
    yield f'A `reset` of `profile="generated"` takes {record.generated_reset_ms:.1f} ms.'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", nargs="+", choices=(*ENVIRONMENTS, bundled.LEADERBOARD_POLICY), default=[])
    parser.add_argument("--policies", type=Path, default=bundled.POLICIES)
    parser.add_argument("--out", type=Path, default=workloads.RESULTS / "policy.json")
    flags = parser.parse_args()
    torch.set_num_threads(1)
    for env in flags.train:
        train(env, flags.policies / env)
    measured = tuple(row for env in ENVIRONMENTS for row in rows(env, flags.policies / env))
    write_json(
        flags.out,
        record := Record(workloads.machine("cpu"), steps_per_second(), generated_reset_ms(), measured),
    )
    print(*table(record), sep="\n")


if __name__ == "__main__":
    workloads.run(main)
