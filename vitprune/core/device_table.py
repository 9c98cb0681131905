"""The file that `vitprune latency` writes: a model's layer costs on the target device."""

from dataclasses import dataclass

from vitprune.core.errors import InputError
from vitprune.core.joint import JointProfile
from vitprune.core.profile import Deployment, LatencyTable, Layout


@dataclass(frozen=True)
class DeviceTable:
    """A latency table. `structure` identifies the layers' shapes; the weights may differ.

    ViTPrune-v0's has a `layout` and its `latency`. JointCompress-v0's has `layers`: a profile of timings
    alone, whose accuracy and errors are 0.
    """

    model: str
    structure: str
    machine: str
    deployment: Deployment
    layout: Layout | None = None
    latency: LatencyTable | None = None
    layers: JointProfile | None = None

    def __post_init__(self) -> None:
        latencies_ms = [cost.latency_ms for cost in self.latency.costs] if self.latency else []
        is_valid = self.layout and all(0 <= each <= 1e11 for each in latencies_ms) and any(latencies_ms)
        if not (is_valid or self.layers):
            raise InputError("A latency table needs finite costs of 0 ms or more, and some above 0.")
