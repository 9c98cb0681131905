"""The cuts of a step: which finetuned model they start from, its profile, and the search on that."""

import math
from dataclasses import replace
from itertools import takewhile

from vitprune.compression.aiming import on_proxy
from vitprune.compression.merges import fastest_setting, with_merges
from vitprune.compression.profiling import measure_profile
from vitprune.compression.search import search
from vitprune.compression.space import SearchSpace
from vitprune.compression.steps import RESOLUTION, Outcome, Steps
from vitprune.core.profile import Profile, Sample
from vitprune.core.target import Target
from vitprune.evaluator.evaluator import Evaluator
from vitprune.run import Run
from vitprune.store.run_folder import PROFILE


class Cutter:
    """Searches for cuts of the fastest floor that is still too slow for a target, or else of the dense model.

    A target's speed-up is over the dense float model, on the runtime that is deployed.

    Attributes:
        profile: The profile that the last search ran on, with the samples of all searches.
    """

    def __init__(self, space: SearchSpace, steps: Steps, evaluator: Evaluator, run: Run) -> None:
        self.profile: Profile | None = None
        self._space, self._steps, self._evaluator, self._run = space, steps, evaluator, run
        self._aim, self._samples = space.aim, list[Sample]()
        self._profiles: dict[int | None, Profile] = {}

    def ceiling(self, target: Target) -> float:
        """Returns the greatest speed-up that cuts toward this target are predicted to give."""
        profile = fastest_setting(self._space, self._profile_for(target), self._evaluator)
        return self._space.problem(profile, Target()).greatest_speedup / self._space.aim.proxy_ratio

    def aim_at(self, target: Target, is_step: bool = False) -> Target:
        """Settles the `profile` for a target, and returns that target in the search's own terms."""
        space, profile = self._space, self._profile_for(target)
        target = replace(target, speedup=target.speedup and max(target.speedup * space.aim.proxy_ratio, 1))
        with self._run.stage("profile"):
            self.profile = with_merges(space, profile, target, self._evaluator)
        if not is_step and self._run.config.stop_after != "profile":
            space.check_reachable(self.profile)
        self._run.write(PROFILE, self.profile)
        return target

    def cut(self, target: Target, is_step: bool = False) -> Outcome:
        """Returns the repaired model of the best plan for a target."""
        target, done = self.aim_at(target, is_step), len(self._steps.figures)
        self._run.log.tag_prefix = f"step {done + 1}/" if done else ""
        assert self.profile
        choice = search(self._space, self.profile, target, self._evaluator, self._run, is_step)
        self._samples += choice.samples
        self.profile = self.profile.with_samples(self._samples)
        self._run.write(PROFILE, self.profile)
        assert choice.candidate
        return Outcome(choice.candidate, choice.winner.result.name, choice)

    def restart_at(self, size: int | None) -> None:
        """Makes cuts start from the floor of this size, as that was when it was first cut."""
        if size != self._evaluator.base_size:
            own = (each for each in self._steps.figures if size and each.plan.image_size == size)
            floors = list(takewhile(lambda each: each.found_by == RESOLUTION, own))
            self._evaluator.restart_from(self._steps[floors[-1]].candidate if floors else None)
            self._space.aim = self._aim

    def _profile_for(self, target: Target) -> Profile:
        # A floor is fast enough by itself only if speed is all that the target asks, and the run goes on.
        is_for_speed = target.speedup and target == Target(target.speedup) and not self._run.config.stop_after
        below = self._space.rules.trial_margin * (target.speedup or 0) if is_for_speed else math.inf
        slower = [each for each in self._steps.floors if each.speedup < below]
        # An undistilled student is nothing to cut from.
        slower = slower or self._steps.floors[: bool(self._evaluator.workload.teacher)]
        size = max(slower, key=lambda each: each.speedup).plan.image_size if slower else None
        if size != self._evaluator.base_size or self._space.aim is self._aim:
            self.restart_at(size)
            with self._run.stage("profile"):
                self._space.aim = on_proxy(self._aim, self._space, self._evaluator)
        if size not in self._profiles:
            self._profiles[size] = measure_profile(self._space, self._evaluator, self._run)
        return self._profiles[size]
