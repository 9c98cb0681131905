"""The tokens to merge in JointCompress-v0, chosen by trials with a greedy plan for the other cuts."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from vitprune.agents.greedy import greedy_plan
from vitprune.core.joint import JointProfile, Trial
from vitprune.core.plan import Plan
from vitprune.core.profile import Layout, ranked_error
from vitprune.predictor.layers.problem import LayerProblem
from vitprune.predictor.sites.token_counts import LIKELIEST_KIND, MergeModel

# Merging gives these powers of the speed-up that is wanted of the cuts, for as long as the error falls.
POWERS = (0.5, 1.0, 1.25, 2.0, math.inf)
# About how the error grows with the speed-up. It makes trials that missed their aim comparable.
ERROR_ELASTICITY = 2


@dataclass(frozen=True, order=True)
class MergeTrial:
    """A setting's profile, ordered by the speed-up that its fastest plan lacks and then by its error."""

    shortfall: float
    error: float
    profile: JointProfile = field(compare=False)


@dataclass
class MergeSearch:
    """Lets tokens compete with layers and channels, by the error at which each gives the speed-up `wanted`.

    Attributes:
        profile: A profile without merges.
        layout: The shapes of the model that it is of.
        under: Gives a profile under another setting.
        problem: Gives the search for `wanted` on a profile.
        measure: Evaluates and times a plan.
        error: Gives a plan's logit error, without a timing.
    """

    profile: JointProfile
    layout: Layout
    wanted: float
    under: Callable[[JointProfile, Plan], JointProfile]
    problem: Callable[[JointProfile], LayerProblem]
    measure: Callable[[Plan], Trial]
    error: Callable[[Plan], float]

    def best(self) -> JointProfile:
        """Returns the profile under the best setting, with the trials of them all."""
        base = self.profile.base
        uncut = [each for each in self.profile.trials if each.plan.in_float == base and each.speedup]
        bits = max(uncut, key=lambda each: each.speedup or 0, default=Trial(base, 1.0))
        if (rest := self.wanted / (bits.speedup or 1)) <= 1:
            return self.profile

        def at_base(plan: Plan) -> Plan:
            return replace(plan, image_size=base.image_size)

        def speedup(plan: Plan) -> float:
            trial = self._record(replace(at_base(plan), precisions=bits.plan.precisions))
            return (trial.speedup or 1) / (bits.speedup or 1)

        model = MergeModel.measured(
            self.layout, LIKELIEST_KIND, lambda plan: self.error(at_base(plan)), speedup
        )
        merges = (model.mildest(self.layout, None, LIKELIEST_KIND, rest**power) for power in POWERS)
        best = self._trial(base)
        for setting in dict.fromkeys(map(at_base, merges)):
            trial = self._trial(setting)
            if best < trial and not best.shortfall:
                break
            best = min(best, trial)
        return best.profile.with_trials(*self.profile.trials)

    def _trial(self, setting: Plan) -> MergeTrial:
        own = self.under(self.profile, setting)
        trial = self._record(greedy_plan(self.problem(own)))
        assert trial.speedup
        own, ratio = own.with_trials(trial), self.wanted / trial.speedup
        # A setting that is too fast by itself has no milder form to credit it with.
        scale = math.pow(ratio if trial.plan.in_float != setting else max(ratio, 1), ERROR_ELASTICITY)
        error = ranked_error(trial.logit_error or 0, trial.accuracy or 0, own.accuracy)
        return MergeTrial(max(self.wanted - self.problem(own).greatest_speedup, 0), scale * error, own)

    def _record(self, plan: Plan) -> Trial:
        self.profile = self.profile.with_trials(trial := self.measure(plan))
        return trial
