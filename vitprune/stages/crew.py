"""A run under `torchrun`. The first process runs the pipeline, and the others join it for each heavy job.

So only one process decides, writes and times, while the others wait for its next order.
"""

import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import distributed

from vitprune.core.config import Config
from vitprune.core.errors import InputError, VitpruneError
from vitprune.core.profile import Deployment
from vitprune.core.progress import SILENT, Progress
from vitprune.pruning.team import ALONE, Team, at_work
from vitprune.runtimes.devices import check_device
from vitprune.runtimes.runners import torch_threads
from vitprune.stages.effort import Effort
from vitprune.stages.load import Objects, Workload, load

# The others wait through whole stages. torchrun itself ends them all when one dies.
PATIENCE = timedelta(days=7)

Method = TypeVar("Method", bound=Callable[..., Any])


class Crew:
    """One process's end of the team. An order is a method of this class with its arguments."""

    def __init__(self, team: Team) -> None:
        self.team = team
        self.workload: Workload | None = None
        self._fault, self._is_in_step = "", True
        self._shops: dict[int, Shop] = {}

    def follow(self) -> None:
        while order := self.team.led(cast(Any, None)):
            method, arguments = order
            method(self, *arguments)

    def muster(self, config: Config, deployment: Deployment, progress: Progress, given: Objects) -> Workload:
        """Loads in every process, and returns once all are idle."""
        self.team.led((Crew._load, (replace(config, storage=None, study_name=None), deployment)))
        workload = load(config, deployment, progress, given)
        self.team.led((Crew._faults, (workload.inputs_digest,)))
        for rank, fault in enumerate(self._faults(None)):
            if fault:
                raise InputError(f"In process {rank}: {fault} Every machine needs the same model and data.")
        self.workload = workload
        return workload

    def lead(self, shop: "Shop", name: str, arguments: tuple[Any, ...], own: dict[str, Any]) -> Any:
        self.team.led((Crew._join, (type(shop), shop.number, shop.effort, name, arguments)))
        self._is_in_step = False
        with self._working():
            result = getattr(shop, name)(*arguments, **own)
        self._is_in_step = True
        return result

    def dismiss(self) -> None:
        """After a failure inside a joint job, the others expect no order, and end with this process."""
        if self._is_in_step:
            with suppress(RuntimeError):
                self.team.led(None)

    def _load(self, config: Config, deployment: Deployment) -> None:
        torch.manual_seed(config.seed)
        try:
            self.workload = load(config, deployment, SILENT)
        except VitpruneError as error:
            self._fault = str(error)

    def _faults(self, digest: str | None) -> list[str]:
        if digest and self.workload and self.workload.inputs_digest != digest:
            self._fault = "The weights, images or classes differ from those of process 0."
        faults = [""] * self.team.size
        distributed.all_gather_object(faults, self._fault)
        return faults

    def _join(self, kind: "type[Shop]", number: int, effort: Effort, name: str, arguments: Any) -> None:
        assert self.workload
        if number not in self._shops:
            self._shops[number] = kind(self.workload, effort, SILENT)
        with self._working():
            getattr(self._shops[number], name)(*arguments)

    @contextmanager
    def _working(self) -> Iterator[None]:
        """A machine's processes share the threads that the first has to itself when it times."""
        assert self.workload
        threads = self.workload.deployment.threads // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        with torch_threads(max(threads, 1)), self.team.working():
            yield


_leading: list[Crew] = []


class Shop:
    """An object that every process has a copy of. Its `together` methods run in all of them at once."""

    _numbers = itertools.count()

    def __init__(self, workload: Workload, effort: Effort, progress: Progress) -> None:
        self.workload, self.effort, self.progress = workload, effort, progress
        self.number = next(self._numbers)
        self.crew = next((each for each in _leading if each.workload is workload), None)
        if self.crew and (fewest := self._fewest_images()) < self.crew.team.size:
            progress.note(f"{fewest} images are too few for {self.crew.team.size} processes, so one works.")
            self.crew = None

    def _fewest_images(self) -> int:
        counts, effort = self.workload.counts, self.effort
        quick = (effort.quick_repair_images, effort.quick_selection_images)
        full = (effort.stand_in_images, effort.repair_images, effort.selection_images, effort.lesson_images)
        return min(counts.calibration, counts.selection, *quick, *full)


def together(method: Method) -> Method:
    """The other processes get copies of the positional arguments, and none of the keyword ones."""

    @wraps(method)
    def run(shop: Shop, *arguments: Any, **own: Any) -> Any:
        if shop.crew and at_work() == ALONE:
            return shop.crew.lead(shop, method.__name__, arguments, own)
        return method(shop, *arguments, **own)

    return cast(Method, run)


def load_everywhere(
    config: Config, deployment: Deployment, progress: Progress, given: Objects = Objects()
) -> Workload:
    return (_leading[0].muster if _leading else load)(config, deployment, progress, given)


@contextmanager
def joined(device: str) -> Iterator[Crew]:
    """Joins the processes that torchrun started. All but the first are then to `follow`."""
    if device not in ("cpu", "cuda"):
        raise InputError(
            f"Under torchrun, --device is cpu or cuda, not {device}. Each process takes its own GPU."
        )
    if device == "cuda":
        check_device(own := f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(own)
    distributed.init_process_group("gloo" if device == "cpu" else "cpu:gloo,cuda:nccl", timeout=PATIENCE)
    crew = Crew(Team(distributed.get_rank(), distributed.get_world_size()))
    leads_others = crew.team.rank == 0 and crew.team.size > 1
    if leads_others:
        _leading.append(crew)
    try:
        yield crew
    finally:
        if leads_others:
            _leading.pop().dismiss()
        distributed.destroy_process_group()
