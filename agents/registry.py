"""Every searcher, by its name in `--algo` and `--compare`."""

from vitprune.agents import amc, decore, dqn, evo, exact, greedy, haq, ppo, random, tpe, uniform
from vitprune.agents import map as map_enumeration
from vitprune.agents.base import Searcher
from vitprune.predictor.base import Problem

SEARCHERS: dict[str, type[Searcher]] = {
    "ppo": ppo.Ppo,
    "dqn": dqn.Dqn,
    "tpe": tpe.Tpe,
    "map": map_enumeration.MapEnumeration,
    "greedy": greedy.Greedy,
    "evo": evo.Evolution,
    "random": random.Random,
    "exact": exact.Exact,
    "uniform": uniform.Uniform,
    "amc": amc.Amc,
    "haq": haq.Haq,
    "decore": decore.Decore,
}


def searchers_for(problem_type: type[Problem]) -> dict[str, type[Searcher]]:
    return {name: kind for name, kind in SEARCHERS.items() if issubclass(problem_type, kind.problem_type)}
