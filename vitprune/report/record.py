"""What a report is made from."""

from dataclasses import dataclass
from pathlib import Path

from vitprune.core.card import Card, ModelCard
from vitprune.core.changes import Changes
from vitprune.core.config import Config
from vitprune.core.plan import Floats
from vitprune.core.profile import Profile
from vitprune.core.result import Result
from vitprune.report.wording import accuracy_heading, metric_name


@dataclass(frozen=True)
class RunRecord:
    """What the run did not write is None.

    `depth` counts the model's blocks. `map_accuracy` is by attention layers removed, and then by GELUs.
    """

    folder: Path
    result: Result
    config: Config | None = None
    card: Card | None = None
    changes: Changes | None = None
    profile: Profile | None = None
    depth: int | None = None
    map_accuracy: Floats | None = None

    @property
    def metric(self) -> str:
        return metric_name(self.result.metric)

    @property
    def metric_heading(self) -> str:
        heading = accuracy_heading(self.result, self.metric)
        return heading[0].upper() + heading[1:]

    @property
    def model_name(self) -> str:
        """With baselines, the model that a run delivers may not be pruned."""
        return "Delivered" if self.result.baselines else "Pruned"

    @property
    def dense_widths(self) -> dict[str, int]:
        """The outputs of each layer of the dense model, in the order in which they run, if that is known."""
        return {each.name: each.outputs for each in self.profile.layers} if self.profile else {}

    @property
    def title(self) -> str:
        if profile := self.profile:
            return f"{profile.model} on {profile.data}"
        card = self.card
        kind = card and (card.architecture.name if isinstance(card, ModelCard) else card.module)
        model = (self.config and self.config.model) or kind
        data = self.config and self.config.data
        return f"{model or self.folder.resolve().name}" + (f" on {data.name}" if data else "")
