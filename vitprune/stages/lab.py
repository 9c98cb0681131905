"""The instruments that measure plans on one workload, each made when it is first needed."""

from dataclasses import replace
from functools import cached_property
from typing import Literal

from vitprune.core.plan import Floats, Plan
from vitprune.core.profile import Sample
from vitprune.core.progress import Deadline, Progress
from vitprune.pruning.judge import Judge
from vitprune.pruning.score import first, size
from vitprune.pruning.site_scores import learn_site_scores
from vitprune.stages.effort import Effort
from vitprune.stages.latency import Stopwatch
from vitprune.stages.load import Workload
from vitprune.stages.recovery import Teacher


class Lab:
    def __init__(self, workload: Workload, effort: Effort, progress: Progress) -> None:
        self.workload, self.effort, self._progress = workload, effort, progress
        self._quick_images = (
            first(workload.calibration, effort.quick_repair_images),
            first(workload.selection, effort.quick_selection_images),
        )
        self.recovery = "quick repair on {} images, scored on {}".format(*map(size, self._quick_images))
        self._samples: dict[Plan, Sample] = {}

    @cached_property
    def stopwatch(self) -> Stopwatch:
        return Stopwatch(self.workload, self.effort.timing_seconds, self._progress)

    @cached_property
    def teacher(self) -> Teacher:
        return Teacher(self.workload, self.effort, self._progress)

    @cached_property
    def judge(self) -> Judge:
        return Judge(self.workload.surgeon, self.teacher.stand_ins, *self._quick_images)

    def sample(self, plan: Plan, origin: Literal["walk", "site", "search"]) -> Sample:
        """A real evaluation. A plan that is asked for again is not measured again."""
        if plan not in self._samples:
            score = self.judge.score(plan)
            recovery, fingerprint = self.recovery, self.workload.fingerprint
            self._samples[plan] = Sample(
                plan, score.accuracy, score.divergence, origin, recovery, fingerprint
            )
        return replace(self._samples[plan], origin=origin)

    def site_scores(self, attention: int, gelu: int, seed: int, deadline: Deadline) -> Floats:
        tokens, answers = self.judge.calibration_trace[0], self.judge.calibration.answers
        surgeon, stand_ins = self.workload.surgeon, self.teacher.stand_ins
        return learn_site_scores(
            surgeon, stand_ins, tokens, answers, (attention, gelu), seed, self._progress, deadline
        )
