"""Every searcher, by its name in `--algo` and `--compare`, and the lookup of a user's own."""

import inspect
import os
import pkgutil
import sys
from collections.abc import Mapping
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from vitprune.agents import amc, cem, decore, dqn, evo, exact, greedy, haq, ppo, random, tpe, uniform
from vitprune.agents import map as map_enumeration
from vitprune.agents.base import Searcher
from vitprune.agents.trained import TrainedAgent
from vitprune.core.errors import InputError, first_line

SEARCHERS: dict[str, type[Searcher]] = {
    "ppo": ppo.Ppo,
    "dqn": dqn.Dqn,
    "tpe": tpe.Tpe,
    "map": map_enumeration.MapEnumeration,
    "greedy": greedy.Greedy,
    "evo": evo.Evolution,
    "cem": cem.CrossEntropy,
    "random": random.Random,
    "exact": exact.Exact,
    "uniform": uniform.Uniform,
    "amc": amc.Amc,
    "haq": haq.Haq,
    "decore": decore.Decore,
}


def searchers_for(env: str) -> dict[str, type[Searcher]]:
    return {name: kind for name, kind in SEARCHERS.items() if env in kind.environments}


def searcher_class(name: str, env: str, flags: str, objects: Mapping[str, Any]) -> type[Searcher]:
    """Returns the searcher that `flags` name: one of ours, a module:Class, or one of a caller's `objects`."""
    advice = f"In {env}, {flags} {', '.join(searchers_for(env))}, or your Searcher as module:Class"
    kind = _imported(name, advice) if ":" in name else objects.get(name) or SEARCHERS.get(name)
    kind = TrainedAgent.of(kind) if isinstance(kind, BaseAlgorithm) else kind
    if not (isinstance(kind, type) and issubclass(kind, Searcher) and env in kind.environments):
        raise InputError(f"{advice}, not {name}.")
    if inspect.isabstract(kind) or len(inspect.signature(kind.search).parameters) != 1:
        raise InputError(f"{name} needs a search method that takes no argument. Write it as search(self).")
    return kind


def _imported(name: str, advice: str) -> Any:
    # An installed command does not look in the working directory, as `python` does.
    sys.path.append(os.curdir)
    # Python would go on looking in the directory that this path first meant.
    sys.path_importer_cache.pop(os.curdir, None)
    try:
        return pkgutil.resolve_name(name)
    # The user's module can fail in any way.
    except Exception as error:
        raise InputError(f"{advice}. {name} fails: {first_line(error)}.") from error
    finally:
        sys.path.remove(os.curdir)
