"""Make a trained vision model faster, and measure what that gains and costs."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gymnasium

from vitprune.core.config import TABLE_ENVS
from vitprune.core.errors import InputError, VitpruneError
from vitprune.core.plan import Plan
from vitprune.core.progress import Progress
from vitprune.core.result import Result
from vitprune.core.target import Target

if TYPE_CHECKING:
    from vitprune.agents.base import Searcher
    from vitprune.api import apply, compress, fuse, leaderboard, load, optimize
    from vitprune.envs.sb3 import Sb3VecEnv

__all__ = [
    "InputError",
    "Plan",
    "Progress",
    "Result",
    "Sb3VecEnv",
    "Searcher",
    "Target",
    "VitpruneError",
    "apply",
    "compress",
    "fuse",
    "leaderboard",
    "load",
    "optimize",
]

# A checkout without symlinks, as on Windows, has agents, envs, predictor and pruning only at its top level.
if not Path(__file__).with_name("envs").is_dir():
    __path__.append(str(Path(__file__).parents[1]))

# These need torch or SciPy, which take seconds to import.
_LAZY = dict.fromkeys(("apply", "compress", "fuse", "leaderboard", "load", "optimize"), "api")
_LAZY |= {"Searcher": "agents.base", "Sb3VecEnv": "envs.sb3"}


def _register(name: str, module: str, kind: str, **arguments: str) -> None:
    entry_point, vector = f"vitprune.envs.{module}:{kind}Env", f"vitprune.envs.vector:{kind}VectorEnv"
    gymnasium.register(name, entry_point, vector_entry_point=vector, kwargs=arguments)


_register("ViTPrune-v0", "vit_prune", "ViTPrune")
_register("JointCompress-v0", "joint_compress", "JointCompress")
for _name, _table in TABLE_ENVS.items():
    _register(_name, "measured", "MeasuredPlans", table=_table)


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'vitprune' has no attribute {name!r}")
    return getattr(import_module(f"vitprune.{_LAZY[name]}"), name)
