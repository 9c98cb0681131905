"""The final test: both models on the test split, which no choice has seen."""

from dataclasses import dataclass, replace

from torch.utils.data import Subset

from vitprune.artifacts.changes import Tested, find_changes
from vitprune.core.card import ModelCard
from vitprune.core.changes import Changes
from vitprune.core.intervals import discordant, drop_interval, images_to_tell
from vitprune.core.plan import Plan
from vitprune.core.progress import SILENT, Progress
from vitprune.core.recall import Recalls
from vitprune.core.result import Estimate
from vitprune.inputs.images import ImageSet
from vitprune.pruning.batches import run_over
from vitprune.pruning.metrics import Reference, Score
from vitprune.runtimes.base import Engine
from vitprune.workload import Workload

# A backbone's outputs on all the test images would not fit in memory.
BACKBONE_PART = 64


@dataclass(frozen=True)
class Comparison:
    """Both models' scores, the points lost, the images that changed most, and the dense outputs."""

    dense: Score
    pruned: Score
    drop_points: Estimate
    changes: Changes | None
    recalls: Recalls | None
    reference: Reference

    def images_needed(self, limit: float | None) -> int | None:
        """About how many images would settle the limit, if these do not."""
        if limit is None or not self.drop_points.low <= limit < self.drop_points.high:
            return None
        marks = self.dense.correct, self.pruned.correct
        counts = discordant(*marks) if marks[0].dtype == bool else None
        return images_to_tell(self.drop_points, limit, len(self.dense.divergences), counts)


def compare(dense: Engine, pruned: Engine, plan: Plan, workload: Workload, progress: Progress) -> Comparison:
    images, resized, everything = workload.test, workload.test.at(plan.image_size), range(len(workload.test))
    step = BACKBONE_PART if workload.is_backbone else len(everything)
    dense_batch, batch = workload.scoring_batch(False), workload.scoring_batch(plan.is_quantized)
    task = workload.task
    parts, bars = [], SILENT if workload.is_backbone else progress
    for start in progress.track("Testing both models", everything[::step]):
        part = everything[start : start + step]
        dense_outputs, labels = run_over(
            dense, Subset(images, part), "cpu", bars, "Testing the dense model", dense_batch
        )
        outputs = task.canonical(
            run_over(pruned, Subset(resized, part), "cpu", bars, "Testing the delivered model", batch)[0]
        )
        reference = Reference(task.canonical(dense_outputs), labels, task=task)
        parts.append([reference.score(each) for each in (reference.dense_logits, outputs)])
    scores = [Score.joined(each) for each in zip(*parts, strict=True)]
    changes = None
    if (
        isinstance(workload.card, ModelCard)
        and isinstance(images, ImageSet)
        and isinstance(resized, ImageSet)
    ):
        is_classifier = workload.card.task == "classify"
        changes = find_changes(
            Tested(dense, images, scores[0]),
            Tested(pruned, resized, scores[1]),
            reference.answers.tolist() if is_classifier else [],
            workload.card.labels if is_classifier else (),
        )
    if workload.metric:
        reference = replace(reference, metric=workload.metric)
        scores = [reference.score(each) for each in (reference.dense_logits, outputs)]
    drop = (
        reference.metric_drop(outputs)
        if workload.metric
        else drop_interval(scores[0].correct, scores[1].correct)
    )
    return Comparison(scores[0], scores[1], drop, changes, reference.recalls(outputs), reference)
