"""Make a trained vision model faster, and measure what that gains and costs."""

from typing import TYPE_CHECKING, Any

import gymnasium

from vitprune.core.errors import InputError, VitpruneError
from vitprune.core.plan import Plan
from vitprune.core.progress import Progress
from vitprune.core.result import Result
from vitprune.core.target import Target

if TYPE_CHECKING:
    from vitprune.api import apply, compress, fuse, load, optimize

__all__ = [
    "InputError",
    "Plan",
    "Progress",
    "Result",
    "Target",
    "VitpruneError",
    "apply",
    "compress",
    "fuse",
    "load",
    "optimize",
]

gymnasium.register(
    "ViTPrune-v0",
    entry_point="vitprune.envs.vit_prune:ViTPruneEnv",
    vector_entry_point="vitprune.envs.vector:ViTPruneVectorEnv",
)
gymnasium.register(
    "ViTPrune-v1",
    entry_point="vitprune.envs.vit_prune:ViTPruneLookaheadEnv",
    vector_entry_point="vitprune.envs.vector:ViTPruneLookaheadVectorEnv",
)
gymnasium.register("JointCompress-v0", entry_point="vitprune.envs.joint_compress:JointCompressEnv")
gymnasium.register("JointCompress-v1", entry_point="vitprune.envs.joint_compress:JointCompressLookaheadEnv")


def __getattr__(name: str) -> Any:
    # These need torch, which takes seconds to import.
    if name in ("apply", "compress", "fuse", "load", "optimize"):
        from vitprune import api

        return getattr(api, name)
    raise AttributeError(f"module 'vitprune' has no attribute {name!r}")
