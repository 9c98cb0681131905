"""A run: its folder, its pacer, its journal, and the best model so far."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import optuna
import torch
from torch import nn

from vitprune.core.budget import Budget, Ledger
from vitprune.core.card import CARD, Card
from vitprune.core.config import Config, replayed_file
from vitprune.core.errors import InputError, VitpruneError
from vitprune.core.plan import Plan
from vitprune.core.progress import Progress
from vitprune.core.result import Result, Seconds
from vitprune.core.scratch import NO_ROOM
from vitprune.core.stopwatch import Stopwatch
from vitprune.core.storage import read_json, write_failure, write_json
from vitprune.pacer import Pacer
from vitprune.pruning.batches import reader_count
from vitprune.pruning.micro_batches import is_out_of_memory
from vitprune.report.model_card import clear_model_card, write_model_card
from vitprune.report.run_log import RunLog
from vitprune.report.writing import read_run, write_report
from vitprune.runtimes.base import open_runtime
from vitprune.runtimes.devices import deployed_as, training_device
from vitprune.runtimes.global_state import preserved_state
from vitprune.runtimes.timing import settle_allocator
from vitprune.scale.study import SharedStudy
from vitprune.store import migrations
from vitprune.store.journal import ARRANGEMENT, Journal, Tensors, tensor_text, text_tensor
from vitprune.store.model_files import write_weights
from vitprune.store.run_folder import (
    BUDGET,
    CONFIG,
    PLAN,
    RESULT,
    TENSORBOARD,
    UNFINISHED,
    check_destination,
    create_folder,
    read_result,
)


class Run:
    """The context of one run. Nothing is written until `open_folder`, so bad input leaves no files.

    Attributes:
        best_plan: The plan that Ctrl-C saves, while there is no `best_model`.
        best_model: The model that Ctrl-C saves, with its card. Finetuning may still be changing it.
    """

    def __init__(self, config: Config, progress: Progress) -> None:
        check_destination(config)
        self.config = config
        self.runtime = open_runtime(config)
        self._train_device = training_device(config.train_device, config.device)
        with preserved_state():
            self.study = SharedStudy(config.storage, config.study_name or "") if config.storage else None
        self.log = RunLog(progress)
        self.journal = Journal()
        self.pacer = Pacer(60 * config.minutes_allowed, _stored_ledger(config))
        self.best_plan: Plan | None = None
        self.best_model: tuple[nn.Module, Card] | None = None
        self._folder: Path | None = None
        self._is_extended = False
        self._settled: dict[str, Tensors] = {}
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._contexts = ExitStack()

    def __enter__(self) -> Self:
        config = self.config
        if config.out and all((config.out / name).exists() for name in (CONFIG, UNFINISHED)):
            self.journal.open(config.out)
        self._contexts.enter_context(closing(self.journal))
        self._contexts.enter_context(preserved_state(config.device, self._train_device))
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._contexts.enter_context(deployed_as(self.runtime.deployment))
        self._contexts.enter_context(reader_count(config.num_workers, config.device, self._train_device))
        # Leaving inference mode also turns gradients on, whatever the caller had set.
        self._contexts.enter_context(torch.inference_mode(False))
        torch.manual_seed(config.seed)
        settle_allocator()
        if self._train_device != config.device:
            self.log.note(
                f"The model is scored and finetuned on {self._train_device}, and timed on {config.device}."
            )
        if config.time_limit and not config.replay:
            self.log.time_left(self.pacer.seconds_left)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self._contexts:
            self.log.time_left(0)
            if isinstance(error, KeyboardInterrupt) and self.journal.folder:
                self._save_best(self.journal.folder.parent)
            elif isinstance(error, OSError) and error.errno in NO_ROOM:
                raise write_failure(error.filename or "a file", error) from error
            elif is_out_of_memory(error):
                raise VitpruneError(
                    f"The device {self._train_device} ran out of memory. Lower --batch-size or --img-size, "
                    "choose another --train-device, or share the images among more devices with torchrun."
                ) from error
            # After --stop-after, the measurements still serve the run's later stages.
            elif error is None and (self.config.on_profile_alone or not self.config.stop_after):
                self.journal.discard()

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        watch = Stopwatch()
        try:
            yield
        finally:
            self._seconds[name] += watch.seconds

    def open_folder(self) -> Path:
        if self._folder is None:
            self._folder = folder = create_folder(self.config, self.journal.open)
            shared = self.config.tensorboard_log
            self.log.open_tensorboard(shared / folder.name if shared else folder / TENSORBOARD)
            for key, tensors in self._settled.items():
                self.journal.keep(key, tensors)
            self.pacer.save = partial(write_json, folder / BUDGET)
            if self.pacer.ledger.budget:
                self.pacer.save(self.pacer.ledger)
        return self._folder

    def write(self, name: str, value: Any) -> None:
        write_json(self.open_folder() / name, value)

    def settle_budget(
        self, inputs_digest: str, arrangement: str, choose: Callable[[float], Budget]
    ) -> Budget:
        """Returns the budget that the run began with, or else chooses one for the time left."""
        pacer, ledger = self.pacer, self.pacer.ledger
        if self.config.replay and ledger.inputs_digest != inputs_digest:
            raise InputError(
                f"--replay {self.config.replay} began with other weights, images or classes than these. "
                "Put those back, or leave out --replay."
            )
        inputs = self.journal.recall("inputs") or {"digest": text_tensor(inputs_digest)}
        _check_same_inputs(tensor_text(inputs["digest"]), inputs_digest)
        self._settled = {"inputs": inputs}
        if arrangement:
            self._settled[ARRANGEMENT] = {"text": text_tensor(arrangement)}
        budget = ledger.budget or replace(
            choose(pacer.seconds_left), **migrations.budget_fields(self.journal)
        )
        ledger.budget, ledger.inputs_digest = budget, inputs_digest
        pacer.seconds -= budget.verify_seconds
        pacer.step_seconds = budget.step_seconds
        return budget

    def extend(self, finished: Result) -> None:
        """Counts the time that a finished run took toward this one's longer limit."""
        self._seconds.update(asdict(finished.seconds))
        self._is_extended = True
        self.pacer.seconds -= finished.seconds.total
        self.log.time_left(self.pacer.seconds_left)

    def finished_result(self, plan: Plan | None, inputs_digest: str) -> Result | None:
        """The result in `--out`, if that holds this run and it has ended."""
        out = self.config.out
        if not (result := out and read_result(out)):
            return None
        if plan is not None and plan != result.plan:
            raise InputError(
                f"The run in {out} applied another plan than {self.config.plan}. Choose a new --out."
            )
        if not result.verified_file:
            return None
        _check_same_inputs(result.inputs_digest, inputs_digest)
        return result

    def finish(self, result: Result) -> Result:
        self._seconds["total"] += self.pacer.watch.seconds
        seconds, limit = Seconds(**self._seconds), self.config.time_limit
        if limit and seconds.total > 60 * limit:
            self.log.note(
                f"The run ended a measured {seconds.total - 60 * limit:.1f} seconds over its --time-limit "
                f"of {limit:g} minutes. Loading, searching and testing are never cut short."
            )
        return self.store(replace(result, seconds=seconds, time_limit=limit, notes=tuple(self.log.notes)))

    def store(self, result: Result) -> Result:
        for kept in clear_model_card(self.open_folder()) if result.verified_file else ():
            self.log.note(
                f"A file is written anew. In case you edited it, the earlier one is kept as {kept}."
            )
        self.write(RESULT, result)
        return self.write_documents(result, self.open_folder())

    def write_documents(self, result: Result, folder: Path) -> Result:
        """Writes the files that follow from the result, which a killed run may lack."""
        if result.plan is not None:
            write_json(folder / PLAN, result.plan)
        write_report(folder)
        if result.verified_file:
            write_model_card(read_run(folder))
        return replace(result, folder=str(folder))

    def _save_best(self, folder: Path) -> None:
        kept = "Its measurements are"
        if self._is_extended:
            kept = "The model that it had delivered, with every step since, is"
        elif self.best_model:
            write_weights(folder, *self.best_model)
            kept = "The best model so far, which is in float and not yet tested or timed, is"
        elif self.best_plan is not None and not (folder / CARD).exists():
            write_json(folder / PLAN, self.best_plan)
            kept = "The best plan so far is"
        self.log.note(f"{kept} kept. The same command with --resume --out {folder} continues.")


def _stored_ledger(config: Config) -> Ledger:
    """Returns the ledger of the run that is resumed or replayed, or an empty one."""
    ledger = Ledger()
    if config.resume and config.out and (config.out / BUDGET).exists():
        ledger = read_json(config.out / BUDGET, Ledger)
    elif config.replay:
        ledger = read_json(replayed_file(config.replay, BUDGET), Ledger)
    if (config.time_limit or 0) > (ledger.minutes or 0):
        # What there was no time for may fit now.
        ledger.counts = {key: each for key, each in ledger.counts.items() if each or "round" in key}
        ledger.minutes = config.time_limit
    return ledger


def _check_same_inputs(digest: str | None, inputs_digest: str) -> None:
    """A result of an older release has no digest."""
    if digest not in (None, inputs_digest):
        raise InputError(
            "The run in --out began with other weights, images or classes than these. "
            "Put those back, or choose a new --out."
        )
