"""Every searcher, by the name that `--algo` and `--compare` know it by."""

from vitprune.agents import map as map_enumeration
from vitprune.agents import ppo, tpe
from vitprune.agents.base import Searcher

SEARCHERS: dict[str, Searcher] = {
    "ppo": ppo.search,
    "map": map_enumeration.search,
    "tpe": tpe.search,
}
