"""Compress: distillation from the dense model's soft labels and from features at aligned channels."""

from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from vitprune.core.errors import InputError
from vitprune.core.plan import Plan
from vitprune.core.progress import Progress
from vitprune.core.result import Recovery
from vitprune.core.storage import to_json
from vitprune.outputs.journal import Journal, Tensors
from vitprune.pruning import metrics
from vitprune.pruning.distil import DistilOptions, Lessons, Shelf, distil
from vitprune.pruning.head import fit_heads
from vitprune.pruning.score import Reference, Score, first, run_over
from vitprune.pruning.width.layers import as_logits, as_rows, marked
from vitprune.pruning.width.narrow import Side, kept_channels
from vitprune.pruning.width.pupil import Pupil
from vitprune.runtimes.runners import Runner
from vitprune.stages.joint.cutter import Cutter
from vitprune.stages.joint.effort import JointEffort
from vitprune.stages.joint.load import JointWorkload
from vitprune.stages.recovery import LABELS_TRAIN_ALL, Candidate

# The layers whose inputs are aligned, by how far through the model they lie.
TAP_DEPTHS = (0.5, 0.75, 1.0)
# A narrowed CNN has far more to relearn than a ViT, and its BatchNorm makes long steps safe.
PLAIN_MODEL_RATE = 1e-2
TABLE_BATCH_SIZE = 128


class JointTeacher:
    """Making one fits the dense model's head, if the workload needs that."""

    def __init__(
        self,
        workload: JointWorkload,
        effort: JointEffort,
        cutter: Cutter,
        progress: Progress,
        journal: Journal,
    ) -> None:
        self._workload, self._effort, self._cutter = workload, effort, cutter
        self._progress, self._journal = progress, journal
        calls = cutter.calls(Plan())
        names, layers = list(calls), marked(workload.dense)
        depths = TAP_DEPTHS[-1:] if cutter.is_vit else TAP_DEPTHS
        taps = dict.fromkeys(names[round(depth * (len(names) - 1))] for depth in depths)
        self._tap_widths = {
            name: as_rows(layers[name], torch.empty(calls[name].inputs)).shape[2] for name in taps
        }
        self._needs_head = bool(workload.images and workload.images.needs_head)
        if self._needs_head:
            self._fit_head(layers[names[-1]])
        selection = first(workload.selection, effort.selection_inputs)
        dense = Pupil(workload.dense, ())
        self.selection = Reference(
            *run_over(dense, selection, workload.device, progress, "Scoring the dense model")
        )
        self.dense_score = metrics.score(self.selection, self.selection.dense_logits, workload.metric)

    def score(self, model: Runner, plan: Plan, count: int | None = None) -> Score:
        """On the first `count` selection inputs. A metric gets all, as a few may lack a rare class."""
        count = None if self._workload.metric else count
        reference = Reference(self.selection.dense_logits[:count], self.selection.labels[:count])
        inputs = first(self._workload.selection.at(plan.image_size), len(reference.labels))
        if isinstance(model, nn.Module):
            outputs = run_over(model, inputs, self._workload.device)[0]
        else:
            # An int8 linear layer takes its range from the whole batch, so the batch is the deployment's.
            outputs = run_over(model, inputs, "cpu", batch_size=self._workload.deployment.batch_size)[0]
        return metrics.score(reference, as_logits(outputs), self._workload.metric)

    def prepare(self) -> None:
        """Reads the dense model's outputs now, which the first finetuning would else spend its time on."""
        _ = self._read

    def repair(self, plan: Plan) -> Candidate:
        model = self._cutter.build(plan, self._effort.repair_inputs, quick=False)
        return Candidate(plan, model, self.score(model, plan), 0.0)

    def finetune(self, repaired: Candidate, options: DistilOptions) -> Candidate:
        """Trains the candidate's model in place, in float."""
        plan, score, epochs = repaired.plan, repaired.score, 0.0
        if options.epochs:
            lessons, scales = self._lessons(plan)
            pupil = Pupil(repaired.model, list(self._tap_widths), scales, learns_all=not self._cutter.is_vit)
            key = f"finetuning {to_json(plan)}"
            shelf = Shelf(partial(self._journal.recall, key), partial(self._journal.keep, key))
            judge = partial(self.score, plan=plan)
            score, epochs = distil(pupil, lessons, judge, score, self._tuned(options), self._progress, shelf)
        recovery = Recovery(self.dense_score.accuracy, None, repaired.score.accuracy, score.accuracy, epochs)
        return replace(repaired, score=score, recovery=recovery)

    def _tuned(self, options: DistilOptions) -> DistilOptions:
        if not self._cutter.is_vit:
            options = replace(options, relative_rate=PLAIN_MODEL_RATE)
        if self._workload.batch(1).ndim == 2:
            options = replace(options, batch_size=TABLE_BATCH_SIZE)
        last_look = 0.5 * len(self.selection.labels) * self._effort.input_seconds
        return replace(options, deadline=options.deadline.less(last_look))

    def _lessons(self, plan: Plan) -> tuple[Lessons, Tensor]:
        """With the factor that gives each tap's features a like spread."""
        read, kept = self._read, kept_channels(self._cutter.cuts(plan))
        taps = zip(
            self._tap_widths, read["features"].split(list(self._tap_widths.values()), dim=1), strict=True
        )
        # A depthwise convolution has only its outputs in a group, and reads the same channels.
        sides: dict[str, Side] = {
            name: "out" if getattr(layer, "groups", 1) > 1 else "in"
            for name, layer in marked(self._workload.dense).items()
        }
        parts = [each[:, kept.get((name, sides[name]), slice(None))] for name, each in taps]
        spreads = [each.var(dim=0, correction=0).sum().sqrt().expand(each.shape[1]) for each in parts]
        scales, logits = 1 / torch.cat(spreads).clamp(min=1e-6), read["logits"]
        # Labels that leave out some of the head's classes would teach the model never to pick those.
        covers_head = set(read["labels"].tolist()) == set(range(logits.shape[1]))
        if covers_head and self._needs_head:
            self._progress.note(LABELS_TRAIN_ALL)
        inputs = first(self._workload.calibration.at(plan.image_size), len(logits))
        labels = read["labels"] if covers_head else None
        return Lessons(inputs, torch.cat(parts, dim=1) * scales, logits, labels), scales

    @cached_property
    def _read(self) -> Tensors:
        def read() -> Tensors:
            pupil, workload = Pupil(self._workload.dense, list(self._tap_widths)), self._workload
            both, labels = run_over(
                lambda batch: torch.cat(pupil.features_and_logits(batch), dim=1),
                first(workload.calibration, self._effort.lesson_inputs),
                workload.device,
                self._progress,
                "Reading the dense features",
            )
            features, logits = both.tensor_split([sum(self._tap_widths.values())], dim=1)
            return {"features": features, "logits": logits, "labels": labels}

        return self._journal.once("features", read)

    @torch.no_grad()
    def _fit_head(self, head: nn.Module) -> None:
        if not isinstance(head, nn.Linear) or head is not self._workload.dense.get_classifier():  # type: ignore[operator]
            raise InputError(
                "This model's head is not one linear layer, so none can be fitted. Finetune it first."
            )
        self._progress.note(f"The model has no head for these {head.out_features} classes, so one is fitted.")
        features = self._read["features"][:, -head.in_features :]
        fit_heads([head], features, self._read["labels"])
        self._read["logits"] = head(features.to(head.weight)).cpu()
