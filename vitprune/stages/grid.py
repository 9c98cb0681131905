"""The searcher of settings: a small grid of image sizes and token schedules, each really tried."""

from collections.abc import Collection
from dataclasses import replace
from itertools import product

from vitprune.core.plan import MERGE_KINDS, MergeKind, Plan
from vitprune.core.problem import Problem
from vitprune.core.profile import Profile
from vitprune.core.progress import Deadline
from vitprune.envs.lattice import Lattice
from vitprune.predictor.costs import PlanCosts, plan_speedup
from vitprune.predictor.settings import SCHEDULES, Schedule, fastest_plan, image_sizes, least_merging
from vitprune.stages.trials import Trials

NAME = "grid"
MOST_SIZES = 3


class Grid:
    """Every plan of the grid is predicted to meet the target. `problem` is the search for depth alone."""

    def __init__(self, profile: Profile, problem: Problem, levers: Collection[str]) -> None:
        self._layout, self._table = profile.layout, profile.latency
        self._problem, self._levers = problem, levers
        self._wanted = problem.target.speedup or 1.0

    def search(self, trials: Trials, deadline: Deadline) -> list[Plan]:
        """Best first. One round picks the way to merge; the next shares the work among the levers."""
        sizes, plans = self._sizes(), []
        if "tokens" in self._levers:
            ways = {self._merged(None, *way, 1): way for way in product(MERGE_KINDS, SCHEDULES)}
            kind, schedule = ways[trials.rank(ways, deadline.share(0.4))[0]]
            plans += [self._merged(size, kind, schedule, share) for share in (1, 0.5) for size in sizes]
        plans += [self._completed(Plan(image_size=size)) for size in sizes]
        fast_enough = [plan for plan in plans if self._speedup(plan) >= self._wanted]
        return trials.rank(fast_enough or [fastest_plan(self._layout, self._table, self._levers)], deadline)

    def _sizes(self) -> list[int | None]:
        """The dense size, and a few down to the first that is fast enough by itself."""
        sizes: list[int] = []
        for size in image_sizes(self._layout) if "resolution" in self._levers else ():
            if self._speedup(Plan(image_size=sizes[-1] if sizes else None)) < self._wanted:
                sizes.append(size)
        step = -(-len(sizes) // MOST_SIZES) or 1
        return [None, *reversed(sizes[::-step])]

    def _merged(self, size: int | None, kind: MergeKind, schedule: Schedule, share: float) -> Plan:
        """Merging gives this share of the speed-up that the image size leaves, on a log scale."""
        given = self._speedup(Plan(image_size=size))
        speedup = self._wanted if share == 1 else given * (self._wanted / given) ** share
        return self._completed(least_merging(self._layout, self._table, size, kind, schedule, speedup))

    def _completed(self, setting: Plan) -> Plan:
        """With the layers removed that a quick look at the predictor suggests for the rest."""
        if "depth" not in self._levers:
            return setting
        problem = replace(self._problem, costs=PlanCosts(self._layout, self._table, setting))
        masks = Lattice.from_predictor(problem).points().reshape(-1, problem.sites)
        if not problem.shortfall(masks[0]):
            return setting
        return setting.with_sites(masks[problem.objective(masks).argmax()])

    def _speedup(self, plan: Plan) -> float:
        return plan_speedup(self._layout, self._table, plan)
