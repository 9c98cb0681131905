"""An Optuna study through which several workers share real evaluations. Each trial is one plan.

A worker adds a running trial, and then reads the study: of two claims, the lower number holds.
That needs no lock beyond the one that numbers the trials.
"""

import itertools
import json
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

import optuna
from optuna.distributions import CategoricalDistribution
from optuna.exceptions import UpdateFinishedTrialError
from optuna.trial import FrozenTrial, TrialState

from vitprune.core.digest import digest
from vitprune.core.errors import InputError, VitpruneError
from vitprune.core.plan import Plan
from vitprune.core.profile import Sample
from vitprune.core.progress import Progress
from vitprune.core.storage import FORMAT_VERSION, as_fields, coerce
from vitprune.core.study import Status, Study
from vitprune.scale.storage import open_storage, reported

# A worker counts as dead when its heartbeat stands still for this long on the observer's clock.
BEAT_SECONDS, DEAD_AFTER_SECONDS = 5.0, 60.0
# A plan may itself be what kills its workers.
MAX_TRIES = 3
TERMS_PREFIX = "vitprune "
HOLDING = (TrialState.RUNNING, TrialState.COMPLETE)


class SharedStudy:
    """The trials of all searches. A search is a searcher with a target; it has its own budget of plans."""

    def __init__(self, location: str, name: str) -> None:
        self._location, self._name, self._storage = location, name, open_storage(location)
        with reported(location, InputError):
            self._study = optuna.create_study(
                storage=self._storage, study_name=name, direction="minimize", load_if_exists=True
            )
            self._id = self._storage.get_study_id_from_name(name)
        self._beats: dict[int, tuple[object, float]] = {}

    def agree(self, terms: Mapping[str, str]) -> None:
        """Scores compare only if all workers measure alike. The first worker sets the terms."""
        stated = {"format_version": FORMAT_VERSION, **terms}
        # Under a key of their own, the terms of two workers that begin together cannot overwrite each other.
        key = TERMS_PREFIX + digest(json.dumps(stated).encode())
        with reported(self._location, InputError):
            if not (self._trials() or self._terms()):
                self._study.set_user_attr(key, stated)
            found = self._terms()
        if not found:
            raise InputError(f"--study-name {self._name} is not a study of vitprune's. Choose a new name.")
        for other, name in itertools.product(found, stated):
            if other.get(name) != stated[name]:
                raise InputError(
                    f"--study-name {self._name} has the {name} '{other.get(name)}', and this worker "
                    f"'{stated[name]}'. Give every worker the same model, data and flags, without "
                    "--time-limit, or choose a new name."
                )

    def status(self, search: str) -> tuple[Status, list[Sample]]:
        """One search's status and samples. It also fails the trials of dead workers."""
        with reported(self._location):
            for trial in self._trials(TrialState.RUNNING):
                if self._is_dead(trial):
                    self._end(trial._trial_id, TrialState.FAIL)
            trials = [each for each in self._trials(*HOLDING, TrialState.FAIL) if _search(each) == search]
        held = {_plan(each) for each in trials if each.state in HOLDING}
        failures = Counter(_plan(each) for each in trials if each.state == TrialState.FAIL)
        status = Status(
            claimed=tuple(dict.fromkeys(map(_plan, trials))),
            abandoned=[plan for plan, count in failures.items() if plan not in held and count < MAX_TRIES],
            is_busy=any(each.state == TrialState.RUNNING for each in trials),
        )
        return status, [_sample(each) for each in trials if each.state == TrialState.COMPLETE]

    def attempt(
        self, search: str, plan: Plan, depth: int, budget: int, evaluate: Callable[[Plan], Sample]
    ) -> bool:
        """Evaluates the plan, unless another worker has claimed it or the last place in the budget."""
        with reported(self._location):
            trial_id = self._storage.create_new_trial(self._id, _claim(search, plan, depth))
            number = self._storage.get_trial(trial_id).number
            earlier = [each for each in self._trials(*HOLDING, TrialState.FAIL) if each.number < number]
            claimed = {_plan(each) for each in earlier if _search(each) == search}
            same = [each for each in earlier if _plan(each) == plan and each.state in HOLDING]
            is_taken = any(_search(each) == search or each.state == TrialState.RUNNING for each in same)
            if is_taken or (len(claimed) >= budget and plan not in claimed):
                self._end(trial_id, TrialState.PRUNED)
                return False
        with self._heartbeat(trial_id):
            sample = _sample(same[0]) if same else evaluate(plan)
        # A worker that was wrongly given up for dead finds its trial ended, and another's score counts.
        with reported(self._location), suppress(UpdateFinishedTrialError):
            self._storage.set_trial_user_attr(trial_id, "sample", as_fields(sample))
            self._storage.set_trial_state_values(trial_id, TrialState.COMPLETE, [sample.error])
        return True

    def _terms(self) -> list[dict[str, object]]:
        return [each for key, each in self._study.user_attrs.items() if key.startswith(TERMS_PREFIX)]

    def _trials(self, *states: TrialState) -> list[FrozenTrial]:
        return self._storage.get_all_trials(self._id, states=states or None)

    def _end(self, trial_id: int, state: TrialState) -> None:
        with suppress(UpdateFinishedTrialError):
            self._storage.set_trial_state_values(trial_id, state)

    def _is_dead(self, trial: FrozenTrial) -> bool:
        beat, now = trial.user_attrs.get("beat"), time.monotonic()
        if trial.number not in self._beats or self._beats[trial.number][0] != beat:
            self._beats[trial.number] = beat, now
        return now - self._beats[trial.number][1] > DEAD_AFTER_SECONDS

    @contextmanager
    def _heartbeat(self, trial_id: int) -> Iterator[None]:
        """Optuna's own heartbeat serves neither journal files nor trials outside `Study.optimize`."""
        is_over = threading.Event()

        def beat() -> None:
            for count in itertools.count():
                if is_over.wait(BEAT_SECONDS):
                    return
                with suppress(VitpruneError, UpdateFinishedTrialError), reported(self._location):
                    self._storage.set_trial_user_attr(trial_id, "beat", count)

        thread = threading.Thread(target=beat, daemon=True)
        thread.start()
        try:
            yield
        except BaseException:
            # The others need not wait to learn of it.
            with suppress(VitpruneError), reported(self._location):
                self._end(trial_id, TrialState.FAIL)
            raise
        finally:
            is_over.set()
            thread.join()


