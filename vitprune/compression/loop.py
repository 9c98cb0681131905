"""The loop of a run. Each round proposes a plan, cuts and repairs the model, finetunes it and measures it."""

import math
from dataclasses import replace

from vitprune.compression.aiming import in_int8, take_aim
from vitprune.compression.cutting import Cutter
from vitprune.compression.recovery import FINETUNING, finetune, matches_teacher, recover
from vitprune.compression.search import OVER_TARGET
from vitprune.compression.sizing import Sizes
from vitprune.compression.space import SearchSpace
from vitprune.compression.steps import RESOLUTION, Outcome, Steps
from vitprune.core.copying import copy_module
from vitprune.core.fallback import affordable_points, next_pair_speedup
from vitprune.core.plan import Plan
from vitprune.core.profile import Profile
from vitprune.core.result import Result, Step
from vitprune.core.sequence import LEAST_GAIN, next_speedup, too_few_images
from vitprune.core.target import Target
from vitprune.evaluator.baselines import Baselines
from vitprune.evaluator.evaluator import Evaluator
from vitprune.run import Run
from vitprune.store import migrations

# The most steps of a run.
MAX_STEPS = 12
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
        cutter: The search for its cuts.
    """

    def __init__(
        self, space: SearchSpace, evaluator: Evaluator, baselines: Baselines | None, run: Run
    ) -> None:
        self.steps = Steps(space, evaluator, baselines, run)
        self._space, self._evaluator, self._run = space, evaluator, run
        space.aim = take_aim(space, evaluator, baselines)
        self._target, self._max_drop = replace(space.aim.target, max_drop=None), space.aim.target.max_drop
        self._wants_fastest = space.aim.target.wants_fastest
        if run.config.fallback:
            # A pair is made as fast as it can be, and the verdict says whether that is enough.
            self._target, self._wants_fastest = Target(), True
        self.cutter = Cutter(space, self.steps, evaluator, run)
        is_for_speed = self._wants_fastest or self._target.speedup
        int8_pays = not baselines or (
            baselines.best.conversion.is_int8 and baselines.gain(baselines.best) >= LEAST_GAIN
        )
        is_int8 = "bits" in space.levers and int8_pays
        self._sizes = Sizes(
            space.image_sizes(evaluator.workload) if is_for_speed and run.config.recipe == "quick" else [],
            lambda size: in_int8(size, evaluator) if is_int8 else Plan(image_size=size),
            space,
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
        # The paper's schedule is too long to go through again.
        is_paper = self._run.config.recipe == "paper" and not self._wants_fastest
        if is_paper or not (steps.figures or self._sizes.sizes or self._max_drop is not None):
            outcome = self._repaired(*begun) if begun else self.cutter.cut(self._target)
            return replace(outcome, candidate=recover(outcome.candidate, self._evaluator, self._run))
        if begun and not finished:
            self._add(self._repaired(*begun), TARGET_SHARE, is_on_target=not self._wants_fastest)
        while len(steps.figures) < MAX_STEPS:
            ahead = pacer.steps_left(len(steps.figures))
            if not ahead and self._owes_step and steps.best:
                self._run.log.note(
                    "No time is left for a cut. To go on from here, add --resume and a longer --time-limit."
                )
                if pacer.has_time(f"finetuning after {len(steps.figures)}", 0):
                    self._finetune_further(steps.best, 1)
                break
            # Only a run with nothing else to deliver makes its model however late that is.
            if not (ahead or self._owes_step) or not self._next_step(max(ahead, 1)):
                break
        # A trial that kept the limit needs no more time than its measurement, and beats delivering no gain.
        if not steps.best and (confirmed := self._sizes.confirmed()):
            steps.add(Outcome(self._sizes.take(confirmed[0]), RESOLUTION), is_on_target=False)
        self._run.log.tag_prefix = ""
        return steps[steps.best] if steps.best else None

    def prepare_search(self) -> Profile:
        """Goes as far as the search for the target, for `--stop-after`, and returns its profile."""
        self._make_floor()
        self.cutter.aim_at(self._target)
        assert self.cutter.profile
        return self.cutter.profile

    @property
    def _owes_step(self) -> bool:
        made = self.steps.figures
        return not (made if self._wants_fastest else any(each.is_on_target for each in made))

    def _can_confirm_limit(self) -> bool:
        teacher = self._evaluator.teacher
        reason = too_few_images(self._max_drop or 0, teacher.dense_score.correct)
        self._run.log.note(
            f"{len(teacher.selection.labels):,} validation images are enough to confirm a --max-drop of "
            f"{math.ceil(100 * teacher.least_bound) / 100:.2f} or more, at 90% confidence."
            + (f" {reason}" if reason else "")
        )
        return not reason

    def _make_floor(self) -> None:
        """Finetunes the model at the smallest image size that suits the target, if there is one."""
        sizes, wanted, limit = self._sizes, self._target.speedup, self._max_drop
        if self._run.config.profile:
            size = next(iter(sizes.sizes), None)
        elif wanted:
            most = MAX_SIZE_POINTS if limit is None else min(limit, MAX_SIZE_POINTS)
            size = sizes.smallest(lambda _: most, OVER_TARGET * wanted)
        else:
            size = sizes.smallest(self._most_points, None)
        if size := size or self._sizes.own:
            ahead = max(self._run.pacer.steps_left(0), 1)
            self._add_size(size, ahead)

    def _most_points(self, size: int) -> float:
        """Returns the points that the model at a size may lose. A fallback makes up for some more."""
        more = (
            affordable_points(self._sizes.speedup(size), self.steps.free) if self._run.config.fallback else 0
        )
        return (self._max_drop or 0) + more

    def _next_step(self, ahead: int) -> bool:
        """Makes the most promising of the `ahead` steps that there is time for, and tells if it has."""
        made, best = self.steps.figures, self.steps.best
        if not self._wants_fastest and self._owes_step and self._reach_target(ahead):
            return True
        if best and best.is_on_target:
            return self._finetune_further(best, 1)
        # With no model to fall back on, the last step is not staked on one that has failed once.
        may_retry = made and self._is_near_miss(made[-1]) and (best or ahead > 1)
        if may_retry and self._finetune_further(made[-1], ahead):
            return True
        goal = (
            next_pair_speedup(made, self.steps.free)
            if self._run.config.fallback
            else next_speedup(made, self.steps.free, self._max_drop or 0, self._evaluator.teacher.least_bound)
        )
        if goal and (self._step_back_in_size(goal, ahead) or self._step_toward(goal, ahead)):
            return True
        # A faster step that only its margin for chance has failed may yet pass, with the time that is left.
        unsure = [each for each in made if not each.passes and each.drop_points <= (self._max_drop or 0)]
        faster = [each for each in unsure if each.speedup > (best.speedup if best else self.steps.free)]
        last = min(faster, key=lambda each: (each.bound_points, -each.number), default=best)
        return bool(last and self._finetune_further(last, 1))

    def _reach_target(self, ahead: int) -> bool:
        """Makes the step for the user's limits. Tells whether its speed was in reach."""
        wanted = self._target.speedup or 0
        ceiling = self.cutter.ceiling(self._target)
        config = self._run.config
        if wanted > ceiling and self._shrink_further(wanted / ceiling, ahead):
            return True
        if wanted > max(ceiling, 1) and config.optimize:
            aim, self._wants_fastest = self._space.aim, True
            self._run.log.note(
                f"The target, {config.target}, is out of reach: the fastest plan is predicted to be "
                f"{aim.in_words(ceiling * aim.proxy_ratio)}. The run looks for the fastest accurate model."
            )
            return False
        self._add(self.cutter.cut(self._target), self._target_share(ahead), is_on_target=True)
        return True

    def _step_toward(self, goal: float, ahead: int) -> bool:
        """Makes a step of about this speed-up, unless it would be late, gain too little or be a repeat."""
        done = len(self.steps.figures)
        # No cut makes a student slower.
        if self._sizes.own and all(each.speedup >= goal for each in self.steps.floors):
            return False
        if done and not self._run.pacer.has_time(f"a cut after {done}", self._evaluator.budget.cut_seconds):
            return False
        ceiling, best = self.cutter.ceiling(Target(goal)), self.steps.best
        if goal > ceiling and self._shrink_further(goal / ceiling, ahead):
            return True
        goal = min(goal, ceiling / LEAST_GAIN)
        # A pair can gain from a slower small model, which passes fewer images on.
        beaten = best.speedup if best and not self._run.config.fallback else 1
        if goal < LEAST_GAIN * max(self.steps.free, beaten):
            return False
        outcome = self.cutter.cut(Target(goal), is_step=True)
        if is_new := not self.steps.count(outcome.candidate.plan):
            self._add(outcome, 1 / ahead, is_on_target=False)
        return is_new

    def _is_near_miss(self, step: Step) -> bool:
        """Tells whether a step failed by so little that more finetuning may save it, and has had none yet."""
        figure = step.bound_points if self._run.config.bounds_loss else step.drop_points
        is_near = figure - (1 - LEFT_SHARE) * step.drop_points <= (self._max_drop or 0)
        return is_near and not step.passes and self.steps.count(step.plan) == 1

    def _step_back_in_size(self, goal: float, ahead: int) -> bool:
        """Makes the next larger floor, if one that is faster than the goal has failed."""
        failed = [each.plan.image_size or 0 for each in self.steps.floors if each.speedup > goal]
        kept = [each.plan.image_size or 0 for each in self.steps.floors if each.speedup <= goal]
        low, high = max(failed, default=math.inf), min(kept, default=math.inf)
        if larger := [size for size in self._sizes.sizes if low < size < high]:
            self._add_size(min(larger), ahead)
        return bool(larger)

    def _shrink_further(self, gain: float, ahead: int) -> bool:
        """Makes the floor of the largest new size that is this much faster than the cuts' base."""
        base, sizes = self._evaluator.base_size, self._sizes
        made = {each.plan.image_size for each in self.steps.figures}
        smaller = (size for size in sizes.sizes if size < (base or math.inf) and size not in made)
        if size := next(
            (each for each in smaller if sizes.speedup(each) >= gain * sizes.speedup(base)), None
        ):
            self._add_size(size, ahead)
        return bool(size)

    def _repaired(self, found_by: str, plan: Plan) -> Outcome:
        with self._run.stage("compress"):
            return Outcome(self._evaluator.candidate(plan, in_float=True), found_by)

    def _add_size(self, size: int, ahead: int) -> None:
        """Makes the uncut model at an image size a step."""
        wanted, share, is_on_target = self._target.speedup, 1 / ahead, False
        if wanted and not self._wants_fastest and self._owes_step:
            is_fast = self._sizes.speedup(size) >= self._space.rules.trial_margin * wanted
            is_on_target = is_fast and self._target == Target(wanted)
            share = self._target_share(ahead) if is_on_target else FLOOR_SHARE
        self._add(Outcome(self._sizes.take(size), RESOLUTION), share, is_on_target)

    def _target_share(self, ahead: int) -> float:
        return TARGET_SHARE if ahead > 1 and self._max_drop is not None else 1.0

    def _finetune_further(self, step: Step, ahead: int) -> bool:
        """Makes a copy of a step the next one, after more finetuning. Only a time limit calls for that."""
        outcome = self.steps[step]
        if self._run.config.most_epochs < math.inf or matches_teacher(outcome.candidate, self._evaluator):
            return False
        if step.plan.widths:
            self.cutter.restart_at(step.plan.image_size)
        copy = replace(outcome.candidate, model=copy_module(outcome.candidate.model))
        self._add(replace(outcome, candidate=copy), 1 / ahead, step.is_on_target)
        return True

    def _add(self, outcome: Outcome, share: float, is_on_target: bool) -> None:
        start, earlier = outcome.candidate, self.steps.count(outcome.candidate.plan)
        name = FINETUNING + f" {earlier + 1}" * bool(earlier)
        if not self.steps.best:
            self._run.best_model = start.model, self._evaluator.workload.card.pruned(start.plan)
        finetuned = finetune(start, self._evaluator, self._run, name, share, is_further=earlier > 0)
        self.steps.add(replace(outcome, candidate=finetuned), is_on_target)
