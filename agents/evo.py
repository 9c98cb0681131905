"""Evolutionary search on real evaluations, after EvoPress by Sieberling et al."""

import numpy as np

from vitprune.agents.greedy import Greedy
from vitprune.predictor.pareto import distinct

OFFSPRING, DRAWS = 32, 512
# Each offspring has the lesser of two draws up to this, and so most have few.
MAX_MUTATIONS = 4


class Evolution(Greedy):
    """The parent is the best plan measured so far. The first one is greedy search's.

    Selection has three stages: the predictor, a screening on few images, and a whole evaluation.
    """

    screens = True

    def search(self) -> None:
        if self.incumbent is None:
            super().search()
            return
        problem, rng = self.problem, np.random.default_rng(self.seed)
        rows = np.tile(problem.encode(self.incumbent), (DRAWS, 1))
        for row, count in zip(rows, rng.integers(2, MAX_MUTATIONS + 1, (DRAWS, 2)).min(axis=1), strict=True):
            for step in rng.integers(problem.steps, size=count):
                row[step] = rng.choice(problem.options(step))
        rows = rng.permutation(distinct(problem.canonical(rows)))
        rows = rows[[self.decode(row) not in self.evaluated for row in rows]]
        if len(rows):
            self.best = self.best[:0]
            self.add(rows[problem.predict(rows).shortfall.argsort(kind="stable")[:OFFSPRING]])
