"""The loop of a run. Each round proposes a plan, cuts and repairs the model, finetunes it and measures it."""

import math
from dataclasses import replace
from itertools import takewhile
from typing import Any

from vitprune import migrations
from vitprune.aiming import in_int8, on_proxy, take_aim
from vitprune.baselines.table import Baselines
from vitprune.core.copying import copy_module
from vitprune.core.plan import Plan
from vitprune.core.result import Result, Step
from vitprune.core.sequence import LEAST_GAIN, next_speedup, too_few_images
from vitprune.core.target import Target
from vitprune.evaluator.evaluator import Evaluator
from vitprune.outputs.run_folder import PROFILE
from vitprune.run import Run
from vitprune.sizing import Sizes
from vitprune.spaces.base import SearchSpace
from vitprune.stages.profile import measure_profile
from vitprune.stages.recover import FINETUNING, finetune, matches_teacher, recover
from vitprune.stages.search import OVER_TARGET, search
from vitprune.steps import Outcome, Steps

# The name in `found_by` of a plan that only shrinks the image.
RESOLUTION = "resolution"
# The most steps that one start of a run adds.
MAX_STEPS = 6
# Toward a given speed, the shares of the time left for a floor that falls short of it, and for the step
# that reaches it. The rest is kept for stepping back.
FLOOR_SHARE, TARGET_SHARE = 0.2, 0.8
# Toward a given speed, a smaller image may cost this many points at most. Beyond that, cuts are cheaper.
MAX_SIZE_POINTS = 3.0
# More finetuning leaves about this share of the points that a step lost.
LEFT_SHARE = 0.7


