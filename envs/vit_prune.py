"""ViTPrune-v0."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from vitprune.core.errors import InputError
from vitprune.core.plan import Plan
from vitprune.core.profile import Profile
from vitprune.core.storage import read_json
from vitprune.core.target import Target
from vitprune.envs.dynamics import Episodes, Observations, observation_space
from vitprune.predictor.fit import build_problem

__all__ = ["ViTPruneEnv"]

BUNDLED_PROFILE = Path(__file__).with_name("profiles") / "dinov2-small-cifar10.json"
GREATEST_DRAWN_SPEEDUP = 2.5


class ViTPruneEnv(gymnasium.Env[Observations, np.int64]):
    """Decide, layer by layer, what to remove from a vision transformer.

    An episode visits the 2L sites in order: attention 0, GELU 0, attention 1, and so on. Accuracy and
    latency are predicted from a profile of measurements, so a step runs no model.

    ## Actions
    `Discrete(2)`: 0 keeps the site and 1 removes it. Both are always legal.

    ## Observations
    37 floats, whatever L is. Shares are of the dense model's figure. Points and gaps pass through asinh.

    | Index | Meaning |
    |---|---|
    | 0, 1 | Share of the sites visited; 1 at a GELU and 0 at an attention layer |
    | 2, 3 | Share of the attention layers, and of the GELUs, removed so far |
    | 4-6 | So far: points lost, share of latency saved, share of size saved |
    | 7-9 | What removing this site adds to those three |
    | 10-12 | What removing all remaining sites adds to those three |
    | 13-16 | Which limits the target sets: speed-up, drop, budget, size |
    | 17-24 | The gap to each limit now (above 0 when short of it), then its sign |
    | 25-32 | The gaps if this site stays and all later ones go, then their signs |
    | 33-36 | The gaps if only those later sites go that are better bargains than this one |

    ## Rewards
    They sum to the predicted accuracy in percent, less a penalty of over 100 for a plan that misses the
    target or keeps no attention layer. Under a target of `max_drop` alone, the percentage of latency
    saved takes accuracy's place. A step pays what its action changed, the penalty falls as soon as a
    miss is certain, and the last step adds the dense model's accuracy.

    ## Start
    `reset(options={"speedup": 1.5})` names the target by `Target`'s fields; `options={"target": target}`
    works too. Without options, it is the constructor's target, or else a speed-up drawn from 1 to 2.5.

    ## End
    The episode terminates after the last site. Its last `info` holds `plan`, `predicted_accuracy`,
    `predicted_speedup` and `is_success`.

    ## Arguments
    - `profile`: a run's `profile.json`. The default was measured on DINOv2-small and CIFAR-10.
    - `target`: a `Target`, or a mapping of its fields, for every episode.
    """

    def __init__(
        self,
        profile: str | Path | Profile = BUNDLED_PROFILE,
        target: Target | Mapping[str, Any] | None = None,
        render_mode: str | None = None,
    ) -> None:
        if render_mode is not None:
            raise InputError(f"ViTPrune-v0 draws nothing, so render_mode must be None, not {render_mode!r}.")
        if not isinstance(profile, Profile):
            profile = read_json(Path(profile), Profile)
        self._problem = build_problem(profile, _as_target(target))
        self._episodes = Episodes(self._problem)
        self.action_space = gymnasium.spaces.Discrete(2)
        self.observation_space = observation_space()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observations, dict[str, Any]]:
        super().reset(seed=seed)
        target = _as_target(options.get("target", options)) if options else self._problem.target
        if target == Target():
            greatest = self._problem.costs.greatest_speedup
            target = Target(speedup=self.np_random.uniform(1, np.clip(greatest, 1, GREATEST_DRAWN_SPEEDUP)))
        return self._episodes.reset(target.limits()[None])[0], {"target": target}

    def step(self, action: np.int64) -> tuple[Observations, float, bool, bool, dict[str, Any]]:
        if self._episodes.done:
            raise gymnasium.error.ResetNeeded("The episode has ended. Call reset() before the next step.")
        observations, rewards = self._episodes.step(np.asarray(action).reshape(1))
        return observations[0], float(rewards[0]), self._episodes.done, False, self._info()

    def _info(self) -> dict[str, Any]:
        if not self._episodes.done:
            return {}
        mask = self._episodes.masks[0]
        return {
            "plan": Plan.from_mask(mask),
            "predicted_accuracy": float(self._problem.predictor.accuracy(mask)),
            "predicted_speedup": float(self._problem.costs.speedup(mask)),
            "is_success": bool(self._episodes.on_course[0]),
        }


def _as_target(target: Target | Mapping[str, Any] | None) -> Target:
    if isinstance(target, Target):
        return target
    try:
        return Target(**(target or {}))
    except TypeError:
        raise InputError(
            f"A target gives numbers for speedup, max_drop, budget or max_size_mb, not {target!r}."
        ) from None
