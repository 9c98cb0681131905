"""What a report is made from."""

from dataclasses import dataclass
from pathlib import Path

from vitprune.core.card import ModelCard
from vitprune.core.changes import Changes
from vitprune.core.config import Config
from vitprune.core.plan import Floats
from vitprune.core.profile import Profile
from vitprune.core.result import Result

METRIC_NAMES = {"top1": "top-1 accuracy"}


@dataclass(frozen=True)
class Run:
    """What the run did not write is None.

    `depth` counts the model's blocks. `map_accuracy` is by attention layers removed, and then by GELUs.
    """

    folder: Path
    result: Result
    config: Config | None = None
    card: ModelCard | None = None
    changes: Changes | None = None
    profile: Profile | None = None
    depth: int | None = None
    map_accuracy: Floats | None = None

    @property
    def metric(self) -> str:
        return METRIC_NAMES.get(self.result.metric, self.result.metric)

    @property
    def title(self) -> str:
        if self.profile:
            return f"{self.profile.model} on {self.profile.data}"
        model = (self.config and self.config.model) or (self.card and self.card.architecture.name)
        data = self.config and self.config.data
        return f"{model or self.folder.resolve().name}" + (f" on {data.name}" if data else "")
