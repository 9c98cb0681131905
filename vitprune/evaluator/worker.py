"""The jobs that run a model over many images. Under `torchrun`, each process takes its share of them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.data import ConcatDataset

from vitprune.core.budget import Budget
from vitprune.core.card import ModelCard
from vitprune.core.plan import Plan
from vitprune.core.progress import SILENT, Progress
from vitprune.data.images import ImageSet
from vitprune.pruning.autocast import autocast
from vitprune.pruning.batches import Cached, Images, first, run_over, size
from vitprune.pruning.blocks import Replacement
from vitprune.pruning.fuse import linear_from
from vitprune.pruning.layers import marked
from vitprune.pruning.metrics import Reference, Score
from vitprune.pruning.process_group import ProcessGroup, current_group
from vitprune.pruning.pruner import Pruner
from vitprune.pruning.recipes.paper import PaperRecipe, augmentation
from vitprune.pruning.recipes.quick import QuickRecipe, TeacherOutputs
from vitprune.pruning.recipes.views import View
from vitprune.pruning.repair.activations import ActivationCache, embed
from vitprune.pruning.repair.residual import dense_trace, fit_replacements, repair_stream
from vitprune.pruning.repair.ridge import Ridge
from vitprune.pruning.student import as_student, measure_batch_statistics
from vitprune.pruning.trainer import Checkpoint, Pace, Recipe, Trainer, TrainOptions, unpaced
from vitprune.pruning.width.channels import Kept
from vitprune.scale.torchrun import Replica, collective
from vitprune.workload import Workload

Function = Callable[[Tensor], Tensor]

# A smaller image size allows more images in the same time and memory, but none beyond this.
MAX_SCALED_IMAGES = 384
# The images that a pretrained student's BatchNorms are measured on, and those that its link is fitted on.
STATISTICS_IMAGES, LINK_IMAGES = 128, 1_024
LINK_STRENGTHS = (0.01, 0.1, 1.0)


def quick_images(workload: Workload, budget: Budget, image_size: int | None) -> tuple[Images, Images]:
    """The calibration and the selection images of the quick repair."""
    return (
        first(workload.calibration.at(image_size), budget.quick_repair_images),
        first(workload.selection.at(image_size), budget.quick_selection_images),
    )


class Worker(Replica):
    """Runs the jobs of one process.

    Attributes:
        base: The workload whose model the cuts are made from, and repaired toward.
        base_budget: The counts of images for those repairs.
    """

    def __init__(self, workload: Workload, budget: Budget, progress: Progress) -> None:
        super().__init__(workload, budget, progress)
        self.base, self.base_budget = workload, budget
        self._autocast = partial(autocast, workload.pruner.device, budget.bfloat16)
        self._caches: dict[ProcessGroup, ActivationCache] = {}
        parts = filter(None, (workload.calibration, workload.unlabelled))
        self._training_parts = [Cached(first(each, budget.training_images)) for each in parts]

    @property
    def _pruner(self) -> Pruner:
        return self.base.pruner

    @collective
    def restart_from(self, finetuned: nn.Module | None, image_size: int | None) -> None:
        """Makes a model that was finetuned at a smaller size the base, or the dense model again."""
        self.base, self.base_budget = self.workload, self.budget
        self._caches.clear()
        if finetuned and image_size:
            self.base = self.workload.restarted_from(finetuned.to(self._pruner.device), image_size)
            gain = math.prod(self.workload.card.input_shape[1:]) / image_size**2
            names = ("quick_repair_images", "quick_selection_images", "replacement_images", "repair_images")
            counts = {name: getattr(self.budget, name) for name in names}
            scaled: Any = {
                name: max(min(int(gain * each), MAX_SCALED_IMAGES), each) for name, each in counts.items()
            }
            self.base_budget = replace(self.budget, **scaled)

    @collective
    def training_outputs(self, function: Function, part: int = 0, view: int = 0) -> tuple[Tensor, Tensor]:
        """Returns the outputs on a view of the calibration images; for `part` 1, of the unlabelled ones."""
        offset = part * size(self._training_parts[0])
        with self._autocast():
            images = View(self._training_parts[part], view, offset)
            return self._run(function, images, "Storing your model's features")

    @collective
    def selection_outputs(
        self, function: Function, image_size: int | None, count: int, title: str = ""
    ) -> tuple[Tensor, Tensor]:
        outputs, labels = self._run(function, first(self.workload.selection.at(image_size), count), title)
        return self.workload.task.canonical(outputs), labels

    @collective
    def load_heads(self, heads: list[nn.Linear]) -> None:
        for own, fitted in zip(self.workload.original.heads, heads, strict=True):
            own.load_state_dict(fitted.state_dict())

    @collective
    def fit_student_head(self, dense_outputs: Tensor, resized: nn.Module | None = None) -> None:
        """Fits the head of the student, or of a `resized` copy, to the dense model's outputs.

        Where the dense head is linear, that is the link to its features with that head folded in.
        """
        student = self.workload
        model = student.dense if resized is None else resized.to(self._pruner.device)
        measure_batch_statistics(model, student.batch(STATISTICS_IMAGES).split(STATISTICS_IMAGES // 4))
        fitted = self._link(model, dense_outputs).state_dict()
        for head in student.heads:
            marked(model)[vars(head)["dense_name"]].load_state_dict(fitted)

    @collective
    def fit_replacements(self) -> list[Replacement]:
        with self._autocast():
            return fit_replacements(
                self._pruner, self._tokens(self.base_budget.replacement_images), self.progress
            )

    def activations(self) -> ActivationCache:
        """Inside a collective job the cache has this process's images, and outside one all of them."""
        if (group := current_group()) not in self._caches:
            images_at = partial(quick_images, self.base, self.base_budget)
            with self._autocast():
                self._caches[group] = ActivationCache(self._pruner, images_at, self.workload.metric)
        return self._caches[group]

    @collective
    def repair(self, model: nn.Module, plan: Plan, kept: Kept, quick: bool) -> None:
        def trace(image_size: int | None) -> Iterator[Tensor]:
            return dense_trace(self._pruner, self._tokens(self.base_budget.repair_images, image_size))

        with self._autocast():
            if quick:
                self.activations().repair(model, plan, kept)
            else:
                resized = trace(plan.image_size) if plan.image_size else None
                repair_stream(model, self._pruner, plan, kept, trace(None), resized, progress=self.progress)

    @collective
    def score_from_cache(self, model: nn.Module, plan: Plan) -> Score:
        with self._autocast():
            return self.activations().score(model, plan)

    @collective
    def screen(self, model: nn.Module, plan: Plan) -> float:
        with self._autocast():
            return self.activations().screen(model, plan)

    @collective
    def train(
        self,
        model: nn.Module,
        image_size: int | None,
        targets: TeacherOutputs | None,
        selection: Reference,
        before: Score,
        options: TrainOptions,
        *,
        checkpoint: Checkpoint = Checkpoint(),
        pace: Pace = unpaced,
    ) -> tuple[Score, float]:
        """The best score and the epochs trained. Without `targets`, it follows the paper's recipe."""

        def validate(student: nn.Module) -> Score:
            return selection.score(self.selection_outputs(student, image_size, len(selection.labels))[0])

        options = replace(options, bfloat16=self.budget.bfloat16)
        # Under a fitted head the blocks have the labels to learn, however near the teacher they are.
        error = math.inf if self.workload.needs_head else before.logit_error / (selection.logit_std or 1)
        recipe = (
            self._quick_recipe(model, image_size, targets, options, error)
            if targets
            else self._paper_recipe(model, image_size, options)
        )
        return Trainer(model, before, recipe, options, self.progress).train(validate, checkpoint, pace)

    def _quick_recipe(
        self,
        model: nn.Module,
        image_size: int | None,
        targets: TeacherOutputs,
        options: TrainOptions,
        relative_error: float,
    ) -> Recipe:
        # A model for a smaller size takes that size too, whether or not it has a resize of its own.
        shape = (image_size, image_size) if image_size else None
        images: Images = ConcatDataset(self._training_parts)
        if self.workload.teacher:
            link = self._link(model, targets.features)
            targets = replace(targets, taps=self._student_taps, scales=None, link=link)
        return QuickRecipe(model, images, targets, options.seed, shape, relative_error, options.is_further)

    @property
    def _student_taps(self) -> tuple[str, ...]:
        return (vars(self.workload.heads[0])["dense_name"],)

    def _link(self, student: nn.Module, targets: Tensor) -> nn.Linear:
        """Returns the ridge regression from the input of a student's head to the first images' targets."""
        tapped, ridge = as_student(student, self._student_taps), Ridge(LINK_STRENGTHS)
        with self._autocast():
            images = first(self._training_parts[0], LINK_IMAGES)
            features = self._run(lambda batch: tapped.features_and_logits(batch)[0], images, "")[0]
        ridge.add(features[:, None], targets[: len(features), None].cpu())
        return linear_from(*ridge.solve()).to(self._pruner.device).requires_grad_()

    def _paper_recipe(self, model: nn.Module, image_size: int | None, options: TrainOptions) -> Recipe:
        images, card = self.workload.calibration, self.workload.card
        assert isinstance(images, ImageSet) and isinstance(card, ModelCard)
        classes = len(card.labels) if set(images.labels) == set(range(len(card.labels))) else None
        augmented = images if card.own_transform else images.transformed_by(augmentation(card.preprocessing))
        return PaperRecipe(model, self.workload.dense, augmented, classes, image_size, options)

    def _tokens(self, count: int, image_size: int | None = None) -> Tensor:
        return embed(self._pruner, first(self.base.calibration.at(image_size), count), image_size)[0]

    def _run(self, function: Function, images: Images, title: str) -> tuple[Tensor, Tensor]:
        group, progress = current_group(), self.progress if title else SILENT
        outputs, labels = run_over(function, group.shard_images(images), self._pruner.device, progress, title)
        return group.all_gather(outputs), group.all_gather(labels)
