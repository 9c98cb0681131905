"""The dynamics of ViTPrune-v0."""

from dataclasses import fields

import numpy as np
from numpy.typing import NDArray

from vitprune.core.plan import ATTENTION_SITES, GELU_SITES, Floats, Masks
from vitprune.core.target import Target
from vitprune.envs.base import OBSERVATION_BOUND, Episodes, Observations
from vitprune.predictor.base import penalty
from vitprune.predictor.sites.problem import (
    BUDGET,
    DROP,
    SIZE,
    SPEEDUP,
    Outcome,
    SiteProblem,
    total_shortfall,
    value,
)

REMOVE = 1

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
    limit_names = ("speedup", "max_drop", "budget", "max_size_mb")

    def __init__(self, problem: SiteProblem) -> None:
        self.problem = problem
        # Row `site` marks that site and all later ones.
        self._from_site = ~np.tri(problem.steps + 1, problem.steps, -1, dtype=bool)
        self._cheaper_later = self._from_site[1:] & _is_cheaper(problem)

    def reset(self, count: int, limits: Floats | None = None) -> Observations:
        self.limits = limits = np.tile(self.problem.target.limits(), (count, 1)) if limits is None else limits
        self.position = 0
        self.rows = np.zeros((count, self.problem.steps), dtype=bool)
        self._rewarded = np.zeros(len(limits))
        self.dense_value = value(self.problem.outcome(self.rows[0]), limits)
        return self._observe()[0]

    def step(self, actions: np.ndarray) -> tuple[Observations, Floats]:
        self.rows[:, self.position] = actions == REMOVE
        self.position += 1
        observations, state_value = self._observe()
        # The dense model's value is rewarded last, so that each step's reward is what its own action changed.
        total = state_value if self.done else state_value - self.dense_value
        rewards, self._rewarded = total - self._rewarded, total
        return observations, rewards

    def draw_target(self, rng: np.random.Generator) -> Target:
        return Target(speedup=rng.uniform(*speedup_range(self.problem)))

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

    def _observe(self) -> tuple[Observations, Floats]:
        """The observation, and the plan's value so far less the penalty for a miss that is now certain."""
        problem, masks, site = self.problem, self.rows, min(self.position, self.problem.steps - 1)
        this_site = np.arange(problem.steps) == self.position
        futures = np.stack(
            [
                masks,
                masks | this_site,
                self._remove_all_from(self.position),
                self._remove_all_from(min(self.position + 1, problem.steps)),
                masks | self._cheaper_later[site],
            ]
        )
        outcomes = problem.outcome(futures)
        now, if_removed, at_most = (_pick(outcomes, index) for index in range(3))
        gaps_now, _, gaps_at_most, gaps_if_kept, gaps_with_cheaper = problem.gaps(outcomes, self.limits)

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
            ~np.isnan(self.limits),
            # In units of about one site, and steep near 0, where a gap's sign settles the action.
            np.arcsinh(gaps_now * problem.steps),
            np.sign(gaps_now),
            np.arcsinh(gaps_if_kept * problem.steps),
            np.sign(gaps_if_kept),
            np.arcsinh(gaps_with_cheaper * problem.steps),
        ]
        observations = np.column_stack(columns).clip(-OBSERVATION_BOUND, OBSERVATION_BOUND).astype(np.float32)
        missed = total_shortfall(gaps_now, gaps_at_most, at_most.lacks_attention)
        self.is_success = missed == 0
        return observations, value(now, self.limits) - penalty(missed)

    def _remove_all_from(self, site: int) -> Masks:
        """The most that can still go, sparing the next attention layer where none has been kept."""
        masks = self.rows | self._from_site[site]
        next_attention = site + site % 2
        if next_attention < self.problem.steps:
            masks[masks[ATTENTION_SITES].all(axis=1), next_attention] = False
        return masks


def speedup_range(problem: SiteProblem) -> tuple[float, float]:
    return 1.0, min(max(problem.greatest_speedup, 1.0), MAX_DRAWN_SPEEDUP)


def draw_limits(problem: SiteProblem, rng: np.random.Generator, count: int) -> Floats:
    """Rows of `Target.limits`, each with one limit of any kind."""
    drawn = np.empty((count, len(LIMIT_PROBABILITIES)))
    drawn[:, SPEEDUP] = rng.uniform(*speedup_range(problem), count)
    drawn[:, DROP] = problem.setting_points + rng.uniform(0, MAX_DRAWN_DROP, count)
    drawn[:, BUDGET] = rng.integers(0, int(MAX_DRAWN_SHARE * problem.steps) + 1, count)
    drawn[:, SIZE] = problem.dense_size_mb * rng.uniform(1 - MAX_DRAWN_SHARE, 1, count)
    kinds = rng.choice(list(LIMIT_PROBABILITIES), count, p=list(LIMIT_PROBABILITIES.values()))
    return np.where(kinds[:, None] == np.arange(len(LIMIT_PROBABILITIES)), drawn, np.nan)


def _is_cheaper(problem: SiteProblem) -> Masks:
    """Entry (i, j): removed alone, site j loses fewer points for the time that it saves than site i."""
    alone = problem.outcome(np.eye(problem.steps, dtype=bool))
    saving = 1 / problem.costs.speedup(np.zeros(problem.steps, dtype=bool)) - alone.latency_share
    ratio = alone.drop_points / np.maximum(saving, 1e-6)
    return ratio[None, :] < ratio[:, None]


def _pick(outcomes: Outcome, index: int) -> Outcome:
    return Outcome(*(getattr(outcomes, field.name)[index] for field in fields(Outcome)))
