"""The cross-entropy method, by Rubinstein."""

import numpy as np

from vitprune.agents.base import Searcher

ITERATIONS = 20
# The share of the rows that the next distribution is fitted to, and the weight that the last one keeps.
ELITE_SHARE, SMOOTHING = 0.1, 0.3


class CrossEntropy(Searcher):
    """Draws each unit's action independently, from a distribution that moves toward the best rows."""

    def search(self) -> None:
        rng, units, count = np.random.default_rng(self.seed), self.problem.units, self.options.trials
        chances = np.full((len(units), units.action_count), 1 / units.action_count)
        for _ in range(ITERATIONS):
            actions = rng.multinomial(1, chances, (count, len(units)))
            self.add(rows := units.legal(actions.argmax(axis=-1)))
            elite = np.argsort(-self.problem.predict(rows).objective)[: max(round(ELITE_SHARE * count), 1)]
            chances = SMOOTHING * chances + (1 - SMOOTHING) * actions[elite].mean(axis=0)
