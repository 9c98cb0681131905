"""What JointCompress-v0 knows of one model, on one data set and one deployment."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

from vitprune.core.errors import InputError
from vitprune.core.plan import Importance, Plan, Precision
from vitprune.core.profile import Deployment

GroupKind = Literal["channels", "heads", "ffn", "embedding"]
GROUP_KINDS: tuple[GroupKind, ...] = get_args(GroupKind)
KEPT_SHARES = (1, 7 / 8, 6 / 8, 5 / 8, 4 / 8, 3 / 8, 2 / 8, 1 / 8)


@dataclass(frozen=True)
class GroupFacts:
    """Channels that must go together, named after the first layer that writes them.

    `widths` has that layer's outputs at each of `KEPT_SHARES`. `errors` has the estimated squared error of
    the logits at each, and then with all gone. With a `block`, the group is a site that can be removed.
    """

    name: str
    kind: GroupKind
    widths: tuple[int, ...]
    errors: tuple[float, ...]
    block: int | None = None

    def __post_init__(self) -> None:
        if not len(self.widths) == len(self.errors) - 1 == len(KEPT_SHARES):
            raise InputError(f"The group {self.name} needs {len(KEPT_SHARES)} widths, and one error more.")
        if min(self.widths) < 1 or not all(0 <= error < 1e30 for error in self.errors):
            raise InputError(f"The group {self.name} needs widths above 0, and errors of 0 or more.")

    def is_removed_by(self, plan: Plan) -> bool:
        return self.block in (plan.attention if self.kind == "heads" else plan.gelu)


@dataclass(frozen=True)
class KernelCost:
    """A layer's kernel alone, with these shares of its input and output channels."""

    precision: Precision
    input_share: float
    output_share: float
    latency_ms: float


@dataclass(frozen=True)
class LayerFacts:
    """A convolution or a linear layer, which gives `outputs` channels at `rows` places of an image.

    `reads` and `writes` give the share of its inputs and outputs that each group holds.
    `errors` has the estimated squared error of the logits at each lower precision that has a kernel.
    """

    name: str
    is_convolution: bool
    inputs: int
    outputs: int
    rows: int
    weights: int
    reads: dict[str, float]
    writes: dict[str, float]
    errors: dict[Precision, float]
    costs: tuple[KernelCost, ...]


@dataclass(frozen=True)
class Trial:
    """The measurements of one plan: its engine's speed-up and size, and its scores after a quick repair."""

    plan: Plan
    speedup: float | None = None
    accuracy: float | None = None
    logit_error: float | None = None
    size_bytes: int | None = None
    params: int | None = None


@dataclass(frozen=True)
class JointProfile:
    """The measurements that JointCompress-v0 predicts from.

    `layers` are in the order in which they run, under the `setting` that every searched plan shares.
    `between_ms` is the time outside their kernels. The other figures are the dense model's.
    `levers` are those that it was measured for, and `timed_on` the machine of a `--latency-table`.
    With `fits_collapse`, errors are fitted as `ranked_error` gives them. With `fits_trend`, the estimates'
    corrections have a trend over the blocks. With a `base` setting, the model was finetuned under that
    before it was profiled, and errors are against the finetuned model.
    """

    model: str
    fingerprint: str
    data: str
    metric: str
    deployment: Deployment
    importance: Importance
    accuracy: float
    latency_ms: float
    between_ms: float
    params: int
    size_bytes: int
    groups: tuple[GroupFacts, ...]
    layers: tuple[LayerFacts, ...]
    setting: Plan = Plan()
    trials: tuple[Trial, ...] = ()
    input_shape: tuple[int, ...] = ()
    levers: tuple[str, ...] = ()
    timed_on: str | None = None
    env: Literal["JointCompress-v0"] = "JointCompress-v0"
    fits_collapse: bool = False
    fits_trend: bool = False
    base: Plan = Plan()

    def __post_init__(self) -> None:
        groups, layers = {each.name for each in self.groups}, {each.name for each in self.layers}
        named = {name for layer in self.layers for name in (*layer.reads, *layer.writes)}
        if not layers or not named <= groups <= layers:
            raise InputError("A profile's layers and groups must name each other.")
        sizes = [
            size for each in self.layers for size in (each.inputs, each.outputs, each.rows, each.weights)
        ]
        times = [cost.latency_ms for layer in self.layers for cost in layer.costs]
        speedups = [trial.speedup for trial in self.trials if trial.speedup is not None]
        if not all(0 < each < 1e12 for each in (self.latency_ms, self.params, *sizes, *times, *speedups)):
            raise InputError("A profile's sizes, latencies and speed-ups must be above 0.")

    def with_trials(self, *trials: Trial) -> "JointProfile":
        return replace(self, trials=tuple(dict.fromkeys((*self.trials, *trials))))
