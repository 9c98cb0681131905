"""Random search."""

import numpy as np

from vitprune.agents.base import Searcher
from vitprune.envs.layer_dynamics import play
from vitprune.predictor.layers.actions import ACTIONS
from vitprune.predictor.layers.problem import LayerProblem


class Random(Searcher):
    """Layers get random actions. Sites go in a random order, of which every prefix is a candidate."""

    def search(self) -> None:
        rng, shape = np.random.default_rng(self.seed), (self.options.trials, self.problem.steps)
        if isinstance(self.problem, LayerProblem):
            self.add(play(self.problem, rng.integers(ACTIONS, size=shape)))
            return
        turns = rng.random(shape).argsort(axis=1)
        for removed in range(self.problem.steps):
            self.add(turns < removed)
