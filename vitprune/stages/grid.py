"""The searcher of settings: a small grid of image sizes and token schedules, each really tried."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

from vitprune.core.plan import MERGE_KINDS, MergeKind, Plan
from vitprune.core.problem import Problem
from vitprune.core.profile import Profile
from vitprune.core.progress import Deadline
from vitprune.envs.lattice import Lattice
from vitprune.predictor.costs import PlanCosts, plan_speedup
from vitprune.predictor.settings import SCHEDULES, Schedule, fastest_plan, image_sizes, least_merging
from vitprune.stages.trials import AIM_MARGIN, TRIAL_MARGIN, Trials

NAME = "grid"
MOST_SIZES = 3
LIKELIEST_KIND: MergeKind = "ward"
RECIPES_TUNED, TUNING_STEPS = 3, 3
# A measured speed-up between these shares of the aim needs no more tuning.
NEAR_ENOUGH = (TRIAL_MARGIN / AIM_MARGIN, 1.02)

# From a speed-up to the plan of one style that is predicted to give it.
Recipe = Callable[[float], Plan]
Way = tuple[MergeKind, Schedule]


def tune(recipe: Recipe, aim: float, measure: Callable[[Plan], float]) -> Plan | None:
    """The recipe's mildest plan that was measured to reach the aim, if any does.

    Between the token counts that were timed, the latency table can be several percent off.
    """
    asked, measured = aim, {}
    least, most = (share * aim for share in NEAR_ENOUGH)
    for _ in range(TUNING_STEPS):
        plan = recipe(asked)
        measured[plan] = measure(plan)
        if least <= measured[plan] <= most:
            break
        asked = max(asked * aim / measured[plan], 1.0)
    return min((plan for plan in measured if measured[plan] >= least), key=measured.__getitem__, default=None)


class Grid:
    """Every plan of the grid is predicted to meet the target. `problem` is the search for depth alone."""

    def __init__(self, profile: Profile, problem: Problem, levers: Collection[str]) -> None:
        self._layout, self._table = profile.layout, profile.latency
        self._problem, self._levers = problem, levers
        self._wanted = problem.target.speedup or 1.0

    def search(self, trials: Trials, deadline: Deadline) -> list[Plan]:
        """Best first. Rounds pick the schedule, then the kind of merge, then the shares of the levers."""
        sizes = self._sizes()
        recipes: list[Recipe] = []
        if "tokens" in self._levers:
            way = self._best_way(trials, [(LIKELIEST_KIND, each) for each in SCHEDULES], deadline.share(0.3))
            kinds = dict.fromkeys([LIKELIEST_KIND, *MERGE_KINDS])
            way = self._best_way(trials, [(each, way[1]) for each in kinds], deadline.share(0.3))
            recipes += [partial(self._merged, size, *way, share) for share in (1, 0.5) for size in sizes]
        recipes += [partial(self._completed, Plan(image_size=size)) for size in sizes]
        recipe_of: dict[Plan, Recipe] = {}
        for recipe in recipes:
            recipe_of.setdefault(recipe(self._wanted), recipe)
        fast_enough = [plan for plan in recipe_of if self._speedup(plan) >= self._wanted]
        if not fast_enough:
            return trials.rank([fastest_plan(self._layout, self._table, self._levers)], deadline)
        ranked = trials.rank(fast_enough, deadline)
        for plan in ranked[:RECIPES_TUNED]:
            if (tuned := tune(recipe_of[plan], self._wanted, trials.speedup)) is not None:
                return [tuned, *ranked]
        return ranked

    def _best_way(self, trials: Trials, ways: list[Way], deadline: Deadline) -> Way:
        way_of = {self._merged(None, *way, 1, self._wanted): way for way in ways}
        return way_of[trials.rank(way_of, deadline)[0]]

    def _sizes(self) -> list[int | None]:
        """The dense size, and a few down to the first that is fast enough by itself."""
        sizes: list[int] = []
        for size in image_sizes(self._layout) if "resolution" in self._levers else ():
            if self._speedup(Plan(image_size=sizes[-1] if sizes else None)) < self._wanted:
                sizes.append(size)
        step = -(-len(sizes) // MOST_SIZES) or 1
        return [None, *reversed(sizes[::-step])]

    def _merged(
        self, size: int | None, kind: MergeKind, schedule: Schedule, share: float, wanted: float
    ) -> Plan:
        """Merging gives this share of the speed-up that the image size leaves, on a log scale."""
        given = self._speedup(Plan(image_size=size))
        speedup = wanted if share == 1 else given * (wanted / given) ** share
        setting = least_merging(self._layout, self._table, size, kind, schedule, speedup)
        return self._completed(setting, wanted)

    def _completed(self, setting: Plan, wanted: float) -> Plan:
        """With the layers removed that a quick look at the predictor suggests for the rest."""
        if "depth" not in self._levers:
            return setting
        costs = PlanCosts(self._layout, self._table, setting)
        problem = replace(self._problem, costs=costs, target=replace(self._problem.target, speedup=wanted))
        masks = Lattice.from_predictor(problem).points().reshape(-1, problem.sites)
        if not problem.shortfall(masks[0]):
            return setting
        return setting.with_sites(masks[problem.objective(masks).argmax()])

    def _speedup(self, plan: Plan) -> float:
        return plan_speedup(self._layout, self._table, plan)
