"""Random search."""

import numpy as np

from vitprune.agents.base import Searcher
from vitprune.envs.layer_episodes import play


class Random(Searcher):
    """Layers get random actions. Sites go in a random order, of which every prefix is a candidate."""

    def search(self) -> None:
        rng, shape = np.random.default_rng(self.seed), (self.options.trials, self.problem.steps)
        if not self.problem.profile.has_sites:
            self.add(play(self.problem, rng.integers(self.problem.units.action_count, size=shape)))
            return
        turns = rng.random(shape).argsort(axis=1)
        for removed in range(self.problem.steps):
            self.add(turns < removed)