class Compression:
    """Makes a run's steps: first the smaller image, which is the floor, and then cuts of that model.

    Attributes:
        steps: The models that it has measured.
        profile: The profile that the last search ran on.
    """

    def __init__(
        self, space: SearchSpace, evaluator: Evaluator, baselines: Baselines | None, run: Run
    ) -> None:
        self.steps = Steps(space, evaluator, baselines, run)
        self.profile: Any = None
        self._space, self._evaluator, self._run = space, evaluator, run
        self._aim = space.aim = take_aim(space, evaluator, baselines)
        self._target, self._max_drop = replace(self._aim.target, max_drop=None), self._aim.target.max_drop
        self._wants_fastest = self._aim.target.wants_fastest
        self._profiles: dict[int | None, Any] = {}
        is_int8 = "bits" in space.levers and (not baselines or baselines.best.conversion.is_int8)
        self._sizes = Sizes(
            space.image_sizes(evaluator.workload) if self._wants_fastest or self._target.speedup else [],
            lambda size: in_int8(size, evaluator) if is_int8 else Plan(image_size=size),
            evaluator,
            run,
        )

    def compress(self, finished: Result | None = None) -> Outcome | None:
        """Returns the model to deliver, or None if none keeps the limit on accuracy.

        The steps of a `finished` run are taken up, and added to.
        """
        steps, pacer = self.steps, self._run.pacer
        if self._wants_fastest and not self._can_confirm_limit():
            return None
        begun = migrations.begun_plan(self._run.journal)
        if finished:
            steps.reopen(finished)
        elif not begun:
            self._make_floor()
        if not (steps.figures or self._max_drop is not None):
            if not (outcome := self._repaired(*begun) if begun else self._searched(self._target)):
                return None
            return replace(outcome, candidate=recover(outcome.candidate, self._evaluator, self._run))
        if begun and not finished:
            self._add(self._repaired(*begun), TARGET_SHARE, is_on_target=not self._wants_fastest)
        for _ in range(MAX_STEPS):
            ahead = pacer.steps_left(len(steps.figures))
            # However short the time, a run makes the model that it was asked for.
            if not (ahead or self._owes_step) or not self._next_step(max(ahead, 1)):
                break
        self._run.log.tag_prefix = ""
        return steps[steps.best] if steps.best else None

    def profile_for_target(self) -> Any:
        """Returns the profile that the search for the target would run on, for `--stop-after`."""
        self._make_floor()
        profile = self._profile_below(self._target.speedup or math.inf)
        return self._aimed(profile, self._space.aim.target)

    @property
    def _owes_step(self) -> bool:
        made = self.steps.figures
        return not (made if self._wants_fastest else any(each.is_on_target for each in made))

    def _can_confirm_limit(self) -> bool:
        teacher = self._evaluator.teacher
        reason = too_few_images(self._max_drop or 0, teacher.dense_score.correct)
        self._run.log.note(
            f"At 90% confidence, {len(teacher.selection.labels):,} validation images can confirm a limit of "
            f"{math.ceil(100 * teacher.least_bound) / 100:.2f} points or more."
            + (f" {reason}" if reason else "")
        )
        return not reason

    def _make_floor(self) -> None:
        """Finetunes the model at the smallest image size that suits the target, if there is one."""
        sizes, wanted, limit = self._sizes, self._target.speedup, self._max_drop
        if self._run.config.profile:
            size = next(iter(sizes.sizes), None)
        elif wanted:
            size = sizes.smallest(
                MAX_SIZE_POINTS if limit is None else min(limit, MAX_SIZE_POINTS), OVER_TARGET * wanted
            )
        else:
            size = sizes.smallest(limit or 0, None)
        if size:
            ahead = max(self._run.pacer.steps_left(0), 1)
            self._add_size(size, ahead)

    def _next_step(self, ahead: int) -> bool:
        """Makes the most promising of the `ahead` steps that there is time for, and tells if it has."""
        made, best = self.steps.figures, self.steps.best
        if not self._wants_fastest and self._owes_step:
            if self._cut(self._target, ahead, is_on_target=True):
                return True
            self._wants_fastest = True
        if best and best.is_on_target:
            return self._finetune_further(best, 1)
        if (
            made
            and self._is_near_miss(made[-1])
            and (best or ahead > 1)
            and self._finetune_further(made[-1], ahead)
        ):
            return True
        goal = next_speedup(made, self.steps.free, self._max_drop or 0, self._evaluator.teacher.least_bound)
        if goal and (self._step_back_in_size(goal, ahead) or self._cut(Target(goal), ahead)):
            return True
        return bool(best and self._finetune_further(best, 1))

    def _is_near_miss(self, step: Step) -> bool:
        """Tells whether a step failed by so little that more finetuning may save it, and has had none yet."""
        figure = step.bound_points if self._run.config.target.wants_fastest else step.drop_points
        is_first = sum(each.plan == step.plan for each in self.steps.figures) == 1
        return (
            is_first
            and not step.passes
            and figure - (1 - LEFT_SHARE) * step.drop_points <= (self._max_drop or 0)
        )

    def _step_back_in_size(self, goal: float, ahead: int) -> bool:
        """Makes the next larger floor, if one that is faster than the goal has failed."""
        floors = [each for each in self.steps.figures if each.found_by == RESOLUTION]
        failed = [each.plan.image_size or 0 for each in floors if each.speedup > goal]
        kept = [each.plan.image_size or 0 for each in floors if each.speedup <= goal]
        larger = [
            size
            for size in self._sizes.sizes
            if max(failed, default=math.inf) < size < min(kept, default=math.inf)
        ]
        if larger:
            self._add_size(min(larger), ahead)
        return bool(larger)

    def _cut(self, target: Target, ahead: int, is_on_target: bool = False) -> bool:
        """Makes a step toward a target by cuts, or by a smaller image where those cannot reach its speed."""
        profile = self._profile_below(target.speedup or math.inf)
        ceiling = self._space.speedup_ceiling(profile, self._evaluator) / self._space.aim.proxy_ratio
        if target.speedup and target.speedup > ceiling:
            if size := self._size_to_reach(target.speedup / ceiling):
                self._add_size(size, ahead)
                return True
            if not is_on_target:
                target = Target(max(ceiling / LEAST_GAIN, 1))
        fastest = max([self.steps.free, *(each.speedup for each in self.steps.figures if each.passes)])
        if not is_on_target and (target.speedup or 0) < LEAST_GAIN * fastest:
            return False
        outcome = self._searched(target, is_step=not is_on_target)
        if not outcome or any(
            each.plan == outcome.candidate.plan for each in self.steps.figures if not is_on_target
        ):
            return False
        self._add(outcome, self._target_share(ahead) if is_on_target else 1 / ahead, is_on_target)
        return True

    def _size_to_reach(self, gain: float) -> int | None:
        """Returns the largest new size that is this much faster than the one that cuts now start from."""
        base, made = self._evaluator.base_size, {each.plan.image_size for each in self.steps.figures}
        smaller = [size for size in self._sizes.sizes if size < (base or math.inf) and size not in made]
        if not smaller:
            return None
        wanted = gain * (
            self._sizes.speedup(base)
            if base
            else self._evaluator.deployed_speedup(
                replace(self._sizes.plan_at(smaller[0]), image_size=None)
            ).measured
        )
        return next((size for size in smaller if self._sizes.speedup(size) >= wanted), None)

    def _searched(self, target: Target, is_step: bool = False) -> Outcome | None:
        """Returns the repaired model of the best plan for a target, or None if `optimize` cannot reach it."""
        space, run = self._space, self._run
        profile = self._profile_below(target.speedup or math.inf)
        target = replace(target, speedup=target.speedup and max(target.speedup * space.aim.proxy_ratio, 1))
        ceiling = space.speedup_ceiling(profile, self._evaluator)
        if run.config.optimize and (target.speedup or 1) > max(ceiling, 1):
            run.log.note(
                f"The target, {run.config.target}, is out of reach: the fastest plan is predicted to be "
                f"{space.aim.in_words(ceiling)}. The run looks for the fastest model that keeps the accuracy."
            )
            return None
        profile = self._aimed(profile, target, is_step)
        run.log.tag_prefix = f"step {len(self.steps.figures) + 1}/" if self.steps.figures else ""
        choice = search(space, profile, target, self._evaluator, run, is_step)
        assert choice.candidate
        return Outcome(choice.candidate, choice.winner.result.name, choice)

    def _aimed(self, profile: Any, target: Target, is_step: bool = False) -> Any:
        with self._run.stage("profile"):
            self.profile = self._space.aimed_at(profile, target, self._evaluator)
        if not is_step and self._run.config.stop_after != "profile":
            self._space.check_reachable(self.profile)
        self._run.write(PROFILE, self.profile)
        return self.profile

    def _profile_below(self, speedup: float) -> Any:
        """Returns the profile of the fastest floor that is slower than this, or else of the dense model."""
        floors = [each for each in self.steps.figures if each.found_by == RESOLUTION]
        slower = [each for each in floors if each.speedup < speedup or self._run.config.stop_after]
        size = max(slower, key=lambda each: each.speedup).plan.image_size if slower else None
        self._restart_at(size)
        with self._run.stage("profile"):
            self._space.aim = on_proxy(self._aim, self._space, self._evaluator)
        if size not in self._profiles:
            self._profiles[size] = measure_profile(self._space, self._evaluator, self._run)
        return self._profiles[size]

    def _restart_at(self, size: int | None) -> None:
        """Makes cuts start from the floor of this size, as that was when it was first cut."""
        if size != self._evaluator.base_size:
            own = (each for each in self.steps.figures if size and each.plan.image_size == size)
            floors = list(takewhile(lambda each: each.found_by == RESOLUTION, own))
            self._evaluator.restart_from(self.steps[floors[-1]].candidate if floors else None)

    def _repaired(self, found_by: str, plan: Plan) -> Outcome:
        with self._run.stage("compress"):
            return Outcome(self._evaluator.candidate(plan, in_float=True), found_by)

    def _add_size(self, size: int, ahead: int) -> None:
        """Makes the uncut model at an image size a step."""
        wanted = self._target.speedup
        is_on_target = bool(
            wanted
            and self._target == Target(wanted)
            and self._sizes.speedup(size) >= self._space.trial_margin * wanted
        )
        share = (
            self._target_share(ahead)
            if is_on_target
            else FLOOR_SHARE
            if wanted and self._owes_step
            else 1 / ahead
        )
        self._add(Outcome(self._sizes.take(size), RESOLUTION), share, is_on_target)

    def _target_share(self, ahead: int) -> float:
        return TARGET_SHARE if ahead > 1 and self._max_drop is not None else 1.0

    def _finetune_further(self, step: Step, ahead: int) -> bool:
        """Makes a copy of a step the next one, after more finetuning. Only a time limit calls for that."""
        outcome = self.steps[step]
        if self._run.config.most_epochs < math.inf or matches_teacher(outcome.candidate, self._evaluator):
            return False
        if step.plan.widths:
            self._restart_at(step.plan.image_size)
        copy = replace(outcome.candidate, model=copy_module(outcome.candidate.model))
        self._add(replace(outcome, candidate=copy), 1 / ahead, step.is_on_target)
        return True

    def _add(self, outcome: Outcome, share: float, is_on_target: bool) -> None:
        earlier = sum(each.plan == outcome.candidate.plan for each in self.steps.figures)
        name = FINETUNING + f" {earlier + 1}" * bool(earlier)
        if not self.steps.best:
            self._run.best_model = (
                outcome.candidate.model,
                self._evaluator.workload.card.pruned(outcome.candidate.plan),
            )
        finetuned = finetune(outcome.candidate, self._evaluator, self._run, name, share)
        self.steps.add(replace(outcome, candidate=finetuned), is_on_target)