class SharedSearch(Study):
    """One search in a shared study, as the search loop sees it. `depth` counts the model's blocks."""

    def __init__(
        self,
        name: str,
        evaluate: Callable[[Plan], Sample],
        progress: Progress,
        shared: SharedStudy,
        search: str,
        depth: int,
    ) -> None:
        super().__init__(name, evaluate, progress)
        self._shared, self._search, self._depth = shared, search, depth

    def status(self) -> Status:
        status, samples = self._shared.status(self._search)
        for sample in samples:
            if sample.plan not in self.samples:
                self.record(sample)
        return status

    def attempt(self, plan: Plan, budget: int) -> bool:
        return self._shared.attempt(self._search, plan, self._depth, budget, self.evaluate)


def _claim(search: str, plan: Plan, depth: int) -> FrozenTrial:
    """The sites are the trial's parameters, so that Optuna's own tools can show the study."""
    names = [f"{kind} {block}" for block in range(depth) for kind in ("attention", "gelu")]
    return optuna.trial.create_trial(
        state=TrialState.RUNNING,
        params=dict(zip(names, plan.mask(depth).astype(int).tolist(), strict=True)),
        distributions=dict.fromkeys(names, CategoricalDistribution((0, 1))),
        user_attrs={"search": search, "plan": as_fields(plan)},
    )


def _search(trial: FrozenTrial) -> str:
    return trial.user_attrs["search"]


def _plan(trial: FrozenTrial) -> Plan:
    return coerce(Plan, trial.user_attrs["plan"])


def _sample(trial: FrozenTrial) -> Sample:
    return coerce(Sample, trial.user_attrs["sample"])
