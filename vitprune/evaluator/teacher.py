"""The teacher: the dense model's outputs, which are computed once and serve to score and to distil."""

from functools import cached_property, partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from vitprune.core.errors import InputError
from vitprune.core.plan import Plan
from vitprune.core.sequence import worst_case_drop
from vitprune.evaluator.worker import Worker
from vitprune.pruning.batches import first, run_over
from vitprune.pruning.head import fit_heads
from vitprune.pruning.layers import as_rows, marked, trace_calls
from vitprune.pruning.metrics import Reference, Score
from vitprune.pruning.recipes.quick import HeadLogits, TeacherOutputs
from vitprune.pruning.student import Student, as_student
from vitprune.pruning.width.channels import Kept
from vitprune.runtimes.base import Engine
from vitprune.store.journal import Journal, Tensors

# The relative depths of the layers whose inputs are distilled. A transformer has only the last.
TAP_DEPTHS = (0.5, 0.75, 1.0)
MAX_STORED_CLASSES = 200
LABELS_TRAIN_ALL = (
    "Finetuning trains every block on the labels, while the dense model had only its head fitted. "
    "The points lost include what that gains."
)


class Teacher:
    """The dense model as a reference. The constructor fits any head that is new: its own, or a student's."""

    def __init__(self, worker: Worker, journal: Journal) -> None:
        self.worker = worker
        self._workload = workload = worker.workload.original
        self._journal, self._progress = journal, worker.progress
        self._has_taught = False
        if workload.needs_head:
            self._fit_head()
        if worker.workload.teacher:
            self.fit_student_head()
        count = worker.budget.selection_images
        scored = worker.selection_outputs(workload.dense, None, count, "Scoring the dense model")
        self.selection = Reference(*scored, workload.metric, workload.task)
        self.dense_score = self.selection.score(self.selection.dense_logits)

    @property
    def least_bound(self) -> float:
        """The points that a model with the dense model's answers may lose, for all that the images show."""
        correct = self.dense_score.correct
        return 0.0 if self._workload.metric else worst_case_drop(correct, correct)

    @property
    def seconds_to_read(self) -> float:
        """The forecast time of the outputs that any finetuning needs, or 0 once they are stored."""
        budget = self.worker.budget
        images = min(budget.training_images, len(self._workload.calibration))
        is_read = "_outputs" in vars(self) or self._journal.has("teacher")
        return 0.0 if is_read else images * budget.image_seconds

    def score(
        self,
        model: nn.Module | Engine,
        image_size: int | None = None,
        count: int | None = None,
        is_quantized: bool = True,
        reference: Reference | None = None,
    ) -> Score:
        """The score on the selection images, or on the first `count`, against any other `reference`."""
        reference = (reference or self.selection).first(count)
        return reference.score(self.outputs(model, image_size, len(reference.labels), is_quantized))

    def outputs(
        self,
        model: nn.Module | Engine,
        image_size: int | None = None,
        count: int | None = None,
        is_quantized: bool = True,
    ) -> Tensor:
        """Returns a model's canonical outputs on the selection images, or on the first `count`."""
        workload, count = self._workload, count or len(self.selection.labels)
        if isinstance(model, nn.Module):
            return self.worker.selection_outputs(model, image_size, count)[0]
        images = first(workload.selection.at(image_size), count)
        outputs = run_over(model, images, "cpu", batch_size=workload.scoring_batch(is_quantized))[0]
        return workload.task.canonical(outputs)

    def fit_student_head(self, resized: nn.Module | None = None) -> None:
        """Fits the head of the student, or of a copy at another image size, on the calibration images."""
        self.worker.fit_student_head(self._logits(self._outputs)[:], resized)

    def targets(self, kept: Kept) -> TeacherOutputs:
        """The targets for a student with these channels."""
        workload, outputs = self._workload, self._all_outputs
        if workload.is_backbone:
            return TeacherOutputs(outputs["features"], None, None)
        task, labels = workload.task, outputs["labels"]
        if isinstance(logits := self._logits(outputs), Tensor):
            logits = task.canonical(logits)
            task = task.scaled_to(logits)
        uses_labels = task.can_train_on(labels, self.selection.dense_logits.shape[1])
        if uses_labels and workload.needs_head and not self._has_taught:
            self._progress.note(LABELS_TRAIN_ALL)
        self._has_taught = True
        # A pretrained student has channels of its own, and gets all the features through a link.
        layers, channels, kept = marked(workload.dense), [], {} if self.worker.workload.teacher else kept
        columns = torch.arange(outputs["features"].shape[1]).split(list(self._taps.values()))
        for name, own in zip(self._taps, columns, strict=True):
            # A depthwise convolution has only its outputs in a group, and reads the same channels.
            is_depthwise = getattr(layers.get(name), "groups", 1) > 1
            channels.append(own[kept.get((name, "out" if is_depthwise else "in"), slice(None))])
        parts = [outputs["features"][:, each] for each in channels]
        # Each tap's features get the same variance. A transformer's student has one tap, and no scales.
        spreads = torch.cat(
            [each.var(dim=0, correction=0).sum().sqrt().expand(each.shape[1]) for each in parts]
        )
        scales = torch.ones(()) if workload.layout else 1 / spreads.clamp(min=1e-6)
        features = torch.cat(parts, dim=1) * scales
        return TeacherOutputs(
            features=features,
            logits=logits,
            labels=labels if uses_labels else None,
            taps=tuple(self._taps),
            scales=scales,
            task=task,
        )

    def _logits(self, outputs: Tensors) -> Tensor | HeadLogits:
        """Returns the stored logits, or those that a head of many classes gives for the stored features."""
        head = self._wide_head
        return HeadLogits(head, outputs["features"][:, -head.in_features :]) if head else outputs["logits"]

    @cached_property
    def _taps(self) -> dict[str, int]:
        """The input channels of each layer whose inputs are distilled."""
        workload = self._workload
        if workload.layout:
            heads: list[Any] = workload.heads
            if heads:
                return {heads[0].dense_name: heads[0].in_features}
            # Without a head, the features are the outputs.
            return {"": workload.dense(workload.batch(1))[0].numel()}
        calls, layers = trace_calls(workload.pruner.view(Plan()), workload.batch(1)), marked(workload.dense)
        names = [list(calls)[round(depth * (len(calls) - 1))] for depth in TAP_DEPTHS]
        return {name: as_rows(layers[name], torch.empty(calls[name].inputs)).shape[2] for name in names}

    @cached_property
    @torch.no_grad()
    def _wide_head(self) -> nn.Linear | None:
        """A classifier's head, if it has many classes, and alone gives the logits from the last tap."""
        workload = self._workload
        if workload.card.task != "classify" or len(workload.card.class_ids) <= MAX_STORED_CLASSES:
            return None
        head = workload.heads[0]
        if not isinstance(head, nn.Linear) or getattr(head, "dense_name", "") != list(self._taps)[-1]:
            return None
        features, logits = as_student(workload.dense, list(self._taps)).features_and_logits(workload.batch(2))
        own = head(features[:, -head.in_features :])
        return (
            head
            if logits is not None and own.shape == logits.shape and own.allclose(logits, atol=1e-3)
            else None
        )

    @cached_property
    def _outputs(self) -> Tensors:
        return self._journal.once("teacher", partial(self._read, 0))

    @cached_property
    def _all_outputs(self) -> Tensors:
        """The outputs for each view in turn of the calibration images and then the unlabelled ones."""
        parts = range(1 + bool(self._workload.unlabelled))
        read = [self._outputs]
        for view, part in list(product(range(self.worker.budget.views), parts))[1:]:
            key = "teacher" + " unlabelled" * part + f" view {view}" * bool(view)
            read.append(self._journal.once(key, partial(self._read, part, view)))
        names = [name for name in read[0] if name != "labels"]
        return read[0] | {name: torch.cat([each[name] for each in read]) for name in names}

    def _read(self, part: int, view: int = 0) -> Tensors:
        student = as_student(self._workload.dense, list(self._taps))
        joined, labels = self.worker.training_outputs(
            partial(_joined_outputs, student, not self._wide_head), part, view
        )
        if self._workload.is_backbone:
            return {"features": joined}
        features, logits = joined.tensor_split([sum(self._taps.values())], dim=1)
        return {"features": features, "logits": logits, "labels": labels}

    @torch.no_grad()
    def _fit_head(self) -> None:
        heads = self._workload.heads
        if not (
            isinstance(heads[0], nn.Linear) and getattr(heads[0], "dense_name", "") == list(self._taps)[-1]
        ):
            raise InputError(
                "This model's head is not one linear layer, so none can be fitted. Finetune it first."
            )
        features = self._outputs["features"][:, -heads[0].in_features :]
        fit_heads(heads, features, self._outputs["labels"])
        if not self._wide_head:
            self._outputs["logits"] = heads[0](features.to(heads[0].weight)).cpu()
        self.worker.load_heads(heads)


def _joined_outputs(student: Student, with_logits: bool, images: Tensor) -> Tensor:
    features, logits = student.features_and_logits(images)
    if logits is None or not with_logits:
        return features
    return torch.cat([features, logits.reshape(len(logits), -1)], dim=1)
