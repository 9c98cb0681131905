"""The workload: the user's dense model, its three splits and its runtime."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from vitprune.core.card import Card
from vitprune.core.deployment import Deployment
from vitprune.core.errors import InputError
from vitprune.core.layout import Layout
from vitprune.core.plan import Plan
from vitprune.data.images import ImageSet, Transform
from vitprune.data.splits import Splits
from vitprune.data.tensors import TensorSet
from vitprune.pruning.batches import IMAGES_PER_BATCH
from vitprune.pruning.layers import BATCH_NORMS, marked, trace_calls
from vitprune.pruning.metrics import Metric
from vitprune.pruning.pruner import Pruner
from vitprune.pruning.sizes import describe_layout
from vitprune.pruning.tasks import Task
from vitprune.runtimes.base import Engine, Runtime


@dataclass(frozen=True)
class Objects:
    """The objects that a caller in Python gives in place of flags. `dataset` may be ready `Splits`."""

    module: nn.Module | None = None
    dataset: Any = None
    transform: Transform | None = None
    metric: Metric | None = None
    searchers: Mapping[str, Any] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Workload:
    """The inputs of a run.

    Attributes:
        fingerprint: A digest of the weights.
        inputs_digest: A digest of the weights, the images and the order of the classes.
        card: The dense model's card.
        runtime: The runtime that plans are profiled and tried on.
        layout: The shapes of its blocks, if it is a transformer of a known family.
        metric: The measure of accuracy, unless that is top-1.
        needs_head: Whether the head has its size, but is yet to be fitted.
        order_is_assumed: Whether nothing confirms the order of the classes.
        unlabelled: Further images to distil on.
        assumed: The parts of the preprocessing that nothing states.
        teacher: Under `--student`, the workload of the user's model. `dense` is then the uncut student.
    """

    model_name: str
    fingerprint: str
    inputs_digest: str
    pruner: Pruner
    card: Card
    runtime: Runtime
    splits: Splits
    calibration: ImageSet | TensorSet
    selection: ImageSet | TensorSet
    test: ImageSet | TensorSet
    layout: Layout | None = None
    metric: Metric | None = None
    metric_name: str = "top1"
    needs_head: bool = False
    order_is_assumed: bool = False
    unlabelled: ImageSet | TensorSet | None = None
    assumed: frozenset[str] = frozenset()
    teacher: "Workload | None" = None

    @property
    def original(self) -> "Workload":
        """The workload of the user's own model, which accuracy and speed are measured against."""
        return self.teacher or self

    @property
    def dense(self) -> nn.Module:
        return self.pruner.dense

    @property
    def deployment(self) -> Deployment:
        return self.runtime.deployment

    @property
    def task(self) -> Task:
        return self.pruner.task

    @property
    def may_be_seen(self) -> bool:
        """Whether accuracies would be too high, since the model was probably trained on these images."""
        return self.splits.may_be_seen and self.metric_name != self.task.metric_names[0]

    @property
    def is_backbone(self) -> bool:
        return self.card.task == "features"

    @property
    def heads(self) -> list[nn.Linear]:
        """The layers that give the logits."""
        dense: Any = self.dense
        if self.layout:
            return self.pruner.family.heads
        if hasattr(dense, "get_classifier"):
            return [dense.get_classifier()]
        return [marked(dense)[list(trace_calls(dense, self.batch(1)))[-1]]]

    def restarted_from(self, finetuned: nn.Module, image_size: int) -> "Workload":
        """Returns the workload whose dense model is this one, which was finetuned at a smaller image size."""
        pruner = self.pruner.restarted_from(finetuned, image_size)
        card = self.card.pruned(Plan(image_size=image_size))
        return replace(
            self,
            pruner=pruner,
            card=card,
            calibration=self.calibration.at(image_size),
            selection=self.selection.at(image_size),
            layout=self.layout and describe_layout(pruner, card.input_shape),
        )

    def takes_size(self, image_size: int) -> bool:
        """Tells whether the model can be made for square images of this size."""
        try:
            self.pruner.view(Plan(image_size=image_size))
        except InputError:
            return False
        return True

    def batch(self, count: int, image_size: int | None = None) -> Tensor:
        """The first calibration images, none of them twice, on the model's device."""
        images = self.calibration.at(image_size)
        return images.batch(min(count, len(images))).to(self.pruner.device)

    def scoring_batch(self, is_quantized: bool) -> int:
        """An int8 linear layer takes its range from the whole batch, so its batch is the deployment's."""
        size = self.deployment.batch_size
        return size if is_quantized else size * math.ceil(IMAGES_PER_BATCH / size)

    def int8_plan(self, engine: Engine) -> Plan:
        """The dense model in int8: a transformer's linear layers, or else all of this engine's."""
        if self.layout:
            return Plan(linear_precision="int8")
        return Plan(precisions=dict.fromkeys(engine.precisions(), "int8"))

    def float_engine(self, model: nn.Module, plan: Plan, runtime: Runtime | None = None) -> Engine:
        # The tracing exporter loses the names of the layers that it fuses a BatchNorm into.
        has_norms = any(isinstance(each, BATCH_NORMS) for each in model.modules())
        traceable = bool(self.layout) and not (has_norms or self.card.custom_class)
        return (runtime or self.runtime).build(model, self.card.pruned(plan).input_shape, traceable)
