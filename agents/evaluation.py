"""A policy's evaluation curve at the problem's target, and other searchers' returns to draw beside it."""

from dataclasses import replace

from stable_baselines3.common.callbacks import BaseCallback

from vitprune.agents.base import Searcher
from vitprune.agents.exact import Exact
from vitprune.agents.greedy import Greedy
from vitprune.agents.map import MapEnumeration
from vitprune.agents.policy import roll_out
from vitprune.core.progress import Progress
from vitprune.predictor.base import Problem
from vitprune.predictor.sites.problem import SiteProblem

POINTS = 10
# With more sites, the optimum takes longer than PPO's training.
MAX_EXACT_SITES = 24
TAGS = {name: f"eval/{name}_predicted" for name in ("ppo", "greedy", "map", "exact")}


class EvaluationCurve(BaseCallback):
    """One deterministic rollout's predicted return, at about `POINTS` moments of the training."""

    def __init__(self, problem: Problem, timesteps: int, progress: Progress) -> None:
        super().__init__()
        self._problem, self._progress = problem, progress
        self._interval, self._due = timesteps // POINTS, 0
        self._references = reference_returns(problem)

    def record(self) -> None:
        rows, step = roll_out(self.model.policy, self._problem, 1), self.model.num_timesteps
        for name, each in {"ppo": self._problem.predict(rows).objective[0], **self._references}.items():
            self._progress.scalar(TAGS[name], float(each), step)
        self._due = step + self._interval

    def _on_rollout_start(self) -> None:
        if self.model.num_timesteps >= self._due:
            self.record()

    def _on_step(self) -> bool:
        return True


def reference_returns(problem: Problem) -> dict[str, float]:
    """MAP enumeration takes its sites from the predictor here, since learning their scores needs weights."""
    searchers: list[Searcher] = [Greedy("greedy")]
    if isinstance(problem, SiteProblem):
        problem = replace(problem, learn_scores=None)
        searchers += [MapEnumeration("map"), Exact("exact")][: 1 + (problem.steps <= MAX_EXACT_SITES)]
    return {
        each.name: float(problem.predict(problem.encode(each.propose(problem)[0])).objective)
        for each in searchers
    }
