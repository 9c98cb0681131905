"""The choice of a setting in JointCompress-v0. Each is tried alone, and with a greedy plan for the rest."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from vitprune.agents.greedy import Greedy
from vitprune.core.joint import JointProfile, Trial
from vitprune.core.plan import Plan
from vitprune.core.profile import ranked_error
from vitprune.core.progress import Deadline
from vitprune.predictor.layers.problem import LayerProblem
from vitprune.predictor.sites.settings import Schedule, image_sizes, merging
from vitprune.spaces.layer_tables import under_setting
from vitprune.workload import Workload

# The tokens of the sizes on trial fall by these powers of the speed-up that bits leave, likeliest first.
TOKEN_POWERS = (1.2, 0.6, 1.7)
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
    """

    def __init__(
        self,
        profile: JointProfile,
        wanted: float,
        workload: Workload,
        problem: Callable[[JointProfile], LayerProblem],
        measure: Callable[[Plan], Trial],
    ) -> None:
        assert workload.layout
        self._profile, self._wanted, self._workload, self._layout = profile, wanted, workload, workload.layout
        self._problem, self._measure = problem, measure
        unpruned = [each for each in profile.trials if each.plan.in_float == Plan() and each.speedup]
        self._bits = max(unpruned, key=lambda each: each.speedup or 0, default=Trial(Plan(), 1.0))
        self._tried: dict[tuple[int | None, float], SettingTrial] = {}

    def best(self, resizes: bool, merges: bool, deadline: Deadline) -> JointProfile:
        """The profile under the best setting, with the trials of them all."""
        smaller, tried = image_sizes(self._layout) if resizes else [], self._tried
        rest = max(self._wanted / (self._bits.speedup or 1), 1)
        ideals = [(self._layout.image_size or 0) / rest ** (power / 2) for power in TOKEN_POWERS]
        sizes = [smaller[int(np.abs(np.subtract(smaller, each)).argmin())] for each in ideals if smaller]
        step = MERGE_STEP * merges
        # Two are always tried: the likeliest setting, and the dense one.
        likeliest = (sizes[0], 0.0) if sizes else (None, 2 * step)
        for size, strength in [likeliest, (None, 0.0), *((each, 0.0) for each in sizes), (None, 2 * step)]:
            if len(tried) < 2 or not deadline.passed:
                self._attempt(size, strength)
        size, strength = min(tried, key=tried.__getitem__)
        if not deadline.passed:
            self._attempt(size, strength + step)
        # Where the other levers cannot give the rest, the setting has to.
        strongest = [(smaller[-1] if smaller else None, each * step) for each in (2, 3, 4)]
        for size, strength in [*((each, 0.0) for each in smaller), *strongest]:
            if min(tried.values()).shortfall:
                self._attempt(size, strength)
        return min(tried.values()).profile.with_trials(*self._profile.trials)

    def _attempt(self, size: int | None, strength: float) -> None:
        if (size, strength) in self._tried:
            return
        # The alternate schedule spares the last two blocks.
        schedule: Schedule = "alternate" if self._layout.depth > 2 else "even"
        setting = merging(self._layout, size, "ward", schedule, strength)
        trial = self._record(replace(setting, precisions=self._bits.plan.precisions))
        own = under_setting(self._profile, setting, self._workload)
        if (trial.speedup or 0) < self._wanted:
            trial = self._record(Greedy("greedy").propose(self._problem(own))[0])
            own = own.with_trials(trial)
        assert trial.speedup
        # A setting that is too fast by itself has no milder form to credit it with.
        ratio = self._wanted / trial.speedup
        scale = math.pow(ratio if trial.plan.in_float != setting else max(ratio, 1), ERROR_ELASTICITY)
        shortfall = max(self._wanted - self._problem(own).greatest_speedup, 0)
        self._tried[size, strength] = SettingTrial(shortfall, scale * trial_error(trial, own), own)

    def _record(self, plan: Plan) -> Trial:
        self._profile = self._profile.with_trials(trial := self._measure(plan))
        return trial
