"""`vitprune analyze`: BoundaryDPT's studies, on a model, a profile or a table of samples."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from vitprune.analysis.figures import study_figure
from vitprune.analysis.studies import criteria_study, gradient_study, recovery_study
from vitprune.budget import choose_budget
from vitprune.compression.profiling import timed_sites
from vitprune.compression.site_samples import reuse_samples, sample_sites, train_walks
from vitprune.compression.space import SearchSpace
from vitprune.core.analysis import STUDIES, WEIGHT_STUDIES, Analysis, MapSamples
from vitprune.core.config import Config
from vitprune.core.errors import InputError
from vitprune.core.profile import Profile
from vitprune.core.progress import Progress
from vitprune.core.storage import atomic_path, write_json
from vitprune.data.map_table import read_map_table
from vitprune.evaluator.evaluator import Evaluator
from vitprune.evaluator.label_check import check_labels
from vitprune.loading.load import load
from vitprune.predictor.lattice import map_samples
from vitprune.predictor.polynomial import check_enough, fit_map
from vitprune.predictor.studies import degree_study, stability_study, transfer_study
from vitprune.pruning.trainer import TrainOptions
from vitprune.runtimes.base import open_runtime
from vitprune.runtimes.devices import deployed_as
from vitprune.store.bundled import open_profile
from vitprune.store.run_folder import ANALYSIS, PROFILE, check_destination, check_empty, create_folder

DEFAULT_EPOCHS = 0.25
DEFAULT_BUDGET_PER_BLOCK = 2 / 3


@dataclass(frozen=True)
class Request:
    """The flags of `vitprune analyze`. Without `studies`, all are run that the inputs allow."""

    config: Config
    studies: tuple[str, ...] = ()
    table: Path | None = None
    layers: int | None = None

    def __post_init__(self) -> None:
        if unknown := set(self.studies) - set(STUDIES):
            raise InputError(f"--studies takes some of {','.join(STUDIES)}, not {min(unknown)}.")
        if (self.table is None) != (self.layers is None):
            raise InputError("--table and --layers go together: the samples, and the blocks of their model.")
        if self.table and (self.config.names_inputs or self.config.profile):
            raise InputError(
                "--table takes the place of --model, --data and --profile. Give one or the other."
            )
        if not self.has_weights and (self.config.sample_epochs or set(self.studies) & set(WEIGHT_STUDIES)):
            raise InputError(
                f"--sample-epochs and the studies {','.join(WEIGHT_STUDIES)} need --model and --data."
            )
        if "transfer" in self.studies and not self.config.map_from:
            raise InputError("The transfer study needs another model's run or profile as --map-from.")

    @property
    def has_weights(self) -> bool:
        return self.config.names_inputs or not (self.table or self.config.profile)

    def wants(self, study: str) -> bool:
        is_possible = (
            self.has_weights if study in WEIGHT_STUDIES else study != "transfer" or self.config.map_from
        )
        return study in self.studies if self.studies else bool(is_possible)

    def budget(self, depth: int) -> int:
        budget = self.config.budget
        if budget is not None and budget >= 2 * depth:
            raise InputError(f"--budget must be below {2 * depth} for {depth} blocks, not {budget}.")
        return round(DEFAULT_BUDGET_PER_BLOCK * depth) if budget is None else budget


def analyze(request: Request, progress: Progress) -> tuple[Analysis, Path]:
    """Writes `analysis.json` and the plots after every study, and returns them with their folder."""
    config = request.config
    if config.out:
        check_empty(config.out)
    check_destination(config)
    deployment = open_runtime(config).deployment
    profile = _with_own_walks(config.profile) if config.profile else None
    other = _with_own_walks(config.map_from) if config.map_from else None
    with deployed_as(deployment):
        evaluator = _open_evaluator(config, profile, progress) if request.has_weights else None
        studies = _Studies(request, profile, other, evaluator)
        analysis = Analysis(studies.source)
        for name in filter(request.wants, STUDIES):
            found = {name: studies.run(name)}
            analysis = replace(analysis, **found)
            write_json(studies.folder / ANALYSIS, analysis)
            with atomic_path(studies.folder / f"{name}.png") as scratch:
                study_figure(name, found[name], studies.source).savefig(scratch, dpi=120)
    return analysis, studies.folder


class _Studies:
    """Runs the studies on one model. The constructor checks the input, and then makes the folder."""

    def __init__(
        self,
        request: Request,
        profile: Profile | None,
        other: Profile | None,
        evaluator: Evaluator | None,
    ) -> None:
        self._config, self._profile, self._other = request.config, profile, other
        self._evaluator = evaluator
        if evaluator:
            self.source = f"{evaluator.workload.model_name} on {evaluator.workload.splits.name}"
        elif profile:
            self.source = f"{profile.model} on {profile.data}"
        else:
            assert request.table and request.layers is not None
            self.source, self._samples = request.table.name, read_map_table(request.table, request.layers)
        if not evaluator:
            check_enough(self._samples, self.source)
        self._budget = request.budget(
            len(evaluator.workload.pruner.blocks) if evaluator else self._samples.depth
        )
        self.folder = create_folder(request.config)

    @cached_property
    def _samples(self) -> MapSamples:
        """Measured only if a study asks for them."""
        profile, evaluator, config = self._profile, self._evaluator, self._config
        if evaluator:
            save = partial(write_json, self.folder / PROFILE)
            if not profile:
                profile = sample_sites(timed_sites(evaluator, config, ("depth",)), evaluator, save)
            if config.sample_epochs:
                options = TrainOptions(config.sample_epochs, seed=config.seed)
                profile = train_walks(profile, evaluator, options, save)
        assert profile is not None
        return map_samples(profile)

    def run(self, name: str) -> Any:
        """Returns the findings of one of `STUDIES`."""
        evaluator, other, budget, seed = self._evaluator, self._other, self._budget, self._config.seed
        if name == "degree":
            check_enough(self._samples, self.source)
            return degree_study(self._samples)
        if name == "stability":
            return stability_study(self._samples, budget, seed)
        if name == "transfer" and other:
            return transfer_study(self._samples, map_samples(other), f"{other.model} on {other.data}")
        assert evaluator
        if name == "gradients":
            return gradient_study(evaluator)
        if name == "criteria":
            attention = min(fit_map(*self._samples).best_split(budget).attention, self._samples.depth - 1)
            return criteria_study(evaluator, attention, budget - attention, seed)
        epochs = DEFAULT_EPOCHS if self._config.epochs is None else self._config.epochs
        return recovery_study(evaluator, TrainOptions(epochs, validations=1, seed=seed))


def _open_evaluator(config: Config, profile: Profile | None, progress: Progress) -> Evaluator:
    workload = load(config, progress)
    evaluator = Evaluator(
        workload, choose_budget(workload, config, config.levers), progress, seed=config.seed
    )
    if not config.skip_accuracy_check:
        check_labels(workload, evaluator.teacher.selection)
    if profile:
        SearchSpace(Config(profile=config.profile), progress).check_workload(workload)
        reuse_samples(profile, evaluator)
    return evaluator


def _with_own_walks(source: Path) -> Profile:
    profile = open_profile(source)
    if profile.borrowed and not profile.trained_walks:
        raise InputError(f"{source} borrowed its samples through --map-from. Name a run with its own.")
    return profile
