"""The quickest whole runs of both environments."""

import tests.fake_runtime  # noqa: F401
from vitprune.core.config import DEPTH_ENV, JOINT_ENV

SEARCH = [
    "--algo",
    "greedy",
    "--compare",
    "none",
    "--evaluations",
    "1",
    "--epochs",
    "1",
    "--num-threads",
    "1",
]
TARGETS = {
    DEPTH_ENV: ["--runtime", "fake", "--budget", "2"],
    JOINT_ENV: ["--runtime", "fake", "--levers", "width", "--fewer-params", "20"],
}


def searched(env, model_flags, data):
    return ["run", "--env", env, *model_flags, "--data", str(data), *SEARCH, *TARGETS[env]]
