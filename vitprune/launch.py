"""The command line under `torchrun`. The Python functions never join a team, for the caller's may exist."""

import os
from collections.abc import Callable
from typing import Any

from vitprune import commands
from vitprune.core.config import JOINT_ENV, Config
from vitprune.core.errors import InputError


def start(command: Callable[..., int], arguments: dict[str, Any]) -> int:
    """Only `run` is shared; the first process does any other command alone."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        return command(**arguments)
    if arguments.get("env") == JOINT_ENV:
        raise InputError(f"{JOINT_ENV} runs in one process. Start it without torchrun.")
    if command is not commands.run:
        return command(**arguments) if os.environ["RANK"] == "0" else commands.DONE
    from vitprune.stages.crew import joined

    with joined(arguments.get("device", Config.device)) as crew:
        if crew.team.rank == 0:
            return command(**arguments)
        crew.follow()
        return commands.DONE
