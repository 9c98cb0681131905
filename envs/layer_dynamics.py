"""The dynamics of JointCompress-v0."""

import numpy as np
from numpy.typing import NDArray

from vitprune.core.plan import PRECISIONS, Floats
from vitprune.core.target import Target
from vitprune.envs.base import OBSERVATION_BOUND, Episodes, Observations
from vitprune.predictor.base import penalty
from vitprune.predictor.layers.actions import ACTIONS, Choices
from vitprune.predictor.layers.problem import LayerProblem, Outcome

SUMMARY = 10
# The entries whose scale is the same for every model: the layer's place, the last precision and its kind.
MODEL_FREE = [0, 8, 9]
# One for each precision, and then one for the layers still to come.
COLOURS = np.array([(47, 111, 159), (240, 150, 60), (214, 96, 77), (90, 160, 90), (225, 225, 225)], np.uint8)
BAR_WIDTH_PIXELS, BAR_HEIGHT_PIXELS = 8, 64


class LayerEpisodes(Episodes):
    action_count = ACTIONS
    observation_size = SUMMARY + 3 * ACTIONS
    limit_names = ("speedup", "fewer_params", "max_size_mb")

    def __init__(self, problem: LayerProblem) -> None:
        self.problem = problem
        self._error_unit = float(problem.outcome(problem.smallest).squared_error) + 1e-12

    def reset(self, count: int, limits: Floats | None = None) -> Observations:
        self.position = 0
        self.rows = np.tile(self.problem.actions.dense, (count, 1))
        self.outcome = self.problem.outcome(self.rows)
        self._look_ahead()
        return self._observe()

    def step(self, actions: Choices) -> tuple[Observations, Floats]:
        """An action that would put the target out of reach is replaced by the best one that would not."""
        rows, before = np.arange(len(self.rows)), self.outcome.value
        asked = self._option_of[actions]
        allowed = self._beyond_reach <= self._beyond_reach.min(axis=1, keepdims=True)
        taken = np.where(
            allowed[rows, asked], asked, np.where(allowed, self._after.value, -np.inf).argmax(axis=1)
        )
        self.rows[:, self.position] = self._options[taken]
        self.outcome = Outcome(*(part[rows, taken] for part in self._after))
        self.position += 1
        self.is_success = self.outcome.shortfall == 0
        if not self.done:
            self._look_ahead()
        return self._observe(), self.outcome.value - before - self.done * penalty(self.outcome.shortfall)

    def draw_target(self, rng: np.random.Generator) -> Target:
        if not self.problem.maximises_accuracy:
            return Target()
        return Target(speedup=self.problem.greatest_speedup ** rng.uniform(0.1, 0.9))

    def render(self, index: int, mode: str) -> str | NDArray[np.uint8]:
        problem, row = self.problem, self.rows[index]
        if mode == "ansi":
            return f"{problem.decode(row)} ({problem.predict(row).speedup:.2f}x, predicted)"
        shapes = problem.actions.shapes(row)
        colours = COLOURS[np.where(np.arange(len(row)) < self.position, shapes.precisions, -1)]
        is_bar = np.linspace(1, 0, BAR_HEIGHT_PIXELS)[:, None] < shapes.outputs * shapes.runs
        return np.where(is_bar[..., None], colours, 255).repeat(BAR_WIDTH_PIXELS, axis=1).astype(np.uint8)

    def _observe(self) -> Observations:
        problem, now, after = self.problem, self.outcome, self._after
        layers = len(problem.actions)
        previous = self.rows[:, max(self.position - 1, 0)] % len(PRECISIONS)
        summary = [
            self.position / layers,
            np.sqrt(now.squared_error / self._error_unit),
            *now.shares.T,
            *(now.shares / problem.limits).T - 1,
            self.position > 0 and previous == PRECISIONS.index("int8"),
            problem.actions.profile.layers[min(self.position, layers - 1)].is_convolution,
        ]
        error = np.maximum(after.squared_error - now.squared_error[:, None], 0) / self._error_unit
        saved = problem.cost(now)[:, None] - problem.cost(after)
        by_option = (np.sqrt(layers * error), np.cbrt(layers * saved), self._beyond_reach > 0)
        columns = [np.broadcast_to(each, len(self.rows))[:, None] for each in summary]
        columns += [each[:, self._option_of] * (not self.done) for each in by_option]
        return np.hstack(columns).clip(-OBSERVATION_BOUND, OBSERVATION_BOUND).astype(np.float32)

    def _look_ahead(self) -> None:
        problem, layer = self.problem, self.position
        self._options, self._option_of = np.unique(problem.actions.effective[layer], return_inverse=True)
        plans = np.repeat(self.rows[:, None], len(self._options), axis=1)
        plans[..., layer] = self._options
        self._after = problem.outcome(plans)
        plans[..., layer + 1 :] = problem.smallest[layer + 1 :]
        self._beyond_reach = problem.outcome(plans).shortfall


def play(problem: LayerProblem, actions: Choices) -> Choices:
    """The plans that these rows of actions end in."""
    episodes = LayerEpisodes(problem)
    episodes.reset(len(actions))
    for column in actions.T:
        episodes.step(column)
    return episodes.rows
