"""ViTPrune-v0."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from vitprune.core.profile import Profile
from vitprune.core.target import Target
from vitprune.envs import bundled
from vitprune.envs.drawing import RENDER_MODES, check_render_mode, draw
from vitprune.envs.dynamics import Episodes, Observations, observation_space
from vitprune.envs.targets import as_target, start_target
from vitprune.predictor.fit import build_problem

__all__ = ["ViTPruneEnv"]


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
    - `profile`: a run's `profile.json`, or a bundled profile's name. The default is DINOv2-small on a CPU.
    - `target`: a `Target`, or a mapping of its fields, for every episode.
    - `render_mode`: `ansi` or `rgb_array`. Both show the attention layers over the GELUs. A site is kept
      (`#`, blue), removed (`-`, red), being decided (`?`, yellow) or still ahead (`.`, grey).
    """

    metadata = {"render_modes": RENDER_MODES, "render_fps": 4}  # noqa: RUF012

    def __init__(
        self,
        profile: str | Path | Profile = bundled.DEFAULT,
        target: Target | Mapping[str, Any] | None = None,
        render_mode: str | None = None,
    ) -> None:
        check_render_mode(render_mode)
        self.render_mode = render_mode
        self._episodes = Episodes(build_problem(bundled.open_profile(profile), as_target(target)))
        self.action_space = gymnasium.spaces.Discrete(2)
        self.observation_space = observation_space()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observations, dict[str, Any]]:
        super().reset(seed=seed)
        target = start_target(self._episodes.problem, options, self.np_random)
        return self._episodes.reset(target.limits()[None])[0], {"target": target}

    def step(self, action: np.int64) -> tuple[Observations, float, bool, bool, dict[str, Any]]:
        if self._episodes.done:
            raise gymnasium.error.ResetNeeded("The episode has ended. Call reset() before the next step.")
        observations, rewards = self._episodes.step(np.asarray(action).reshape(1))
        done = self._episodes.done
        info: dict[str, Any] = (
            {key: column.item() for key, column in self._episodes.ends().items()} if done else {}
        )
        return observations[0], float(rewards[0]), done, False, info

    def render(self) -> Any:
        return draw(self._episodes, 0, self.render_mode) if self.render_mode else None
