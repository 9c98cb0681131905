"""The choice of a setting in JointCompress-v0. Each is tried alone, and with a greedy plan for the rest."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from vitprune.agents.greedy import greedy_plan
from vitprune.core.joint import JointProfile, Trial
from vitprune.core.plan import Plan
from vitprune.core.profile import ranked_error
from vitprune.core.progress import NO_DEADLINE, Deadline
from vitprune.predictor.layers.problem import LayerProblem
from vitprune.predictor.sites.settings import image_sizes
from vitprune.predictor.sites.token_counts import LIKELIEST_KIND, MergeModel
from vitprune.spaces.layer_tables import under_setting
from vitprune.workload import Workload

# The tokens of the sizes on trial fall by these powers of the speed-up that bits leave, likeliest first.
TOKEN_POWERS = (1.2, 0.6, 1.7)
# Merging gives powers of that speed-up which lie this far apart.
MERGE_STEP = 0.25
# About how the error grows with the speed-up. It makes trials that missed their aim comparable.
ERROR_ELASTICITY = 2


@dataclass(frozen=True, order=True)
class SettingTrial:
    """A setting's profile, ordered by the speed-up that its fastest plan lacks and then by its error."""

    shortfall: float
    error: float
    profile: JointProfile = field(compare=False)


def trial_error(trial: Trial, profile: JointProfile) -> float:
    return ranked_error(trial.logit_error or 0, trial.accuracy or 0, profile.accuracy)


class SettingSearch:
    """The trials toward the speed-up `wanted`.

    Args:
        profile: A profile of the dense setting.
        problem: The search for `wanted` on a profile.
        measure: A plan's real evaluation and timing.
        error: A plan's logit error, without a timing.
    """

    def __init__(
        self,
        profile: JointProfile,
        wanted: float,
        workload: Workload,
        problem: Callable[[JointProfile], LayerProblem],
        measure: Callable[[Plan], Trial],
        error: Callable[[Plan], float],
    ) -> None:
        assert workload.layout
        self._profile, self._wanted, self._workload, self._layout = profile, wanted, workload, workload.layout
        self._problem, self._measure, self._error = problem, measure, error
        unpruned = [each for each in profile.trials if each.plan.in_float == Plan() and each.speedup]
        self._bits = max(unpruned, key=lambda each: each.speedup or 0, default=Trial(Plan(), 1.0))
        self._rest = max(wanted / (self._bits.speedup or 1), 1)
        self._tried: dict[tuple[int | None, float], SettingTrial] = {}

    def best(
        self, resizes: bool, merges: bool, deadline: Deadline, latest: Deadline = NO_DEADLINE
    ) -> JointProfile:
        """The profile under the best setting, with the trials of them all.

        Each lever gets a trial even after the `deadline`, but not after the `latest`.
        """
        smaller, tried = image_sizes(self._layout) if resizes else [], self._tried
        ideals = [(self._layout.image_size or 0) / self._rest ** (power / 2) for power in TOKEN_POWERS]
        sizes = [smaller[int(np.abs(np.subtract(smaller, each)).argmin())] for each in ideals if smaller]
        step = MERGE_STEP * merges
        for size, power in [*((each, 0.0) for each in sizes[:1]), (None, 0.0), (None, 2 * step)]:
            if not (tried and latest.passed):
                self._attempt(size, power)
        # While more merging lowers the error, it goes on to the whole speed-up. Width can cost far more.
        powers = (0.0, 2 * step, 1.0, 1 + step)
        for less, last, more in zip(powers, powers[1:], powers[2:], strict=False):
            if latest.passed or not tried[None, last] < tried[None, less]:
                break
            self._attempt(None, more)
        # A hill climb from the best so far: toward more merging and less, or toward other sizes.
        while not deadline.passed:
            size, power = min(tried, key=tried.__getitem__)
            near = [(each, power) for each in sizes] + [(size, power + step), (size, power - step)]
            if not (new := [each for each in near if each not in tried and 0 <= each[1] <= 1 + step]):
                break
            self._attempt(*new[0])
        # Where the other levers cannot give the rest, the setting has to.
        strongest = [(smaller[-1] if smaller else None, each) for each in (1, 2, math.inf) if merges]
        for size, power in [*((each, 0.0) for each in smaller), *strongest]:
            if min(tried.values()).shortfall:
                self._attempt(size, power)
        return min(tried.values()).profile.with_trials(*self._profile.trials)

    @cached_property
    def _merge_model(self) -> MergeModel:
        def speedup(plan: Plan) -> float:
            return (self._record(self._with_bits(plan)).speedup or 1) / (self._bits.speedup or 1)

        return MergeModel.measured(self._layout, LIKELIEST_KIND, self._error, speedup)

    def _with_bits(self, setting: Plan) -> Plan:
        return replace(setting, precisions=self._bits.plan.precisions)

    def _setting(self, size: int | None, power: float) -> Plan:
        """The merges are predicted to give this power of the speed-up that bits leave, or the nearest."""
        if (wanted := self._rest**power) == 1:
            return Plan(image_size=size)
        return self._merge_model.mildest(self._layout, size, LIKELIEST_KIND, wanted)

    def _attempt(self, size: int | None, power: float) -> None:
        setting = self._setting(size, power)
        same = (each for each in self._tried.values() if each.profile.setting == setting)
        self._tried[size, power] = next(same, None) or self._trial(setting)

    def _trial(self, setting: Plan) -> SettingTrial:
        trial = self._record(self._with_bits(setting))
        own = under_setting(self._profile, setting, self._workload)
        if (trial.speedup or 0) < self._wanted:
            trial = self._record(greedy_plan(self._problem(own)))
            own = own.with_trials(trial)
        assert trial.speedup
        # A setting that is too fast by itself has no milder form to credit it with.
        ratio = self._wanted / trial.speedup
        scale = math.pow(ratio if trial.plan.in_float != setting else max(ratio, 1), ERROR_ELASTICITY)
        shortfall = max(self._wanted - self._problem(own).greatest_speedup, 0)
        return SettingTrial(shortfall, scale * trial_error(trial, own), own)

    def _record(self, plan: Plan) -> Trial:
        self._profile = self._profile.with_trials(trial := self._measure(plan))
        return trial
