"""The Gymnasium environment JointCompress-v0."""

from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import gymnasium
import numpy as np

from vitprune.core.errors import InputError
from vitprune.core.joint import JointProfile
from vitprune.core.storage import coerce
from vitprune.core.target import Target
from vitprune.envs import bundled
from vitprune.envs.dynamics import Observations
from vitprune.envs.joint.dynamics import Episodes, observation_space
from vitprune.predictor.joint.problem import JointProblem, Reward
from vitprune.predictor.joint.reach import greatest_speedup
from vitprune.predictor.joint.space import ACTIONS


class JointCompressEnv(gymnasium.Env[Observations, np.int64]):
    """Choose each layer's width and precision, so that a model meets a target and loses the least.

    An episode walks the convolutions and linear layers in the order in which they run.

    **Actions.** `Discrete(36)`: 4 times a level, plus a precision. Levels 0 to 7 keep 8/8 down to 1/8 of the
    channels, and level 8 removes a transformer's attention layer or GELU. The precisions are float32, int8,
    int4 and float16. Every action is legal. Only the first of the layers that share channels sets their
    width, and a precision without a kernel means float32. As in AMC, an action that would put the target
    out of reach gives way to the best one that does not.

    **Observations.** `Box(118)`, whatever the model. Ten numbers give the layer's place, the error so far,
    the shares of latency, parameters and size that are left and how far each is over its limit, whether the
    last layer is int8, and whether this one is a convolution. Three rows of 36 follow: each action's
    predicted harm, its saving, and whether it would put the target out of reach.

    **Rewards** sum to the plan's value less the dense model's. With `reward="target"`, that value is the
    predicted accuracy. With `reward="product"` it is HAD-MC's: the accuracy, times the speed-up to
    `latency_power`, times the compression to `size_power`. A missed target costs over 100 more.

    **Start.** The target is `reset`'s `options`, such as `{"speedup": 4}`, or else the `target` argument.
    Without either, a speed-up is drawn; the product reward needs none.

    **End.** After the last layer. `info` then has the `plan`, `is_success`, and `predicted_accuracy` and
    `predicted_speedup`.

    **Arguments.** `profile` is a `profile.json` of this environment, or the name of a bundled one.
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["ansi"], "render_fps": 4}  # type: ignore[misc]

    def __init__(
        self,
        profile: str | Path | JointProfile = bundled.JOINT_DEFAULT,
        target: Target | None = None,
        render_mode: str | None = None,
        **reward: Any,
    ) -> None:
        self._target, self.render_mode = target, render_mode
        self._problem = JointProblem.of(
            bundled.open_joint_profile(profile), Target(), reward=Reward.of(reward)
        )
        self._episodes = Episodes(self._problem, 1)
        self.observation_space, self.action_space = observation_space(), gymnasium.spaces.Discrete(ACTIONS)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observations, dict[str, Any]]:
        super().reset(seed=seed)
        target = coerce(Target, options) if options else self._target or self._drawn_target()
        if target.budget is not None or target.max_drop is not None:
            raise InputError("JointCompress-v0's target has a speedup, fewer_params or a max_size_mb.")
        if target != self._episodes.problem.target:
            self._episodes.problem = replace(self._problem, target=target)
        self._episodes = Episodes(self._episodes.problem, 1)
        return self._episodes.observe()[0], {"target": target}

    def step(self, action: np.int64) -> tuple[Observations, float, bool, bool, dict[str, Any]]:
        episodes, info = self._episodes, {}
        reward = float(episodes.step(np.array([action]))[0])
        if episodes.done:
            info = {
                "plan": self._problem.space.plan(episodes.choices[0]),
                "is_success": bool(episodes.outcome.shortfall[0] == 0),
                "predicted_accuracy": float(
                    self._problem.fidelity.accuracy(episodes.outcome.squared_error)[0]
                ),
                "predicted_speedup": float(1 / episodes.outcome.shares[0, 0]),
            }
        return episodes.observe()[0], reward, episodes.done, False, info

    def render(self) -> Any:
        plan = self._problem.space.plan(self._episodes.choices[0])
        return (
            f"{plan} ({1 / self._episodes.outcome.shares[0, 0]:.2f}x, predicted)"
            if self.render_mode
            else None
        )

    def _drawn_target(self) -> Target:
        if self._problem.reward.reward == "product":
            return Target()
        return Target(speedup=greatest_speedup(self._problem) ** self.np_random.uniform(0.1, 0.9))
