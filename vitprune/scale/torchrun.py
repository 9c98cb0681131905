"""A run under `torchrun`. Rank 0 runs the pipeline, and the other ranks join it for each collective job.

So only one process decides, writes and times, while the others wait for its next call.
"""

import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import distributed

from vitprune.core.budget import Budget
from vitprune.core.errors import InputError, VitpruneError
from vitprune.core.progress import SILENT, Progress
from vitprune.pruning.process_group import SINGLE_PROCESS, ProcessGroup, current_group
from vitprune.runtimes.devices import check_device, torch_threads
from vitprune.workload import Workload

# The other ranks wait through whole stages. torchrun itself ends them all when one dies.
TIMEOUT = timedelta(days=7)

Method = TypeVar("Method", bound=Callable[..., Any])
Load = Callable[[], Workload]


class Rank:
    """One process of the group. Rank 0 broadcasts calls: a method of this class with its arguments."""

    def __init__(self, group: ProcessGroup) -> None:
        self.group = group
        self.workload: Workload | None = None
        self._error = ""
        self._is_in_step = True
        self._replicas: dict[int, Replica] = {}

    def serve(self) -> None:
        while call := self.group.broadcast(cast(Any, None)):
            method, arguments = call
            method(self, *arguments)

    def load(self, here: Load, elsewhere: Load) -> Workload:
        """Loads in every process, and returns once all are idle."""
        self.group.broadcast((Rank._load, (elsewhere,)))
        workload = here()
        self.group.broadcast((Rank._errors, (workload.inputs_digest,)))
        for rank, error in enumerate(self._errors(None)):
            if error:
                raise InputError(f"In process {rank}: {error} Every machine needs the same model and data.")
        self.workload = workload
        return workload

    def call(self, replica: "Replica", name: str, arguments: tuple[Any, ...], local: dict[str, Any]) -> Any:
        self.group.broadcast((Rank._join, (type(replica), replica.number, replica.budget, name, arguments)))
        self._is_in_step = False
        with self._collective():
            result = getattr(replica, name)(*arguments, **local)
        self._is_in_step = True
        return result

    def shut_down(self) -> None:
        """After a failure inside a collective job, the others expect no call, and end with this process."""
        if self._is_in_step:
            with suppress(RuntimeError):
                self.group.broadcast(None)

    def _load(self, load: Load) -> None:
        try:
            self.workload = load()
        except VitpruneError as error:
            self._error = str(error)

    def _errors(self, digest: str | None) -> list[str]:
        if digest and self.workload and self.workload.inputs_digest != digest:
            self._error = "The weights, images or classes differ from those of process 0."
        errors = [""] * self.group.size
        distributed.all_gather_object(errors, self._error)
        return errors

    def _join(self, kind: "type[Replica]", number: int, budget: Budget, name: str, arguments: Any) -> None:
        assert self.workload
        if number not in self._replicas:
            self._replicas[number] = kind(self.workload, budget, SILENT)
        with self._collective():
            getattr(self._replicas[number], name)(*arguments)

    @contextmanager
    def _collective(self) -> Iterator[None]:
        """A machine's processes share the threads that rank 0 has to itself when it times."""
        assert self.workload
        threads = self.workload.deployment.threads // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        with torch_threads(max(threads, 1)), self.group.activated():
            yield


_rank_zero: list[Rank] = []


class Replica:
    """An object that every process has a copy of. Its `collective` methods run in all of them at once."""

    _numbers = itertools.count()

    def __init__(self, workload: Workload, budget: Budget, progress: Progress) -> None:
        self.workload, self.budget, self.progress = workload, budget, progress
        self.number = next(self._numbers)
        self.rank = next((each for each in _rank_zero if each.workload is workload), None)
        counts = (count for name, count in vars(budget).items() if name.endswith("_images"))
        splits = filter(None, (workload.calibration, workload.selection, workload.unlabelled))
        fewest = min(*map(len, splits), *counts)
        if self.rank and fewest < self.rank.group.size:
            progress.note(f"{fewest} images are too few for {self.rank.group.size} processes, so one works.")
            self.rank = None


def collective(method: Method) -> Method:
    """The other processes get copies of the positional arguments, and none of the keyword ones."""

    @wraps(method)
    def run(replica: Replica, *arguments: Any, **local: Any) -> Any:
        if replica.rank and current_group() == SINGLE_PROCESS:
            return replica.rank.call(replica, method.__name__, arguments, local)
        return method(replica, *arguments, **local)

    return cast(Method, run)


def load_on_all_ranks(here: Load, elsewhere: Load) -> Workload:
    return _rank_zero[0].load(here, elsewhere) if _rank_zero else here()


@contextmanager
def process_group(device: str) -> Iterator[Rank]:
    """This process's rank among those that torchrun started. All but rank 0 are then to `serve`."""
    if device not in ("cpu", "cuda"):
        raise InputError(
            f"Under torchrun, --device and --train-device are cpu or cuda, not {device}. "
            "Each process takes its own GPU."
        )
    if device == "cuda":
        check_device(own := f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(own)
    distributed.init_process_group("gloo" if device == "cpu" else "cpu:gloo,cuda:nccl", timeout=TIMEOUT)
    rank = Rank(ProcessGroup(distributed.get_rank(), distributed.get_world_size()))
    if rank.group.rank == 0 and rank.group.size > 1:
        _rank_zero.append(rank)
    try:
        yield rank
    finally:
        if _rank_zero:
            _rank_zero.pop().shut_down()
        distributed.destroy_process_group()
