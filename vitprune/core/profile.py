"""What was measured of one model, on one data set and one deployment."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

from vitprune.core.errors import InputError
from vitprune.core.limits import check_depth
from vitprune.core.plan import MERGE_KINDS, Plan, Precision, grid_side

Origin = Literal["walk", "site", "search"]
Operation = Literal["stem", "attention", "class_attention", "ffn", "linear", "tome", "gtp", "ward"]


# OpenVINO's names for a deployment's `dtype`. It would take bfloat16 unasked where the CPU has it.
PRECISION_HINTS = {None: "f32", "bfloat16": "bf16", "float16": "f16"}


@dataclass(frozen=True)
class Deployment:
    """The conditions that a model runs under. `tf32` says whether CUDA rounds float32 products.

    `dtype` is the float precision, unless that is float32.
    """

    device: str
    runtime: str
    batch_size: int
    threads: int
    tf32: bool | None = field(default=None, compare=False)
    dtype: Literal["bfloat16", "float16"] | None = None

    def __str__(self) -> str:
        tf32 = "" if self.tf32 is None else f", TF32 {'on' if self.tf32 else 'off'}"
        threads = "1 thread" if self.threads == 1 else f"{self.threads} threads"
        runtime = f"{self.runtime} in {self.dtype}" if self.dtype else self.runtime
        return f"{self.device}, {runtime}, batch {self.batch_size}, {threads}{tf32}"


@dataclass(frozen=True)
class BlockShape:
    """One block's sizes, and the bytes that removing each of its two sites saves."""

    tokens: int
    width: int
    hidden: int
    attention_bytes: int
    gelu_bytes: int


@dataclass(frozen=True)
class Layout:
    """A model as the cost model sees it.

    `live_tokens` is how many leading tokens the head reads, or None when it reads them all.
    `prefix_tokens` are the class and register tokens. `image_size` is None unless images are square.
    """

    blocks: tuple[BlockShape, ...]
    size_bytes: int
    live_tokens: int | None = None
    prefix_tokens: int = 1
    patch_size: int = 1
    image_size: int | None = None

    def __post_init__(self) -> None:
        check_depth(self.depth, "The profile's layout")
        sizes = [size for block in self.blocks for size in (block.tokens, block.width, block.hidden)]
        _check_range("size", [self.patch_size, self.size_bytes, self.live_tokens, *sizes], 1)

    @property
    def depth(self) -> int:
        return len(self.blocks)

    def patches(self, image_size: int | None = None) -> int:
        if image_size is None:
            return self.blocks[0].tokens - self.prefix_tokens
        return grid_side(image_size, self.patch_size) ** 2

    def tokens_left(self, plan: Plan) -> list[int]:
        """The tokens that enter each block, and then those that leave the last; dead ones included."""
        if plan.image_size is None and not plan.merge:
            plan.check_fits(self.depth)
            return [block.tokens for block in (*self.blocks, self.blocks[-1])]
        patches = plan.patches_left(self.patches(plan.image_size), self.depth)
        return [self.prefix_tokens + count for count in patches]


@dataclass(frozen=True)
class Layer:
    """The key of a cost. The stem is all that lies outside the blocks: the embedding and the head."""

    operation: Operation
    tokens: int
    widths: tuple[int, ...]
    precision: str = "float32"


@dataclass(frozen=True)
class Cost:
    layer: Layer
    latency_ms: float


@dataclass(frozen=True)
class LatencyTable:
    """Measured costs, and their median error on whole models that they were not fitted to."""

    costs: tuple[Cost, ...]
    check_error_percent: float | None = None

    def covers(self, precision: Precision | None = None, settings: bool = False) -> bool:
        """Whether it has costs at a precision and, with `settings`, for merging and smaller images."""
        own = {
            cost.layer.operation for cost in self.costs if cost.layer.precision == (precision or "float32")
        }
        return own >= {"attention", *(MERGE_KINDS if settings else ())}


@dataclass(frozen=True)
class Sample:
    """One plan, really cut, recovered and scored on selection images.

    `divergence` is the mean KL divergence from the dense model's predictions, in nats.
    `origin` tells MAP's walks from single-site probes and from the searchers' proposals.
    """

    plan: Plan
    accuracy: float
    divergence: float | None = None
    origin: Origin = "walk"
    recovery: str = ""
    fingerprint: str = ""
    logit_error: float | None = None

    @property
    def error(self) -> float:
        """The measure that plans are ranked by. On few images, the logit error has the least variance."""
        measure = self.divergence if self.logit_error is None else self.logit_error
        return -self.accuracy if measure is None else ranked_error(measure, self.accuracy)


@dataclass(frozen=True)
class ImagePasses:
    """The images that a pruned model sees in one evaluation, repair included, and in one screening."""

    evaluation: int
    screening: int


def ranked_error(error: float, accuracy: float, dense_accuracy: float = 100.0) -> float:
    """An error of the outputs, over the share of the accuracy that is left.

    The error alone stops growing at that of a constant model, and a less damaged one can have more.
    """
    return error * max(dense_accuracy / max(accuracy, 1.0), 1.0)


@dataclass(frozen=True)
class Profile:
    """The measurements that ViTPrune-v0 predicts from.

    `fingerprint` identifies the dense weights, and `images` the samples' pixels.
    `borrowed` are a related model's samples, which the predictor starts from. `trained_walks` are MAP's
    walks as published, finetuned at every step; where they are given, MAP alone is fitted to them.
    `timed_on` names the machine of a `--latency-table`, from which `latency` and `deployment` then come.
    """

    model: str
    fingerprint: str
    data: str
    metric: str
    deployment: Deployment
    layout: Layout
    latency: LatencyTable
    samples: tuple[Sample, ...]
    images: str | None = None
    borrowed: tuple[Sample, ...] | None = None
    trained_walks: tuple[Sample, ...] | None = None
    timed_on: str | None = None

    def __post_init__(self) -> None:
        for sample in (*self.samples, *(self.borrowed or ()), *(self.trained_walks or ())):
            sample.plan.check_fits(self.layout.depth)
            # A backbone's is a cosine, and may lie below 0.
            _check_range("accuracy", [sample.accuracy], -100, 100)
            _check_range("divergence or logit error", [sample.divergence, sample.logit_error], 0)
        _check_range("latency", [cost.latency_ms for cost in self.latency.costs], 0)

    def with_samples(self, further: Iterable[Sample]) -> "Profile":
        """A plan that has a sample already keeps it."""
        samples: dict[Plan, Sample] = {}
        for sample in (*self.samples, *further):
            samples.setdefault(sample.plan, sample)
        return replace(self, samples=tuple(samples.values()))


def _check_range(name: str, numbers: Iterable[float | None], least: float, most: float = 1e11) -> None:
    for number in numbers:
        if number is not None and not least <= number <= most:
            raise InputError(f"A profile's {name} is from {least} to {most:g}, not {number}.")
