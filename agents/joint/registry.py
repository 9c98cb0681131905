"""JointCompress-v0's searchers, by the names that `--algo` and `--compare` know them by."""

from vitprune.agents.joint import learners, simple
from vitprune.agents.joint.base import Searcher

SEARCHERS: dict[str, Searcher] = {
    "ppo": learners.ppo,
    "dqn": learners.dqn,
    "tpe": simple.tpe,
    "greedy": simple.greedy,
    "random": simple.random,
    "uniform": simple.uniform,
    "amc": learners.amc,
    "haq": learners.haq,
    "decore": simple.decore,
}
