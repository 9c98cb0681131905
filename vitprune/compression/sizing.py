"""The choice of the image size, which comes before any cut and is judged after a short finetuning."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from scipy import stats

from vitprune.compression.recovery import finetune
from vitprune.compression.space import SearchSpace
from vitprune.compression.steps import judge
from vitprune.core.intervals import drop_interval
from vitprune.core.plan import Plan
from vitprune.core.result import Recovery
from vitprune.core.sequence import RISK
from vitprune.evaluator.evaluator import Candidate, Evaluator
from vitprune.pruning.metrics import Score
from vitprune.run import Run

# A trial takes this share of the time left, and at most this many epochs.
TRIAL_SHARE, TRIAL_EPOCHS = 0.02, 1.5
# A whole finetuning leaves about this share of the points that a model loses after its trial.
LEFT_SHARE = 0.25


class Sizes:
    """Tries image sizes, and keeps the model of each trial for its later finetuning.

    Attributes:
        own: The user's own size, if the model is a student. That is distilled before any cut, at any size.
        sizes: The sizes on offer, the largest first: any `own` size, and then the `smaller` ones.
        plan_at: Gives the uncut model's plan at a size.
    """

    def __init__(
        self,
        smaller: Sequence[int],
        plan_at: Callable[[int | None], Plan],
        space: SearchSpace,
        evaluator: Evaluator,
        run: Run,
    ) -> None:
        workload = evaluator.workload
        self.own = min(workload.card.input_shape[1:]) if workload.teacher else None
        self.sizes, self.plan_at = list(filter(None, (self.own, *smaller))), plan_at
        self._space, self._evaluator, self._run = space, evaluator, run
        self._tried: dict[int, Candidate] = {}

    def smallest(self, max_drop: Callable[[int], float], most_speedup: float | None) -> int | None:
        """Returns the smallest size that is likely to keep its limit and is not too fast, by bisection."""

        def is_too_small(size: int) -> bool:
            if not self._may_keep(size, max_drop(size)):
                return True
            return bool(most_speedup and self.speedup(size) > most_speedup)

        # A student needs its own size in any case, so that is not tried.
        count = bisect_left(self.sizes, True, lo=bool(self.own), key=is_too_small)
        # The size above the chosen one may yet be stepped back to.
        needed = {*self.sizes[:count][-2:], *self.confirmed()}
        self._tried = {size: each for size, each in self._tried.items() if size in needed}
        return self.sizes[count - 1] if count else None

    def confirmed(self) -> list[int]:
        """Returns the sizes, the smallest first, whose trial model keeps the limits at 90% confidence."""
        config = self._run.config
        tried = sorted(self._tried.items()) if config.bounds_loss else ()
        return [size for size, each in tried if judge(each.score, self._evaluator, config)[-1]]

    def speedup(self, size: int | None) -> float:
        """Returns the measured speed-up over the dense float model."""
        with self._run.stage("search"):
            return self._space.deployed_speedup(self.plan_at(size), self._evaluator)

    def take(self, size: int) -> Candidate:
        """Returns the model at a size, with any finetuning that its trial gave it."""
        evaluator, plan = self._evaluator, self.plan_at(size)
        if size in self._tried:
            return self._tried.pop(size)
        evaluator.restart_from(None)
        with self._run.stage("compress"):
            if not (self._run.config.most_epochs or self.own):
                return evaluator.candidate(plan, in_float=True)
            # The first few steps of a finetuning do more than the repair would.
            resized = evaluator.workload.pruner.prune(plan.in_float)
            if self.own and size != self.own:
                evaluator.teacher.fit_student_head(resized)
            model = evaluator.scored(resized, plan, in_float=True)
        dense_accuracy = evaluator.teacher.dense_score.accuracy
        return replace(model, recovery=Recovery(dense_accuracy, None, model.score.accuracy, None, 0.0))

    def _may_keep(self, size: int, max_drop: float) -> bool:
        """Tells whether a size is likely to keep the limit, after a short finetuning if it needs one."""
        evaluator, run, tried = self._evaluator, self._run, self.take(size)
        # So short a finetuning does not improve on a student's fitted head.
        if self._expected_drop(tried.score) > max_drop and not self.own:
            tried = finetune(tried, evaluator, run, "trial", TRIAL_SHARE, TRIAL_EPOCHS, is_step=False)
        self._tried[size], score = tried, tried.score
        drop = evaluator.teacher.dense_score.accuracy - score.accuracy
        epochs = tried.recovery.epochs if tried.recovery else 0
        change = f"{'gains' if drop < 0 else 'loses'} a measured {abs(drop):.1f} points"
        run.log.note(
            f"At {size} px the {'student' if self.own else 'model'} {change} on "
            f"{len(score.divergences):,} validation images, "
            + (f"after a trial finetuning of {epochs:.1f} epochs." if epochs else "before any finetuning.")
        )
        return self._expected_drop(score) <= max_drop or self._ties_own_size(score)

    def _ties_own_size(self, score: Score) -> bool:
        """Tells whether a student is as accurate as at the user's own size, for all that the images show.

        What it loses at both sizes is for the finetuning to regain, and that is quicker at the smaller one.
        """
        if not self.own:
            return False
        own = self._tried[self.own] = self.take(self.own)
        return drop_interval(own.score.correct, score.correct).low <= 0

    def _expected_drop(self, score: Score) -> float:
        """Forecasts the figure that a model's step would be judged by, after a whole finetuning."""
        dense = self._evaluator.teacher.dense_score
        drop = dense.accuracy - score.accuracy
        if not self._run.config.bounds_loss:
            return LEFT_SHARE * drop
        # The margin for chance follows from how many answers change, be they lost or gained.
        changed = LEFT_SHARE * np.square(dense.correct.astype(float) - score.correct).mean()
        margin = 100 * stats.norm.ppf(1 - RISK) * math.sqrt(changed / len(score.correct))
        # Even a model that changes no answer has a margin, which on few images is most of the limit.
        return LEFT_SHARE * drop + math.hypot(margin, self._evaluator.teacher.least_bound)
