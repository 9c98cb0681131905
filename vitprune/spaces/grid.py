"""The searcher of settings: a small grid of image sizes and kinds of merge, each really tried."""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import cached_property, partial

from vitprune.agents.loop import Study
from vitprune.core.plan import MERGE_KINDS, MergeKind, Plan, Precision
from vitprune.core.profile import Profile
from vitprune.core.target import Target
from vitprune.evaluator.evaluator import Evaluator
from vitprune.predictor.sites.costs import PlanCosts, plan_speedup
from vitprune.predictor.sites.lattice import LatticeProblem
from vitprune.predictor.sites.problem import SiteProblem
from vitprune.predictor.sites.settings import eased, fastest_plan, image_sizes
from vitprune.predictor.sites.token_counts import LIKELIEST_KIND, MergeModel

NAME = "grid"
MAX_SIZES = 3
CURVES_TUNED, TUNING_STEPS = 3, 3
# A measured speed-up between these shares of the aim needs no more tuning.
NEAR_ENOUGH = (0.99, 1.02)

# From a speed-up to the plan of one style that is predicted to give it.
Curve = Callable[[float], Plan]


def tune(curve: Curve, aim: float, measure: Callable[[Plan], float]) -> Plan | None:
    """The curve's mildest plan that was measured to reach the aim, if any does.

    Between the token counts that were timed, the latency table can be several percent off.
    """
    asked, measured = aim, {}
    least, most = (share * aim for share in NEAR_ENOUGH)
    for _ in range(TUNING_STEPS):
        plan = curve(asked)
        measured[plan] = measure(plan)
        if least <= measured[plan] <= most:
            break
        asked = max(asked * aim / measured[plan], 1.0)
    return min((plan for plan in measured if measured[plan] >= least), key=measured.__getitem__, default=None)


class Grid:
    """Float plans that are predicted to meet a target at `precision`.

    `problem` is the search for depth alone, and `measure` gives a plan's real speed-up.
    """

    def __init__(
        self,
        profile: Profile,
        problem: SiteProblem,
        precision: Precision | None,
        levers: Collection[str],
        evaluator: Evaluator,
        measure: Callable[[Plan], float],
    ) -> None:
        self._layout, self._table = profile.layout, profile.latency
        self._problem, self._precision, self._levers = problem, precision, levers
        self._evaluator, self._measure = evaluator, measure
        self.study = Study(NAME, evaluator.sample, evaluator.progress)

    def search(self, aim: Target) -> list[Plan]:
        """The plans, best first. Rounds pick the kind of merge, and then the levers' shares."""
        wanted = aim.speedup or 1.0
        sizes, curves = self._sizes(wanted), list[Curve]()
        if "tokens" in self._levers:
            kind = self._best_kind(wanted)
            curves += [partial(self._merged, size, kind, share) for share in (1, 0.5) for size in sizes]
        curves += [partial(self._completed, Plan(image_size=size)) for size in sizes]
        curve_of: dict[Plan, Curve] = {}
        for curve in curves:
            curve_of.setdefault(curve(wanted), curve)
        fast_enough = [plan for plan in curve_of if self._speedup(plan) >= wanted]
        if not fast_enough:
            return self._rank([fastest_plan(self._layout, self._speedup, self._levers)])
        ranked = self._rank(fast_enough)
        for plan in ranked[:CURVES_TUNED]:
            if (tuned := tune(curve_of[plan], wanted, self._measure)) is not None:
                return [tuned, *ranked]
        return ranked

    def setting_for_depth(self, best: Plan, meets_target: bool) -> Plan:
        """The setting that the other searchers share; a milder one if this leaves nothing to remove."""
        setting = best.in_float.setting
        return eased(self._layout, setting) if meets_target and best == best.setting else setting

    def _rank(self, plans: Iterable[Plan]) -> list[Plan]:
        """The least error first. Those that were rejected early come last."""
        plans, best, samples = list(dict.fromkeys(plans)), None, self.study.samples
        for plan in self._evaluator.progress.track("Evaluating the grid's plans", plans):
            if score := self._evaluator.score(plan, rival=best):
                self.study.record(self._evaluator.sample(plan))
                best = score if best is None or score.logit_error < best.logit_error else best
        return sorted(plans, key=lambda plan: samples[plan].error if plan in samples else math.inf)

    @cached_property
    def _merge_model(self) -> MergeModel:
        return MergeModel.measured(
            self._layout,
            LIKELIEST_KIND,
            lambda plan: self._evaluator.sample(plan).logit_error or 0,
            lambda plan: self._speedup(plan) / self._speedup(Plan()),
        )

    def _best_kind(self, wanted: float) -> MergeKind:
        kinds = dict.fromkeys([LIKELIEST_KIND, *MERGE_KINDS])
        by_plan = {self._merged(None, each, 1, wanted): each for each in kinds}
        return by_plan[self._rank(by_plan)[0]]

    def _sizes(self, wanted: float) -> list[int | None]:
        """The dense size, and a few down to the first that is fast enough by itself."""
        sizes: list[int] = []
        for size in image_sizes(self._layout) if "resolution" in self._levers else ():
            if self._speedup(Plan(image_size=sizes[-1] if sizes else None)) < wanted:
                sizes.append(size)
        step = -(-len(sizes) // MAX_SIZES) or 1
        return [None, *reversed(sizes[::-step])]

    def _merged(self, size: int | None, kind: MergeKind, share: float, wanted: float) -> Plan:
        """The plan in which merging gives this share of the speed-up that the size leaves, on a log scale."""
        given = self._speedup(Plan(image_size=size))
        speedup = wanted if share == 1 else given * (wanted / given) ** share
        setting = self._merge_model.mildest(self._layout, size, kind, speedup, self._speedup)
        return self._completed(setting, wanted)

    def _completed(self, setting: Plan, wanted: float) -> Plan:
        """The setting, with the sites of MAP's lattice that are predicted best for the rest."""
        if "depth" not in self._levers:
            return setting
        costs = PlanCosts(self._layout, self._table, replace(setting, linear_precision=self._precision))
        problem = replace(self._problem, costs=costs, target=replace(self._problem.target, speedup=wanted))
        masks = LatticeProblem.of(problem).points().reshape(-1, problem.steps)
        prediction = problem.predict(masks)
        if not prediction.shortfall[0]:
            return setting
        return setting.with_sites(masks[prediction.objective.argmax()])

    def _speedup(self, plan: Plan) -> float:
        return plan_speedup(self._layout, self._table, replace(plan, linear_precision=self._precision))
