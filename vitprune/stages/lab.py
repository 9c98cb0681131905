"""The instruments that measure plans on one workload, each made when it is first needed."""

import hashlib
from dataclasses import replace
from functools import cached_property, partial

import torch

from vitprune.core.plan import Floats, Plan
from vitprune.core.profile import LatencyTable, Origin, Profile, Sample
from vitprune.core.progress import Deadline, Progress
from vitprune.outputs.journal import Journal, Tensors
from vitprune.outputs.shared_study import SharedStudy
from vitprune.pruning.judge import Judge
from vitprune.pruning.precision import rounding
from vitprune.pruning.score import Score, size
from vitprune.pruning.site_scores import learn_site_scores
from vitprune.stages.effort import Effort
from vitprune.stages.elsewhere import TableStopwatch
from vitprune.stages.latency import Stopwatch
from vitprune.stages.load import Workload
from vitprune.stages.recovery import Teacher
from vitprune.stages.sanity import check_dense
from vitprune.stages.workshop import quick_images


class Lab:
    """Given another device's `table`, it predicts every plan's speed from that, and times none."""

    def __init__(
        self,
        workload: Workload,
        effort: Effort,
        progress: Progress,
        journal: Journal | None = None,
        table: LatencyTable | None = None,
    ) -> None:
        self._journal, self._table = journal or Journal(), table
        self.workload, self.effort, self._progress = workload, effort, progress
        self._quick_images = quick_images(workload, effort, None)
        self.recovery = "quick repair on {} images, scored on {}".format(*map(size, self._quick_images))
        self.scores: dict[Plan, Score] = {}
        self.study: SharedStudy | None = None
        self._remembered: dict[Plan, Sample] = {}
        self._rounding = partial(rounding, workload.surgeon.device, effort.bfloat16)

    @cached_property
    def stopwatch(self) -> Stopwatch:
        if self._table:
            return TableStopwatch(self.workload, self.effort.timing_seconds, self._progress, self._table)
        return Stopwatch(self.workload, self.effort.timing_seconds, self._progress, self._journal)

    @cached_property
    def teacher(self) -> Teacher:
        return Teacher(self.workload, self.effort, self._progress, self._journal)

    @cached_property
    def judge(self) -> Judge:
        return self.teacher.workshop.judge()

    def score(self, plan: Plan, rival: Score | None = None) -> Score | None:
        """A real evaluation, made only once. It is given up if the plan is clearly worse than `rival`."""

        def evaluate() -> Tensors:
            score = self.teacher.workshop.evaluate(plan, rival)
            return score.as_tensors() if score else {}

        key, given_up = f"evaluation {plan}", f"hopeless {plan} against {rival and rival.logit_error}"
        if plan not in self.scores and self._journal.recall(given_up) is None:
            if (tensors := self._journal.recall(key)) is None:
                tensors = evaluate()
                self._journal.keep(key if tensors else given_up, tensors)
            if tensors:
                self.scores[plan] = Score.from_tensors(tensors)
        return self.scores.get(plan)

    @cached_property
    def images_id(self) -> str:
        digest = hashlib.sha256()
        for images in self._quick_images:
            for index in range(size(images)):
                pixels, label = images[index]
                digest.update(pixels.detach().cpu().numpy().tobytes() + f"{label},".encode())
        return digest.hexdigest()[:16]

    def check_labels(self) -> None:
        if self.workload.has_own_classes:
            check_dense(self.workload, self.teacher.selection)

    def remember(self, profile: Profile) -> None:
        """Takes over the samples that it would only measure again."""
        if profile.images == self.images_id:
            alike = (each for each in profile.samples if each.recovery == self.recovery)
            self._remembered = {each.plan: each for each in alike if each.logit_error is not None}

    def adopt(self, sample: Sample) -> None:
        """Takes over another worker's evaluation."""
        self._remembered[sample.plan] = sample

    def sample(self, plan: Plan, origin: Origin) -> Sample:
        if plan in self._remembered:
            return replace(self._remembered[plan], origin=origin)
        score = self.score(plan)
        assert score is not None
        fingerprint = self.workload.fingerprint
        return Sample(
            plan, score.accuracy, score.divergence, origin, self.recovery, fingerprint, score.logit_error
        )

    def site_scores(self, attention: int, gelu: int, seed: int, deadline: Deadline) -> Floats:
        def learn() -> Tensors:
            tokens, answers = self.judge.calibration_trace[0], self.judge.calibration.answers
            surgeon, stand_ins = self.workload.surgeon, self.teacher.stand_ins
            with self._rounding():
                scores = learn_site_scores(
                    surgeon, stand_ins, tokens, answers, (attention, gelu), seed, self._progress, deadline
                )
            return {"scores": torch.from_numpy(scores)}

        return self._journal.once(f"sites {attention} {gelu} {seed}", learn)["scores"].numpy()
