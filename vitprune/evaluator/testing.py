"""The final test: both models on the test split, which no choice has seen."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor
from torch.utils.data import Subset

from vitprune.core.card import ModelCard
from vitprune.core.changes import Changes
from vitprune.core.intervals import discordant, drop_interval, images_to_tell
from vitprune.core.progress import SILENT, Progress
from vitprune.core.recall import Recalls
from vitprune.core.result import Estimate
from vitprune.data.images import ImageSet
from vitprune.evaluator.changes import Tested, find_changes
from vitprune.pruning.batches import run_over
from vitprune.pruning.metrics import Reference, Score
from vitprune.runtimes.base import Engine
from vitprune.workload import Workload

# The outputs of a backbone, or of a classifier with many classes, are scored a part at a time.
BACKBONE_PART, MAX_OUTPUTS = 64, 4_000_000


@dataclass(frozen=True)
class Comparison:
    """Both models' scores, the points lost, what changed most, and the best baseline's accuracy.

    `dense_marks` has the dense model's mark on each image, whatever the run's metric.
    """

    dense: Score
    pruned: Score
    drop_points: Estimate
    changes: Changes | None
    recalls: Recalls | None
    baseline_accuracy: float | None
    dense_marks: Score

    def images_needed(self, limit: float | None) -> int | None:
        """About how many images would settle the limit, if these do not."""
        if limit is None or not self.drop_points.low <= limit < self.drop_points.high:
            return None
        marks = self.dense.correct, self.pruned.correct
        counts = discordant(*marks) if marks[0].dtype == bool else None
        return images_to_tell(self.drop_points, limit, len(self.dense.divergences), counts)


class Model(NamedTuple):
    """An engine, its name in a progress bar, and the size and the batch of the images that it takes."""

    engine: Engine
    name: str
    image_size: int | None
    batch_size: int


def compare(
    dense: Model, pruned: Model, baseline: Model | None, workload: Workload, progress: Progress
) -> Comparison:
    """Scores the models on the test images. An engine that stands for several of them runs only once."""
    models, task, card = list(filter(None, (dense, pruned, baseline))), workload.task, workload.card
    everything, step = range(len(workload.test)), _part_size(workload)
    parts, answers, bars = [], [], SILENT if step < len(everything) else progress

    def run(model: Model, part: range) -> tuple[Tensor, Tensor]:
        images, title = Subset(workload.test.at(model.image_size), part), f"Testing {model.name}"
        outputs, labels = run_over(model.engine, images, "cpu", bars, title, model.batch_size)
        return task.canonical(outputs), labels

    for start in progress.track("Testing both models", everything[::step]):
        part, results = everything[start : start + step], dict[Engine, tuple[Tensor, Tensor]]()
        for model in models:
            results[model.engine] = results.get(model.engine) or run(model, part)
        outputs, labels = zip(*(results[model.engine] for model in models), strict=True)
        reference = Reference(outputs[0], labels[0], task=task)
        parts.append([reference.score(each) for each in outputs])
        answers += reference.answers.tolist() if card.task == "classify" else []
    scores = [Score.joined(each) for each in zip(*parts, strict=True)]
    marks, changes = scores[0], _changes(dense, pruned, scores, answers, workload)
    recalls = (
        Recalls.of(answers, scores[0].correct, scores[1].correct) if answers and min(answers) >= 0 else None
    )
    if workload.metric:
        reference = replace(reference, metric=workload.metric)
        scores, drop = [reference.score(each) for each in outputs], reference.metric_drop(outputs[1])
    else:
        drop = drop_interval(scores[0].correct, scores[1].correct)
    return Comparison(
        scores[0], scores[1], drop, changes, recalls, scores[2].accuracy if baseline else None, marks
    )


def _part_size(workload: Workload) -> int:
    """A metric, and a score that is scaled by the outputs' spread, need all the images at once."""
    if workload.is_backbone:
        return BACKBONE_PART
    if workload.metric or workload.card.task != "classify":
        return len(workload.test)
    batch = workload.scoring_batch(False)
    return batch * max(MAX_OUTPUTS // max(len(workload.card.class_ids), 1) // batch, 1)


def _changes(
    dense: Model, pruned: Model, scores: list[Score], answers: list[int], workload: Workload
) -> Changes | None:
    card, images = workload.card, workload.test
    if not (isinstance(card, ModelCard) and isinstance(images, ImageSet)):
        return None
    return find_changes(
        Tested(dense.engine, images, scores[0], dense.batch_size),
        Tested(pruned.engine, images.at(pruned.image_size), scores[1], pruned.batch_size),
        answers,
        card.labels if answers else (),
    )
