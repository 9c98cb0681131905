"""The episodes of JointCompress-v0, whose units are layers."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from vitprune.core.plan import PRECISIONS, Floats
from vitprune.core.target import Target
from vitprune.envs.episodes import Episodes, State
from vitprune.predictor.problem import Problem, shares_of
from vitprune.predictor.relaxation import relaxed_optima
from vitprune.predictor.units import INT8, Layers, Rows

SUMMARY = 10
# The entries whose scale is the same for every model: the layer's place, the last precision and its kind.
MODEL_FREE = [0, 8, 9]
# One for each precision, and then one for the layers still to come.
COLOURS = np.array([(47, 111, 159), (240, 150, 60), (214, 96, 77), (90, 160, 90), (225, 225, 225)], np.uint8)
BAR_WIDTH_PIXELS, BAR_HEIGHT_PIXELS = 8, 64


class LayerEpisodes(Episodes):
    action_count = Layers.action_count
    observation_size = SUMMARY + 3 * action_count
    limit_names = ("speedup", "fewer_params", "max_size_mb")
    returns_dense_value = False

    def toward(self, target: Target) -> Episodes:
        """The smallest plan depends on what is limited, and on the limits' ratios if there are several."""
        own, wanted = (each.limits() for each in (self.problem.target, target))
        is_alike = (np.isnan(own) == np.isnan(wanted)).all() and (~np.isnan(own)).sum() == 1
        return (
            self
            if is_alike or target == self.problem.target
            else type(self)(replace(self.problem, target=target))
        )

    def render(self, index: int, mode: str) -> str | NDArray[np.uint8]:
        problem, row = self.problem, self.rows[index]
        if mode == "ansi":
            return f"{problem.decode(row)} ({problem.predict(row).speedup:.2f}x, predicted)"
        shapes = problem.units.shapes(row)
        colours = COLOURS[np.where(np.arange(len(row)) < self.position, shapes.precisions, -1)]
        is_bar = np.linspace(1, 0, BAR_HEIGHT_PIXELS)[:, None] < shapes.outputs * shapes.runs
        return np.where(is_bar[..., None], colours, 255).repeat(BAR_WIDTH_PIXELS, axis=1).astype(np.uint8)

    @cached_property
    def _optima(self) -> tuple[Floats, Rows]:
        return relaxed_optima(self.problem)

    @cached_property
    def _error_unit(self) -> float:
        return float(self.problem.outcome(self.problem.smallest).squared_error) + 1e-12

    def _good_plans(self) -> Rows:
        return self._optima[1]

    def _taken(self, actions: np.ndarray) -> Rows:
        """An action that would put the target out of reach is replaced by the best one that would not."""
        asked = self._option_of[actions]
        allowed = self._beyond_reach <= self._beyond_reach.min(axis=1, keepdims=True)
        best = np.where(allowed, self._values, -np.inf).argmax(axis=1)
        return self._options[np.where(allowed[np.arange(len(asked)), asked], asked, best)]

    def _state(self) -> State:
        problem, layers, layer = self.problem, self.problem.steps, min(self.position, self.problem.steps - 1)
        self._options, self._option_of = np.unique(problem.units.effective[layer], return_inverse=True)
        plans = np.repeat(self.rows[:, None], len(self._options), axis=1)
        plans[..., layer] = self._options
        now, after, limits = problem.outcome(self.rows), problem.outcome(plans), self.limits[:, None]
        plans[..., layer + 1 :] = problem.smallest[layer + 1 :]
        self._values = problem.judge(after, limits).value
        self._beyond_reach = problem.predict(plans, limits).shortfall
        error = np.maximum(after.squared_error - now.squared_error[:, None], 0) / self._error_unit
        saved = problem.cost(now, self.limits)[:, None] - problem.cost(after, limits)
        by_option = (np.sqrt(layers * error), np.cbrt(layers * saved), self._beyond_reach > 0)
        columns = [
            np.full(len(plans), self.position / layers),
            np.sqrt(now.squared_error / self._error_unit),
            shares_of(now),
            shares_of(now) / problem.allowed_shares(self.limits) - 1,
            (self.rows[:, self.position - 1] % len(PRECISIONS) == INT8) & (self.position > 0),
            np.full(len(plans), problem.profile.layers[layer].is_convolution),
            *(each[:, self._option_of] * (not self.done) for each in by_option),
        ]
        return State(columns, now, self.done * problem.judge(now, self.limits).shortfall)


def play(problem: Problem, actions: Rows) -> Rows:
    """Returns the plans that these rows of actions end in."""
    episodes = LayerEpisodes(problem)
    episodes.reset(len(actions))
    for column in actions.T:
        episodes.step(column)
    return episodes.rows
