"""Starts a command: in one process or under `torchrun`, and so that SIGTERM ends it as cleanly as Ctrl-C.

The Python API does neither, since its caller may have a process group and signal handlers of its own.
"""

import os
import signal
import threading
from collections.abc import Callable
from typing import Any

from vitprune.cli import run
from vitprune.cli.output import DONE
from vitprune.core.config import Config


class Terminated(KeyboardInterrupt):
    """SIGTERM, which job schedulers and `docker stop` send."""


def start(command: Callable[..., int], arguments: dict[str, Any]) -> int:
    """Only `run` is shared; the first process does any other command alone."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        return _stoppable(command, arguments)
    if command is not run.execute:
        return _stoppable(command, arguments) if os.environ["RANK"] == "0" else DONE
    from vitprune.runtimes.devices import training_device
    from vitprune.scale.torchrun import process_group

    device = training_device(arguments.get("train_device"), arguments.get("device", Config.device))
    with process_group(device) as rank:
        if rank.group.rank == 0:
            return _stoppable(command, arguments)
        rank.serve()
        return DONE


def _stoppable(command: Callable[..., int], arguments: dict[str, Any]) -> int:
    def terminate(*_: object) -> None:
        raise Terminated

    if threading.current_thread() is not threading.main_thread():
        return command(**arguments)
    before = signal.signal(signal.SIGTERM, terminate)
    try:
        return command(**arguments)
    finally:
        signal.signal(signal.SIGTERM, before)
