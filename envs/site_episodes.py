"""The episodes of ViTPrune-v0, whose units are sites."""

from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from vitprune.core.plan import ATTENTION_SITES, GELU_SITES, Floats, Masks
from vitprune.core.target import BYTES_PER_MB
from vitprune.envs.episodes import Episodes, State
from vitprune.predictor.problem import BUDGET, DROP, PARAMS, SIZE, SPEEDUP, Problem, total_shortfall

# Where the entries that a policy reads by name begin. Each group of gaps has one entry for each limit.
PLACE, LIMITS_SET, GAPS_NOW, GAPS_IF_KEPT = 0, 13, 17, 25

MAX_DRAWN_SPEEDUP, MAX_DRAWN_DROP, MAX_DRAWN_SHARE = 2.5, 20, 0.5
# Speed-ups need the finest decisions, since a budget or a size only counts sites.
LIMIT_PROBABILITIES = {SPEEDUP: 0.7, DROP: 0.1, BUDGET: 0.1, SIZE: 0.1}

KEPT, REMOVED, CURRENT, AHEAD = range(4)
SIGNS = np.array(["#", "-", "?", "."])
COLOURS = np.array([(47, 111, 159), (214, 96, 77), (240, 190, 60), (225, 225, 225)], dtype=np.uint8)
CELL_PIXELS, GAP_PIXELS = 32, 2


class SiteEpisodes(Episodes):
    action_count = 2
    observation_size = 37
    limit_names: ClassVar[tuple[str, ...]] = ("speedup", "max_drop", "budget", "max_size_mb")
    returns_dense_value = True

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        # Row `site` marks that site and all later ones.
        self._from_site = ~np.tri(problem.steps + 1, problem.steps, -1, dtype=bool)
        outcome = problem.outcome(np.eye(problem.steps + 1, problem.steps, dtype=bool))
        alone, dense = outcome.at(np.s_[:-1]), outcome.at(-1)
        prices = (alone.drop_points - dense.drop_points) / np.maximum(
            dense.latency_share - alone.latency_share, 1e-6
        )
        # Entry (i, j) says that site j, removed alone, loses fewer points for the time that it saves than i.
        self._is_cheaper = prices[None, :] < prices[:, None]

    def render(self, index: int, mode: str) -> str | NDArray[np.uint8]:
        mask, sites = self.rows[index], np.arange(self.problem.steps)
        states = np.select(
            [sites > self.position, sites == self.position, mask], [AHEAD, CURRENT, REMOVED], KEPT
        )
        grid = states.reshape(-1, 2).T
        if mode == "rgb_array":
            cells = np.full((*grid.shape, CELL_PIXELS, CELL_PIXELS, 3), 255, dtype=np.uint8)
            cells[:, :, GAP_PIXELS:-GAP_PIXELS, GAP_PIXELS:-GAP_PIXELS] = COLOURS[grid][:, :, None, None]
            return np.vstack([np.hstack(list(row)) for row in cells])
        attention, gelu = (" ".join(row) for row in SIGNS[grid])
        predicted = self.problem.predict(mask)
        figures = f"predicted {predicted.speedup:.2f}x, {predicted.accuracy:.1f}%"
        return f"attention {attention}\nGELU      {gelu}\n{figures}\n"

    def _good_plans(self) -> Masks:
        return self._is_cheaper

    def _state(self) -> State:
        problem, masks, site = self.problem, self.rows, min(self.position, self.problem.steps - 1)
        this_site = np.arange(problem.steps) == self.position
        futures = np.stack(
            [
                masks,
                masks | this_site,
                self._remove_all_from(self.position),
                self._remove_all_from(min(self.position + 1, problem.steps)),
                masks | (self._from_site[site + 1] & self._is_cheaper[site]),
            ]
        )
        outcomes = problem.outcome(futures)
        now, if_removed, at_most = map(outcomes.at, range(3))
        gaps = problem.gaps(outcomes, self.limits)
        gaps_now, _, _, gaps_if_kept, gaps_with_cheaper = gaps[..., :PARAMS]

        columns = [
            np.full(len(masks), self.position / problem.steps),
            np.full(len(masks), self.position % 2),
            masks[ATTENTION_SITES].mean(axis=1),
            masks[GELU_SITES].mean(axis=1),
            np.arcsinh(now.drop_points) / 2,
            1 - now.latency_share,
            1 - now.size_share,
            np.arcsinh(if_removed.drop_points - now.drop_points),
            (now.latency_share - if_removed.latency_share) * problem.steps / 2,
            (now.size_share - if_removed.size_share) * problem.steps / 2,
            np.arcsinh(at_most.drop_points - now.drop_points) / 2,
            now.latency_share - at_most.latency_share,
            now.size_share - at_most.size_share,
            ~np.isnan(self.limits[:, :PARAMS]),
            # In units of about one site, and steep near 0, where a gap's sign settles the action.
            np.arcsinh(gaps_now * problem.steps),
            np.sign(gaps_now),
            np.arcsinh(gaps_if_kept * problem.steps),
            np.sign(gaps_if_kept),
            np.arcsinh(gaps_with_cheaper * problem.steps),
        ]
        return State(columns, now, total_shortfall(gaps[0], gaps[2], at_most.lacks_attention))

    def _remove_all_from(self, site: int) -> Masks:
        """The most that can still go, sparing the next attention layer where none has been kept."""
        masks = self.rows | self._from_site[site]
        next_attention = site + site % 2
        if next_attention < self.problem.steps:
            masks[masks[ATTENTION_SITES].all(axis=1), next_attention] = False
        return masks


def draw_limits(problem: Problem, rng: np.random.Generator, count: int) -> Floats:
    """Returns rows of `Target.limits` to train a policy on, each with one limit of any kind."""
    drawn, dense = np.full((count, len(problem.limits)), np.nan), problem.outcome(problem.units.dense)
    drawn[:, SPEEDUP] = rng.uniform(1, np.clip(problem.greatest_speedup, 1, MAX_DRAWN_SPEEDUP), count)
    drawn[:, DROP] = dense.drop_points + rng.uniform(0, MAX_DRAWN_DROP, count)
    drawn[:, BUDGET] = rng.integers(0, int(MAX_DRAWN_SHARE * problem.steps) + 1, count)
    dense_mb = dense.size_share * problem.profile.size_bytes / BYTES_PER_MB
    drawn[:, SIZE] = dense_mb * rng.uniform(1 - MAX_DRAWN_SHARE, 1, count)
    kinds = rng.choice(list(LIMIT_PROBABILITIES), count, p=list(LIMIT_PROBABILITIES.values()))
    return np.where(kinds[:, None] == np.arange(len(problem.limits)), drawn, np.nan)
