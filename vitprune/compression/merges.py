"""The tokens to merge, chosen by trials with a greedy plan for the other cuts."""

import math
from dataclasses import dataclass, field, replace

from vitprune.agents.greedy import greedy_plan
from vitprune.compression.space import SearchSpace
from vitprune.core.layout import Layout
from vitprune.core.plan import Plan
from vitprune.core.profile import Profile, ranked_error
from vitprune.core.target import Target
from vitprune.evaluator.evaluator import Evaluator
from vitprune.predictor.token_counts import LIKELIEST_KIND, MergeModel, most_merges

# Merging gives these powers of the speed-up that is wanted of the cuts, for as long as the error falls.
POWERS = (0.5, 1.0, 1.25, 2.0, math.inf)
# About how the error grows with the speed-up. It makes trials that missed their aim comparable.
ERROR_ELASTICITY = 2
# With fewer patches, a merge's own operators take about as long as the tokens that it saves.
MIN_MERGED_PATCHES = 40


def with_merges(space: SearchSpace, profile: Profile, target: Target, evaluator: Evaluator) -> Profile:
    """Returns the profile under the setting that suits the target best."""
    if not ((layout := _layout_to_merge(space, profile, evaluator)) and target.speedup):
        return profile
    with space.progress.task("Trying merges", 1):
        return MergeSearch(space, replace(profile, setting=profile.base), target, evaluator).best(layout)


def fastest_setting(space: SearchSpace, profile: Profile, evaluator: Evaluator) -> Profile:
    """Returns the profile under the setting that allows the greatest speed-up."""
    if not (layout := _layout_to_merge(space, profile, evaluator)):
        return profile
    merged = replace(profile, setting=replace(most_merges(layout), image_size=profile.base.image_size))
    return max(profile, merged, key=lambda each: space.problem(each, Target()).greatest_speedup)


def _layout_to_merge(space: SearchSpace, profile: Profile, evaluator: Evaluator) -> Layout | None:
    """Returns the layout of the model that is cut, if merging its tokens is worth a trial."""
    layout = evaluator.teacher.worker.base.layout
    if not (layout and profile.layout and "tokens" in space.levers):
        return None
    return (
        None if {"depth", "width"} & set(space.levers) and layout.patches() < MIN_MERGED_PATCHES else layout
    )


@dataclass(frozen=True, order=True)
class MergeTrial:
    """A setting, ordered by the speed-up that its fastest plan lacks and then by its error."""

    shortfall: float
    error: float
    setting: Plan = field(compare=False)


class MergeSearch:
    """Lets tokens compete with layers and channels, by the error at which each reaches the target."""

    def __init__(self, space: SearchSpace, profile: Profile, target: Target, evaluator: Evaluator) -> None:
        self._space, self._profile, self._evaluator = space, profile, evaluator
        speedup = target.speedup or 1
        self._wanted = space.rules.trial_margin * speedup
        self._aim = replace(target, speedup=space.rules.aim_margin * speedup, max_drop=None)

    def best(self, layout: Layout) -> Profile:
        """Returns the profile under the best setting, with the measurements of them all."""
        base, problem = self._profile.base, self._space.problem(self._profile, self._aim)
        starts = problem.units.starts
        uncut = self._space.deployed(
            problem.decode(starts[problem.predict(starts).speedup.argmax()]), self._profile
        )
        uncut_speedup = self._speedup(uncut)
        if (rest := self._wanted / uncut_speedup) <= 1:
            return self._profile

        def merged(plan: Plan, merges: Plan) -> Plan:
            return replace(plan, merge=merges.merge, merge_kind=merges.merge_kind)

        model = MergeModel.measured(
            layout,
            LIKELIEST_KIND,
            lambda merges: self._evaluator.sample(merged(base, merges)).logit_error or 0,
            lambda merges: self._speedup(merged(uncut, merges)) / uncut_speedup,
        )
        best = self._trial(base)
        for setting in dict.fromkeys(
            merged(base, model.mildest(layout, LIKELIEST_KIND, rest**each)) for each in POWERS
        ):
            trial = self._trial(setting)
            if best < trial and not best.shortfall:
                break
            best = min(best, trial)
        return replace(self._profile, setting=best.setting)

    def _trial(self, setting: Plan) -> MergeTrial:
        """Scores and times the greedy plan under a setting."""
        space = self._space
        plan = greedy_plan(space.problem(replace(self._profile, setting=setting), self._aim))
        self._profile = self._profile.with_samples([sample := self._evaluator.sample(plan, "site")])
        ratio = self._wanted / self._speedup(space.deployed(plan, self._profile))
        # A setting that is too fast by itself has no milder form to credit it with.
        scale = math.pow(ratio if plan.in_float != setting else max(ratio, 1), ERROR_ELASTICITY)
        error = ranked_error(sample.logit_error or 0, sample.accuracy, self._profile.accuracy)
        greatest = space.problem(replace(self._profile, setting=setting), self._aim).greatest_speedup
        return MergeTrial(max(self._wanted - greatest, 0), scale * error, setting)

    def _speedup(self, plan: Plan) -> float:
        self._profile = self._space.with_timings(self._profile, [plan], self._evaluator)
        return self._space.measure(plan, self._evaluator).speedup
