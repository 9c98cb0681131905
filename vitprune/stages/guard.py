"""What surrounds any run: its threads and seed, and what becomes of its journal when it ends."""

import errno
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

import torch

from vitprune.core.config import Config
from vitprune.core.errors import VitpruneError
from vitprune.core.profile import Deployment
from vitprune.core.storage import write_failure
from vitprune.outputs.journal import Journal
from vitprune.outputs.run_folder import CONFIG, UNFINISHED, RunFolder
from vitprune.pruning.portions import is_out_of_memory
from vitprune.runtimes.runners import torch_threads


@contextmanager
def guarded(
    config: Config, deployment: Deployment, journal: Journal, salvage: Callable[[RunFolder], None]
) -> Iterator[None]:
    # Leaving inference mode also turns gradients on, whatever the caller had set.
    with closing(journal), torch_threads(deployment.threads), torch.inference_mode(False):
        torch.manual_seed(config.seed)
        try:
            yield
        except KeyboardInterrupt:
            if journal.folder:
                salvage(RunFolder(journal.folder.parent))
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise write_failure(error.filename or "a file", error) from error
            if is_out_of_memory(error):
                raise VitpruneError(
                    f"--device {config.device} ran out of memory. Lower --batch-size or --img-size"
                    + ("." if config.is_joint else ", or share the images among more devices with torchrun.")
                ) from error
            raise
        # After --stop-after, the measurements still serve the run's later stages.
        if config.on_profile_alone or not config.stop_after:
            journal.discard()


def take_up(config: Config, journal: Journal) -> None:
    """Opens the journal of a run that was stopped."""
    if config.out and all((config.out / name).exists() for name in (CONFIG, UNFINISHED)):
        journal.open(config.out)
