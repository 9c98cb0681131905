"""The jobs that run a model over many images. Under `torchrun`, each process takes its share of them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from torch import Tensor, nn
from torch.utils.data import ConcatDataset

from vitprune.budget import SampleBudget
from vitprune.core.card import ModelCard
from vitprune.core.plan import Plan
from vitprune.core.progress import SILENT, Progress
from vitprune.inputs.images import ImageSet
from vitprune.pruning.autocast import autocast
from vitprune.pruning.batches import Images, first, run_over
from vitprune.pruning.blocks import Replacement
from vitprune.pruning.metrics import Reference, Score
from vitprune.pruning.process_group import ProcessGroup, current_group
from vitprune.pruning.recipes.paper import PaperRecipe, augmentation
from vitprune.pruning.recipes.quick import LiveTeacher, QuickRecipe, TeacherOutputs
from vitprune.pruning.repair.activations import ActivationCache, embed
from vitprune.pruning.repair.residual import dense_trace, fit_replacements, repair_stream
from vitprune.pruning.trainer import Checkpoint, Recipe, Trainer, TrainOptions
from vitprune.pruning.width.channels import Kept
from vitprune.scale.torchrun import Replica, collective
from vitprune.workload import Workload

Function = Callable[[Tensor], Tensor]


def quick_images(workload: Workload, budget: SampleBudget, image_size: int | None) -> tuple[Images, Images]:
    """The calibration and the selection images of the quick repair."""
    return (
        first(workload.calibration.at(image_size), budget.quick_repair_images),
        first(workload.selection.at(image_size), budget.quick_selection_images),
    )


class Worker(Replica):
    def __init__(self, workload: Workload, budget: SampleBudget, progress: Progress) -> None:
        super().__init__(workload, budget, progress)
        self._pruner = workload.pruner
        self._autocast = partial(autocast, workload.pruner.device, budget.bfloat16)
        self._caches: dict[ProcessGroup, ActivationCache] = {}

    @collective
    def training_outputs(self, function: Function, part: int = 0) -> tuple[Tensor, Tensor]:
        """The outputs on the calibration images; for `part` 1, on the unlabelled ones."""
        with self._autocast():
            return self._run(function, self._training_parts(None)[part], "Reading the dense features")

    @collective
    def selection_outputs(
        self, function: Function, image_size: int | None, count: int, title: str = ""
    ) -> tuple[Tensor, Tensor]:
        outputs, labels = self._run(function, first(self.workload.selection.at(image_size), count), title)
        return self.workload.task.canonical(outputs), labels

    @collective
    def load_heads(self, heads: list[nn.Linear]) -> None:
        for own, fitted in zip(self.workload.heads, heads, strict=True):
            own.load_state_dict(fitted.state_dict())

    @collective
    def fit_replacements(self) -> list[Replacement]:
        with self._autocast():
            return fit_replacements(self._pruner, self._tokens(self.budget.replacement_images), self.progress)

    def activations(self) -> ActivationCache:
        """Inside a collective job the cache has this process's images, and outside one all of them."""
        if (group := current_group()) not in self._caches:
            images_at = partial(quick_images, self.workload, self.budget)
            with self._autocast():
                self._caches[group] = ActivationCache(self._pruner, images_at, self.workload.metric)
        return self._caches[group]

    @collective
    def repair(self, model: nn.Module, plan: Plan, kept: Kept, quick: bool) -> None:
        def trace(image_size: int | None) -> Iterator[Tensor]:
            return dense_trace(self._pruner, self._tokens(self.budget.repair_images, image_size))

        with self._autocast():
            if quick:
                self.activations().repair(model, plan, kept)
            else:
                resized = trace(plan.image_size) if plan.image_size else None
                repair_stream(model, self._pruner, plan, kept, trace(None), resized, progress=self.progress)

    @collective
    def score_from_cache(self, model: nn.Module, plan: Plan, rival: Score | None) -> Score | None:
        with self._autocast():
            return self.activations().score(model, plan, rival)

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
    ) -> tuple[Score, float]:
        """The best score and the epochs trained. Without `targets`, it follows the paper's recipe."""

        def validate(student: nn.Module) -> Score:
            return selection.score(self.selection_outputs(student, image_size, len(selection.labels))[0])

        # The last validation comes after the training.
        share = len(selection.labels) / min(len(self.workload.selection), self.budget.selection_images)
        deadline = options.deadline.less(share * self.budget.selection_seconds)
        options = replace(options, deadline=deadline, bfloat16=self.budget.bfloat16)
        # Under a fitted head the blocks have the labels to learn, however near the teacher they are.
        error = math.inf if self.workload.needs_head else before.logit_error / (selection.logit_std or 1)
        recipe = (
            self._quick_recipe(model, image_size, targets, options, error)
            if targets
            else self._paper_recipe(model, image_size, options)
        )
        return Trainer(model, before, recipe, options, self.progress).train(validate, checkpoint)

    def _quick_recipe(
        self,
        model: nn.Module,
        image_size: int | None,
        targets: TeacherOutputs,
        options: TrainOptions,
        relative_error: float,
    ) -> Recipe:
        card = self.workload.card
        dense_sized: Images = ConcatDataset(self._training_parts(None))
        is_resized = image_size and card.pruned(Plan(image_size=image_size)).input_shape != card.input_shape
        images: Images = ConcatDataset(self._training_parts(image_size)) if is_resized else dense_sized
        live = LiveTeacher(self._pruner.dense, dense_sized, options.earlier_epochs)
        takes_crops = len(card.input_shape) == 3
        return QuickRecipe(
            model, images, targets, options.seed, live if takes_crops else None, relative_error
        )

    def _paper_recipe(self, model: nn.Module, image_size: int | None, options: TrainOptions) -> Recipe:
        images, card = self.workload.calibration, self.workload.card
        assert isinstance(images, ImageSet) and isinstance(card, ModelCard)
        classes = len(card.labels) if set(images.labels) == set(range(len(card.labels))) else None
        augmented = images if card.own_transform else images.transformed_by(augmentation(card.preprocessing))
        return PaperRecipe(model, self._pruner.dense, augmented, classes, image_size, options)

    def _training_parts(self, image_size: int | None) -> list[Images]:
        parts = filter(None, (self.workload.calibration, self.workload.unlabelled))
        return [first(each.at(image_size), self.budget.training_images) for each in parts]

    def _tokens(self, count: int, image_size: int | None = None) -> Tensor:
        return embed(self._pruner, first(self.workload.calibration.at(image_size), count), image_size)[0]

    def _run(self, function: Function, images: Images, title: str) -> tuple[Tensor, Tensor]:
        group, progress = current_group(), self.progress if title else SILENT
        outputs, labels = run_over(function, group.shard_images(images), self._pruner.device, progress, title)
        return group.all_gather(outputs), group.all_gather(labels)
