"""What `result.json` holds. Accuracies are percentages."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

from vitprune.core.card import StudentSource
from vitprune.core.changes import ClassChange
from vitprune.core.deployment import Deployment
from vitprune.core.plan import Plan
from vitprune.core.target import Target

# None is not stored, so a file may lack such a field, though a constructor may not.
Omissible = Annotated[float | None, Field(default=None)]


@dataclass(frozen=True)
class Estimate:
    """A measurement with its 95% interval, beside what the search had predicted."""

    measured: float
    low: float
    high: float
    predicted: float | None = None


@dataclass(frozen=True)
class OnTarget:
    """What a `--latency-table` predicts for its own device. The run's other timings are this machine's."""

    machine: str
    deployment: Deployment
    predicted_speedup: float
    predicted_latency_ms: float
    table_error_percent: float | None = None
    predicted_speedup_over_best: float | None = None

    def asked_speedup(self, target: Target) -> float:
        """Returns the predicted speed-up over the model that the target names."""
        return (target.relative_to == "best" and self.predicted_speedup_over_best) or self.predicted_speedup


@dataclass(frozen=True)
class ModelFigures:
    """A model's measured figures.

    Attributes:
        agreement: How often the model picks the dense model's class.
        latency_p95_ms: None where too few calls were timed to tell.
    """

    accuracy: float
    agreement: float
    latency_ms: float
    latency_p95_ms: Omissible
    params: int
    macs: int
    size_bytes: int


@dataclass(frozen=True)
class Baseline:
    """The dense model after a conversion that needs no search. All measured.

    Attributes:
        precision: That of its layers; with int8, `dtype` is that of the rest, unless it is float32.
        accuracy: On the first `images` of the selection split.
        speedup: Over the model as given. In a run that delivered a model, this and `latency_ms` were timed
            together with that model.
        test_accuracy: On the test images. Only the best baseline has one.
        metric: What `accuracy` measures, where that is not the run's metric.
        timed_on: The machine of the `--latency-table` that its speed comes from. `speedup` is then over
            the dense float model.
    """

    name: str
    runtime: str
    precision: str
    accuracy: float
    latency_ms: float
    speedup: float
    images: int
    dtype: str | None = None
    test_accuracy: float | None = None
    metric: str | None = None
    timed_on: str | None = None


@dataclass(frozen=True)
class ImageCounts:
    """The images of each split, the files that could not be read, and the test images left out as copies."""

    calibration: int
    selection: int
    test: int
    skipped: int
    copies: int = 0


@dataclass(frozen=True)
class SearcherResult:
    """A searcher's best plan. `speedup` is predicted; the other two are None when no weights were at hand."""

    name: str
    plan: Plan
    predicted_accuracy: float
    selection_accuracy: Omissible
    speedup: float
    evaluations: int
    seconds: float
    measured_speedup: float | None = None
    predicted_drop_points: float | None = None


@dataclass(frozen=True)
class FrontPoint:
    """Both figures are predicted."""

    plan: Plan
    speedup: float
    predicted_accuracy: float


@dataclass(frozen=True)
class PredictorFit:
    """Mean errors on held-out samples. Only the last is against accuracy as it was measured, not smoothed."""

    samples: int
    held_out_error_points: float
    map_error_points: float
    raw_error_points: float


@dataclass(frozen=True)
class Recovery:
    """The delivered plan's measured accuracy on the selection split, step by step."""

    dense: float
    cut: Omissible
    repaired: float
    finetuned: Omissible
    epochs: float


@dataclass(frozen=True)
class Step:
    """A finetuned model that a run measured and could deliver. Its files are in `steps/NUMBER`.

    Attributes:
        speedup: Measured over the dense float model, in a short timing; predicted under `--latency-table`.
        drop_points: Measured on so many `images` of the selection split.
        bound_points: The most that it loses, at 90% confidence.
        passes: Whether it keeps the limits on accuracy.
        is_on_target: Whether it was made for the target's other limits, and not as a safer one before it.
        found_by: The searcher of its plan.
        passed_share: Under `--fallback`, the share of the images that it passes on. The points are then the
            pair's, and `pair_speedup` follows from both models' timings and that share.
    """

    number: int
    plan: Plan
    speedup: float
    drop_points: float
    bound_points: float
    passes: bool
    images: int
    is_on_target: bool = False
    found_by: str | None = None
    recovery: Recovery | None = None
    passed_share: float | None = None
    pair_speedup: float | None = None

    @property
    def delivered_speedup(self) -> float:
        return self.pair_speedup or self.speedup


