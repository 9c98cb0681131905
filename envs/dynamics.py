"""The rules of ViTPrune-v0, for any number of episodes in lockstep."""

from dataclasses import fields
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from vitprune.core.plan import ATTENTION_SITES, GELU_SITES, Floats, Masks, Plan
from vitprune.core.problem import Outcome, Problem, penalty, total_shortfall, value

REMOVE = 1

# A saved policy names this version, and any change to the observation must raise it.
OBSERVATION_VERSION = 1
OBSERVATION_SIZE = 37
OBSERVATION_BOUND = 5.0
# Where the entries that a policy reads by name begin. Each group of gaps has one entry for each limit.
PLACE, LIMITS_SET, GAPS_NOW, GAPS_IF_KEPT = 0, 13, 17, 25

Observations = NDArray[np.float32]


def observation_space() -> spaces.Space[Any]:
    return spaces.Box(-OBSERVATION_BOUND, OBSERVATION_BOUND, (OBSERVATION_SIZE,), np.float32)


class Episodes:
    """Episodes that all stand at the same site. `limits` holds one row of `Target.limits` for each."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        # Row `site` marks that site and all later ones.
        self._from_site = ~np.tri(problem.sites + 1, problem.sites, -1, dtype=bool)
        self._cheaper_later = self._from_site[1:] & _is_cheaper(problem)

    @property
    def done(self) -> bool:
        return self.site == self.problem.sites

    def reset(self, limits: Floats) -> Observations:
        self.limits = limits
        self.site = 0
        self.masks: Masks = np.zeros((len(limits), self.problem.sites), dtype=bool)
        self._paid = np.zeros(len(limits))
        self.dense_value = value(self.problem.outcome(self.masks[0]), limits)
        return self._look()[0]

    def step(self, actions: np.ndarray) -> tuple[Observations, Floats]:
        self.masks[:, self.site] = actions == REMOVE
        self.site += 1
        observations, worth = self._look()
        # The dense model's worth is paid last, so that each step's reward is what its own action changed.
        earned = worth if self.done else worth - self.dense_value
        rewards, self._paid = earned - self._paid, earned
        return observations, rewards

    def ends(self) -> dict[str, np.ndarray]:
        """The last `info` of the episodes, as columns."""
        return {
            "plan": np.array([Plan.from_mask(mask) for mask in self.masks]),
            "predicted_accuracy": self.problem.predictor.accuracy(self.masks),
            "predicted_speedup": self.problem.costs.speedup(self.masks),
            "is_success": self.on_course,
        }

    def _look(self) -> tuple[Observations, Floats]:
        """The observation, and the plan's value so far less the penalty for a miss that is now certain."""
        problem, masks, site = self.problem, self.masks, min(self.site, self.problem.sites - 1)
        this_site = np.arange(problem.sites) == self.site
        futures = np.stack(
            [
                masks,
                masks | this_site,
                self._remove_all_from(self.site),
                self._remove_all_from(min(self.site + 1, problem.sites)),
                masks | self._cheaper_later[site],
            ]
        )
        outcomes = problem.outcome(futures)
        now, if_removed, utmost = (_pick(outcomes, index) for index in range(3))
        gaps_now, _, gaps_utmost, gaps_if_kept, gaps_with_cheaper = problem.gaps(outcomes, self.limits)

        columns = [
            np.full(len(masks), self.site / problem.sites),
            np.full(len(masks), self.site % 2),
            masks[ATTENTION_SITES].mean(axis=1),
            masks[GELU_SITES].mean(axis=1),
            np.arcsinh(now.drop_points) / 2,
            1 - now.latency_share,
            1 - now.size_share,
            np.arcsinh(if_removed.drop_points - now.drop_points),
            (now.latency_share - if_removed.latency_share) * problem.sites / 2,
            (now.size_share - if_removed.size_share) * problem.sites / 2,
            np.arcsinh(utmost.drop_points - now.drop_points) / 2,
            now.latency_share - utmost.latency_share,
            now.size_share - utmost.size_share,
            ~np.isnan(self.limits),
            # In units of about one site, and steep near 0, where a gap's sign settles the action.
            np.arcsinh(gaps_now * problem.sites),
            np.sign(gaps_now),
            np.arcsinh(gaps_if_kept * problem.sites),
            np.sign(gaps_if_kept),
            np.arcsinh(gaps_with_cheaper * problem.sites),
        ]
        observations = np.column_stack(columns).clip(-OBSERVATION_BOUND, OBSERVATION_BOUND).astype(np.float32)
        missed = total_shortfall(gaps_now, gaps_utmost, utmost.blind)
        self.on_course = missed == 0
        return observations, value(now, self.limits) - penalty(missed)

    def _remove_all_from(self, site: int) -> Masks:
        """The most that can still go, sparing the next attention layer where none has been kept."""
        masks = self.masks | self._from_site[site]
        next_attention = site + site % 2
        if next_attention < self.problem.sites:
            masks[masks[ATTENTION_SITES].all(axis=1), next_attention] = False
        return masks


def _is_cheaper(problem: Problem) -> Masks:
    """Entry (i, j): removed alone, site j loses fewer points for the time that it saves than site i."""
    alone = problem.outcome(np.eye(problem.sites, dtype=bool))
    saving = 1 / problem.costs.speedup(np.zeros(problem.sites, dtype=bool)) - alone.latency_share
    price = alone.drop_points / np.maximum(saving, 1e-6)
    return price[None, :] < price[:, None]


def _pick(outcomes: Outcome, index: int) -> Outcome:
    return Outcome(*(getattr(outcomes, field.name)[index] for field in fields(Outcome)))
