"""What was measured of one model, on one data set and one deployment."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal

from vitprune.core.deployment import Deployment
from vitprune.core.errors import InputError
from vitprune.core.layout import GroupFacts, LayerFacts, Layout
from vitprune.core.limits import MAX_BLOCKS, check_range
from vitprune.core.plan import Importance, Plan

EnvName = Literal["ViTPrune-v0", "JointCompress-v0"]
Origin = Literal["walk", "site", "search"]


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
class TimedPlan:
    """A plan's measured speed-up over the dense float model and, where it matters, its size."""

    plan: Plan
    speedup: float
    size_bytes: int | None = None
    params: int | None = None


@dataclass(frozen=True)
class Profile:
    """The measurements that both environments predict from.

    Attributes:
        fingerprint: A digest of the dense weights.
        accuracy: The dense model's, as are `latency_ms`, `params`, `size_bytes` and `input_shape`.
        between_ms: The time that the profiled model spends outside the kernels of its `layers`.
        layers: Its convolutions and linear layers, in the order in which they run.
        levers: The levers that it was measured for.
        layout: The shapes of its blocks, if it is a transformer of a known family.
        image_size: The side of the images that `layers` were timed on, unless that is the dense model's.
        base: The setting that the model was finetuned under before it was profiled. Errors are against
            that model.
        setting: The image size and the token merges that every searched plan shares.
        samples: The plans that were scored.
        timings: The whole models that were timed.
        check_error_percent: The latency model's median error on timed plans that it was not fitted to.
        images: A digest of the samples' pixels.
        borrowed: A related model's samples, which the accuracy model starts from.
        trained_walks: MAP's walks as published, finetuned at every step. MAP alone is fitted to them.
        timed_on: The machine of a `--latency-table`, from which all times then come.
    """

    format_version: ClassVar[int] = 2

    env: EnvName
    model: str
    fingerprint: str
    data: str
    metric: str
    deployment: Deployment
    accuracy: float
    latency_ms: float
    between_ms: float
    params: int
    size_bytes: int
    groups: tuple[GroupFacts, ...]
    layers: tuple[LayerFacts, ...]
    levers: tuple[str, ...] = ()
    importance: Importance = "activation"
    input_shape: tuple[int, ...] = ()
    layout: Layout | None = None
    image_size: int | None = None
    base: Plan = Plan()
    setting: Plan = Plan()
    samples: tuple[Sample, ...] = ()
    timings: tuple[TimedPlan, ...] = ()
    check_error_percent: float | None = None
    images: str | None = None
    borrowed: tuple[Sample, ...] | None = None
    trained_walks: tuple[Sample, ...] | None = None
    timed_on: str | None = None

    def __post_init__(self) -> None:
        groups, layers = {each.name for each in self.groups}, {each.name for each in self.layers}
        named = {name for layer in self.layers for name in (*layer.reads, *layer.writes)}
        if not layers or not named <= groups <= layers:
            raise InputError("A profile's layers and groups must name each other.")
        depth = self.layout.depth if self.layout else MAX_BLOCKS
        check_range("site", (each.site for each in self.layers), 0, 2 * depth - 1)
        check_range("block", (each.block for each in self.groups), 0, depth - 1)
        sites = [(each.block, each.kind) for each in self.groups]
        if self.has_sites and sites != [(block, kind) for block in range(depth) for kind in ("heads", "ffn")]:
            raise InputError(f"A profile of {self.env} needs a layout, and a group for each of its sites.")
        speedups = (each.speedup for each in self.timings)
        check_range(
            "size, latency or speed-up", (self.latency_ms, self.params, self.size_bytes, *speedups), 1e-12
        )
        check_range("time between kernels", [self.between_ms], 0)
        check_range("accuracy", [self.accuracy], -100, 100)
        for sample in (*self.samples, *(self.borrowed or ()), *(self.trained_walks or ())):
            sample.plan.check_fits(depth)
            # A backbone's is a cosine, and may lie below 0.
            check_range("accuracy", [sample.accuracy], -100, 100)
            check_range("divergence or logit error", [sample.divergence, sample.logit_error], 0)

    @property
    def has_sites(self) -> bool:
        """Whether it is of ViTPrune-v0, whose groups are the sites of each block in turn."""
        return self.env == "ViTPrune-v0"

    @property
    def depth(self) -> int:
        """The number of blocks that have a site."""
        return len({each.block for each in self.groups} - {None})

    def with_samples(self, further: Iterable[Sample]) -> "Profile":
        """Returns the profile with more samples. A plan that has one already keeps it."""
        samples: dict[Plan, Sample] = {}
        for sample in (*self.samples, *further):
            samples.setdefault(sample.plan, sample)
        return replace(self, samples=tuple(samples.values()))

    def with_timings(self, further: Iterable[TimedPlan]) -> "Profile":
        return replace(self, timings=tuple(dict.fromkeys((*self.timings, *further))))


@dataclass(frozen=True)
class LatencyTable:
    """The file of `vitprune latency`: a model's times on the target device.

    Attributes:
        structure: A digest of the layers' shapes. The weights may differ.
        profile: A profile with no samples, whose accuracy and errors are 0.
        baselines: The measured speed-up of each int8 conversion, over the dense float model.
    """

    format_version: ClassVar[int] = 2

    structure: str
    machine: str
    profile: Profile
    baselines: dict[str, float] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        check_range("speed-up", self.baselines.values(), 1e-12)

    @property
    def conversions(self) -> dict[str, float]:
        """The `baselines`, after the dense float model itself."""
        deployment = self.profile.deployment
        return {f"{deployment.runtime}-{deployment.dtype or 'float32'}": 1.0} | self.baselines
