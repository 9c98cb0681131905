"""The command line under `torchrun`. The Python API joins no process group, since its caller may have one."""

import os
from collections.abc import Callable
from typing import Any

from vitprune import commands
from vitprune.core.config import Config


def start(command: Callable[..., int], arguments: dict[str, Any]) -> int:
    """Only `run` is shared; the first process does any other command alone."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        return command(**arguments)
    if command is not commands.run:
        return command(**arguments) if os.environ["RANK"] == "0" else commands.DONE
    from vitprune.scale.torchrun import process_group

    with process_group(arguments.get("device", Config.device)) as rank:
        if rank.group.rank == 0:
            return command(**arguments)
        rank.serve()
        return commands.DONE
