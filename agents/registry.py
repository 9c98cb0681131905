"""Every searcher, by the name that `--algo` and `--compare` know it by."""

from vitprune.agents import dqn, exact, greedy, ppo, random, tpe
from vitprune.agents import map as map_enumeration
from vitprune.agents.base import Searcher

SEARCHERS: dict[str, Searcher] = {
    "ppo": ppo.search,
    "dqn": dqn.search,
    "tpe": tpe.search,
    "map": map_enumeration.search,
    "greedy": greedy.search,
    "random": random.search,
    "exact": exact.search,
}
