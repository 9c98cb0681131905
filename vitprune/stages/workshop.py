"""The heavy jobs on one workload. Under `torchrun`, each process does them on its share of the images."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor, nn

from vitprune.core.plan import Plan
from vitprune.core.progress import SILENT, Progress
from vitprune.inputs.images import ImageSet
from vitprune.pruning.cut import StandIn
from vitprune.pruning.distil import NO_SHELF, Distilled, DistilOptions, Lessons, Shelf, distil
from vitprune.pruning.families import adapt
from vitprune.pruning.judge import Judge
from vitprune.pruning.paper import Course, augmentation, train_long
from vitprune.pruning.precision import rounding
from vitprune.pruning.repair import fit_stand_ins, repair_plan
from vitprune.pruning.score import Images, Reference, Score, first, run_over
from vitprune.pruning.team import Team, at_work
from vitprune.stages.crew import Shop, together
from vitprune.stages.effort import Effort
from vitprune.stages.load import Workload

Function = Callable[[Tensor], Tensor]


def quick_images(workload: Workload, effort: Effort, image_size: int | None) -> tuple[Images, Images]:
    return (
        first(workload.calibration.at(image_size), effort.quick_repair_images),
        first(workload.selection.at(image_size), effort.quick_selection_images),
    )


class Workshop(Shop):
    def __init__(self, workload: Workload, effort: Effort, progress: Progress) -> None:
        super().__init__(workload, effort, progress)
        self._surgeon = workload.surgeon
        self._rounding = partial(rounding, workload.surgeon.device, effort.bfloat16)
        self._stand_ins: list[StandIn] = []
        self._judges: dict[Team, Judge] = {}

    def lesson_images(self, image_size: int | None = None) -> Images:
        return first(self.workload.calibration.at(image_size), self.effort.lesson_images)

    @together
    def on_lessons(self, function: Function, rounded: bool, title: str) -> tuple[Tensor, Tensor]:
        with rounding(self._surgeon.device, rounded):
            return self._run(function, self.lesson_images(), title)

    @together
    def on_selection(
        self, function: Function, image_size: int | None = None, title: str = ""
    ) -> tuple[Tensor, Tensor]:
        images = first(self.workload.selection.at(image_size), self.effort.selection_images)
        return self._run(function, images, title)

    @together
    def share_heads(self, heads: list[nn.Linear]) -> None:
        for own, fitted in zip(self._surgeon.family.heads, heads, strict=True):
            own.load_state_dict(fitted.state_dict())

    @together
    def stand_ins(self) -> list[StandIn]:
        if not self._stand_ins:
            with self._rounding():
                tokens = self._embedded(self.effort.stand_in_images)
                self._stand_ins = fit_stand_ins(self._surgeon, tokens, self.progress)
        return self._stand_ins

    def judge(self) -> Judge:
        """Inside a joint job it holds this process's images, and outside one it holds them all."""
        if (team := at_work()) not in self._judges:
            stand_ins, images_at = self.stand_ins(), partial(quick_images, self.workload, self.effort)
            with self._rounding():
                self._judges[team] = Judge(self._surgeon, stand_ins, images_at)
        return self._judges[team]

    @together
    def evaluate(self, plan: Plan, rival: Score | None) -> Score | None:
        judge = self.judge()
        with self._rounding():
            return judge.score(plan, rival)

    @together
    def repair(self, model: nn.Module, plan: Plan) -> None:
        count = self.effort.repair_images
        resized = self._embedded(count, plan.image_size) if plan.image_size else None
        with self._rounding():
            repair_plan(model, self._surgeon, plan, self._embedded(count), resized, self.progress)

    @together
    def train(
        self,
        model: nn.Module,
        image_size: int | None,
        taught: tuple[Tensor, Tensor | None, Tensor | None] | None,
        selection: Reference,
        before: Score,
        options: DistilOptions,
        *,
        shelf: Shelf = NO_SHELF,
    ) -> Distilled:
        """`taught` is a `Lessons`' features, logits and labels. The paper's recipe has no use for them."""

        def judge(student: nn.Module) -> Score:
            return selection.score(self.on_selection(student, image_size)[0])

        # The last look at the selection images comes after the training.
        deadline = options.deadline.less(self.effort.selection_seconds)
        options = replace(options, deadline=deadline, bfloat16=self.effort.bfloat16)
        if taught is None:
            return train_long(model, self._course(image_size), judge, before, options, self.progress, shelf)
        lessons = Lessons(self.lesson_images(image_size), *taught)
        return distil(model, lessons, judge, before, options, self.progress, shelf)

    def _course(self, image_size: int | None) -> Course:
        images, card = self.workload.calibration, self.workload.card
        classes = len(card.labels) if set(map(int, images.labels)) == set(range(len(card.labels))) else None
        return Course(
            _through(images, augmentation(card.preprocessing)), self._surgeon.dense, classes, image_size
        )

    def _embedded(self, count: int, image_size: int | None = None) -> Tensor:
        embed, device = adapt(self._surgeon.family.stem(image_size)).embed, self._surgeon.device
        images = at_work().my_images(first(self.workload.calibration.at(image_size), count))
        return run_over(embed, images, device)[0].to(device)

    def _run(self, function: Function, images: Images, title: str) -> tuple[Tensor, Tensor]:
        team, progress = at_work(), self.progress if title else SILENT
        outputs, labels = run_over(function, team.my_images(images), self._surgeon.device, progress, title)
        return team.gathered(outputs), team.gathered(labels)


def _through(images: ImageSet, transform: Function) -> ImageSet:
    """The same files, with `transform` in place of the evaluation's."""
    other = images.at(None)
    other._transform = transform
    return other
