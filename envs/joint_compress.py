"""JointCompress-v0."""

from typing import Any

from vitprune.core.config import JOINT_ENV
from vitprune.envs.plan_env import PlanEnv, TargetLike
from vitprune.envs.tasks import Profiles, Tasks
from vitprune.predictor.problem import Reward
from vitprune.store import bundled


class JointCompressEnv(PlanEnv):
    """An environment that chooses each layer's width and precision, after HAD-MC 2.0.

    An episode walks the convolutions and linear layers in the order in which they run.

    **Actions.** `Discrete(36)`: 4 times a level, plus a precision. Levels 0 to 7 keep 8/8 down to 1/8 of the
    channels, and level 8 removes a transformer's attention layer or GELU. The precisions are float32, int8,
    int4 and float16. Every action is legal. Only the first of the layers that share channels sets their
    width, and a precision without a kernel means float32. As in AMC, an action that would put the target
    out of reach is replaced by the best one that does not.

    **Observations.** `Box(118)`, whatever the model. Ten numbers give the layer's place, the error so far,
    the shares of latency, parameters and size that are left and how far each is over its limit, whether the
    last layer is int8, and whether this one is a convolution. Three rows of 36 follow: each action's
    predicted error, its saving, and whether it would put the target out of reach.

    With `lookahead`, two more rows of 36 follow. The later layers take their actions from the Lagrangian
    relaxation, at the least multiplier that meets the target. The first row has each action's reduced cost in
    that plan, which is 0 for the best. The second has how far the plan is then over its limit. Neither
    depends on the scale of the model's errors.

    **Rewards** sum to the plan's value less the dense model's. With `reward="target"`, that value is the
    predicted accuracy. With `reward="product"` it is HAD-MC's: the accuracy, times the speed-up to
    `latency_power`, times the compression to `size_power`. A missed target costs over 100 more.

    **Start.** The target is `reset`'s `options`, such as `{"speedup": 4}`, or else the `target` argument.
    Without either, a speed-up is drawn at which some plan still works; the product reward needs none.

    **End.** After the last layer. `info` then has the `plan`, `is_success`, and `predicted_accuracy` and
    `predicted_speedup`.

    **Arguments.** `profile` is a `profile.json` of this environment, the name of a bundled one, or any of
    `ViTPruneEnv`'s ways to draw one at `reset`. `target` is a `Target`, or a mapping, of `speedup`,
    `fewer_params` and `max_size_mb`. The `render_mode` `ansi` gives the plan as text, and `rgb_array` each
    layer's kept outputs in the colour of its precision.
    """

    def __init__(
        self,
        profile: Profiles = bundled.JOINT_DEFAULT,
        target: TargetLike = None,
        render_mode: str | None = None,
        lookahead: bool = False,
        **reward: Any,
    ) -> None:
        super().__init__(Tasks(profile, JOINT_ENV, Reward.of(reward)), target, render_mode, lookahead)