@dataclass(frozen=True)
class FallbackFigures:
    """A pair's measurements on the test images. `slow_ms` is the median of those that are passed on."""

    threshold: float
    share: float
    mean_ms: float
    p50_ms: float
    p90_ms: float
    slow_ms: float


@dataclass(frozen=True)
class LeverShares:
    """Each lever's predicted share of the time saved: its mean gain over all orders of applying them."""

    depth: float
    tokens: float
    resolution: float
    dead_tokens: float
    bits: float = 0.0


@dataclass(frozen=True)
class Seconds:
    """The time of each stage. `finetune` is the part of `compress` that went into training."""

    load: float = 0.0
    profile: float = 0.0
    search: float = 0.0
    compress: float = 0.0
    verify: float = 0.0
    total: float = 0.0
    baselines: float = 0.0
    finetune: float = 0.0


@dataclass(frozen=True)
class Result:
    """The outcome of a run. One that stops early leaves the fields of its later stages as None.

    Attributes:
        warnings: The reasons to doubt the verdict, or to look past it.
        images_needed: About how many test images would settle `max_drop`, where these do not.
        files: The SHA-256 hash of each delivered file.
        test_digest: A hash of the test images' names and classes.
        unverified: Why the test images cannot confirm the target. The target then counts as missed.
        may_be_seen: Whether the test images were carved out of those that the model was probably trained on.
            Its accuracy on them is then too high, and is not shown.
        selection_accuracy: The dense model's accuracy on the selection images.
        time_limit: The minutes that the run was given.
        student: The pretrained model that the plan is of, if it is not of the user's.
        fallback: The figures of a model that passes images on. `pruned` then has the pair's accuracy, mean
            latency and size, and the small model's parameters and MACs.
    """

    env: str
    metric: str
    target: Target
    deployment: Deployment
    target_met: bool | None = None
    plan: Plan | None = None
    found_by: str | None = None
    verified_file: str | None = None
    dense: ModelFigures | None = None
    pruned: ModelFigures | None = None
    speedup: Estimate | None = None
    drop_points: Estimate | None = None
    images: ImageCounts | None = None
    searchers: tuple[SearcherResult, ...] = ()
    comparison: str | None = None
    recovery: Recovery | None = None
    lever_shares: LeverShares | None = None
    seconds: Seconds = Seconds()
    notes: tuple[str, ...] = ()
    folder: str | None = None
    front: tuple[FrontPoint, ...] = ()
    predictor: PredictorFit | None = None
    inputs_digest: str | None = None
    on_target: OnTarget | None = None
    baselines: tuple[Baseline, ...] = ()
    best_baseline: str | None = None
    speedup_over_given: Estimate | None = None
    speedup_over_best: Estimate | None = None
    missed: tuple[str, ...] = ()
    speedup_in_reach: float | None = None
    next_command: str | None = None
    scored_images: int | None = None
    steps: tuple[Step, ...] = ()
    warnings: tuple[str, ...] = ()
    worst_class: ClassChange | None = None
    images_needed: int | None = None
    files: dict[str, str] | None = field(default=None, hash=False)
    test_digest: str | None = None
    unverified: str | None = None
    may_be_seen: bool = False
    selection_accuracy: float | None = None
    time_limit: float | None = None
    student: StudentSource | None = None
    fallback: FallbackFigures | None = None

    @property
    def predicted_dense_accuracy(self) -> float:
        """The accuracy that the searchers' predictions start from."""
        return self.searchers[0].predicted_accuracy + (self.searchers[0].predicted_drop_points or 0)

    def baseline(self, name: str | None) -> Baseline | None:
        """Returns the free conversion of this name, if the run measured one."""
        return next((each for each in self.baselines if each.name == name), None)

    @property
    def asked_speedup(self) -> Estimate | None:
        """The speed-up over the model that the target names."""
        references = {"given": self.speedup_over_given, "best": self.speedup_over_best, None: self.speedup}
        return references[self.target.relative_to]
