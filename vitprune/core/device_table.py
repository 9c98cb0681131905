"""What `vitprune latency` writes: one model's layer costs on the device that it will be deployed to."""

from dataclasses import dataclass, replace
from pathlib import Path

from vitprune.core.errors import InputError
from vitprune.core.profile import Deployment, LatencyTable, Layout, Profile


@dataclass(frozen=True)
class DeviceTable:
    """`structure` identifies the layers' shapes. Speed does not depend on the weights, so they may differ."""

    model: str
    structure: str
    machine: str
    deployment: Deployment
    layout: Layout
    latency: LatencyTable

    def __post_init__(self) -> None:
        latencies_ms = [cost.latency_ms for cost in self.latency.costs]
        if not (all(0 <= each <= 1e11 for each in latencies_ms) and any(latencies_ms)):
            raise InputError("A latency table needs finite costs of 0 ms or more, and some above 0.")

    def check_fits(self, path: Path, layout: Layout, structure: str | None = None) -> None:
        """The size is left out, for it changes with the number of classes."""
        same_layout = replace(layout, size_bytes=1) == replace(self.layout, size_bytes=1)
        if not same_layout or structure not in (None, self.structure):
            raise InputError(
                f"--latency-table {path} is of another model, image size or task ({self.model}: "
                f"{_outline(self.layout)}; here: {_outline(layout)}). "
                "Run vitprune latency with this run's model flags."
            )

    def put_into(self, profile: Profile) -> Profile:
        return replace(profile, latency=self.latency, deployment=self.deployment, timed_on=self.machine)


def _outline(layout: Layout) -> str:
    return f"{layout.depth} blocks, width {layout.blocks[0].width}, {layout.blocks[0].tokens} tokens"
