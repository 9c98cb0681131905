"""MAP's budget lattice: only the two counts are chosen, and a ranking picks the sites."""

from dataclasses import dataclass, replace

import numpy as np

from vitprune.core.plan import ATTENTION_SITES, GELU_SITES, Floats, Masks
from vitprune.core.problem import CostModel, Problem


@dataclass(frozen=True)
class Lattice:
    """A cost model that prices a plan by its counts. Within each kind, the lowest `scores` go first."""

    costs: CostModel
    scores: Floats

    @classmethod
    def from_predictor(cls, problem: Problem) -> "Lattice":
        return cls(problem.costs, -problem.predictor.accuracy(np.eye(problem.sites, dtype=bool)))

    @property
    def depth(self) -> int:
        return self.costs.depth

    @property
    def greatest_speedup(self) -> float:
        return float(self.costs.speedup(self.points()[:-1]).max())

    def problem(self, original: Problem) -> Problem:
        return replace(original, predictor=original.count_predictor, costs=self)

    def snap(self, masks: Masks) -> Masks:
        """The plans with the same counts, at the sites that the ranking picks."""
        return lowest_first(self.scores, masks)

    def points(self) -> Masks:
        """Every plan of the lattice, indexed by the attention layers and the GELUs removed."""
        leading = np.tri(self.depth + 1, self.depth, -1, dtype=bool)
        masks = np.empty((self.depth + 1, self.depth + 1, 2 * self.depth), dtype=bool)
        masks[ATTENTION_SITES], masks[GELU_SITES] = leading[:, None], leading[None, :]
        return self.snap(masks)

    def speedup(self, masks: Masks) -> Floats:
        return self.costs.speedup(self.snap(masks))

    def size_mb(self, masks: Masks) -> Floats:
        return self.costs.size_mb(self.snap(masks))


def lowest_first(scores: Floats, masks: Masks) -> Masks:
    """Plans that remove as many of each kind as `masks` do, at the sites with the lowest scores."""
    chosen = np.empty_like(masks)
    for kind in (ATTENTION_SITES, GELU_SITES):
        ranks = scores[kind].argsort(kind="stable").argsort()
        chosen[kind] = ranks < masks[kind].sum(axis=-1, keepdims=True)
    return chosen
