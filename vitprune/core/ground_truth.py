"""A tabular benchmark: every plan of a few blocks, really repaired and scored."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from vitprune.core.plan import Floats, Masks, Plan
from vitprune.core.profile import ImagePasses, Profile, Sample, ranked_error


def all_masks(depth: int) -> Masks:
    """In the order of their binary numbers, with the first site as the highest bit."""
    return (np.arange(4**depth)[:, None] >> np.arange(2 * depth)[::-1]) % 2 == 1


@dataclass(frozen=True)
class GroundTruth:
    """The `profile` that searchers start from, and columns with an entry for each of `all_masks`."""

    profile: Profile
    passes: ImagePasses
    accuracy: tuple[float, ...]
    divergence: tuple[float, ...]
    logit_error: tuple[float, ...]
    screened_error: tuple[float, ...]

    @cached_property
    def masks(self) -> Masks:
        return all_masks(self.profile.layout.depth)

    @cached_property
    def errors(self) -> Floats:
        """Each plan's `Sample.error`."""
        return np.array(list(map(ranked_error, self.logit_error, self.accuracy)))

    def index(self, plan: Plan) -> int:
        mask = plan.mask(self.profile.layout.depth)
        return int(mask[::-1] @ 2 ** np.arange(len(mask)))

    def sample(self, plan: Plan) -> Sample:
        row = self.index(plan)
        return Sample(
            plan, self.accuracy[row], self.divergence[row], "search", logit_error=self.logit_error[row]
        )

    def screen(self, plan: Plan) -> float:
        return self.screened_error[self.index(plan)]
