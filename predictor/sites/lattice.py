"""MAP's budget lattice, after BoundaryDPT: only the two counts are chosen, and a ranking picks the sites."""

from dataclasses import dataclass

import numpy as np

from vitprune.core.plan import ATTENTION_SITES, GELU_SITES, Floats, Masks
from vitprune.predictor.sites.problem import Outcome, SiteProblem


@dataclass(frozen=True, kw_only=True)
class LatticeProblem(SiteProblem):
    """A problem in which MAP alone predicts, and the sites with the lowest `scores` of each kind go first."""

    scores: Floats

    @classmethod
    def of(cls, problem: SiteProblem, scores: Floats | None = None) -> "LatticeProblem":
        """Without `scores`, the predictor's own terms rank the sites."""
        if scores is None:
            scores = -problem.predictor.accuracy(np.eye(problem.steps, dtype=bool))
        shared = (
            problem.costs,
            problem.target,
            problem.learn_scores,
            problem.setting,
            problem.setting_points,
        )
        return cls(problem.count_predictor, problem.count_predictor, *shared, scores=scores)

    @property
    def greatest_speedup(self) -> float:
        return float(self.costs.speedup(self.points()[:-1]).max())

    def canonical(self, rows: Masks) -> Masks:
        return lowest_first(self.scores, rows)

    def outcome(self, masks: Masks) -> Outcome:
        return super().outcome(self.canonical(masks))

    def points(self) -> Masks:
        """Every plan of the lattice, indexed by the attention layers and the GELUs removed."""
        depth = self.costs.depth
        leading = np.tri(depth + 1, depth, -1, dtype=bool)
        masks = np.empty((depth + 1, depth + 1, 2 * depth), dtype=bool)
        masks[ATTENTION_SITES], masks[GELU_SITES] = leading[:, None], leading[None, :]
        return self.canonical(masks)


def learn_ranking(problem: SiteProblem) -> Floats:
    """The scores of BoundaryDPT's step 2, or the predictor's own terms when there are no weights.

    Latency depends on which sites go, so the counts that the scores are learned for are a first guess.
    """
    guess = LatticeProblem.of(problem)
    if problem.learn_scores is None:
        return guess.scores
    objective = guess.predict(guess.points()).objective
    attention, gelu = np.unravel_index(objective.argmax(), objective.shape)
    return problem.learn_scores(int(attention), int(gelu))


def lowest_first(scores: Floats, masks: Masks) -> Masks:
    """Plans that remove as many of each kind as `masks` do, at the sites with the lowest scores."""
    chosen = np.empty_like(masks)
    for kind in (ATTENTION_SITES, GELU_SITES):
        ranks = scores[kind].argsort(kind="stable").argsort()
        chosen[kind] = ranks < masks[kind].sum(axis=-1, keepdims=True)
    return chosen
