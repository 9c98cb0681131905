"""`vitprune analyze`: BoundaryDPT's studies, on a model, a profile or a table of samples."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from vitprune.core.analysis import STUDIES, WEIGHT_STUDIES, Analysis, MapSamples
from vitprune.core.config import Config
from vitprune.core.errors import InputError
from vitprune.core.profile import Profile
from vitprune.core.progress import NO_DEADLINE, Progress
from vitprune.core.storage import write_json
from vitprune.inputs.map_table import read_map_table
from vitprune.outputs.run_folder import ANALYSIS, PROFILE, RunFolder, check_destination
from vitprune.outputs.study_figures import study_figures
from vitprune.predictor.fit import map_samples
from vitprune.predictor.polynomial import check_enough, fit_map
from vitprune.predictor.studies import degree_study, stability_study, transfer_study
from vitprune.pruning.distil import DistilOptions
from vitprune.runtimes.runners import resolve_deployment, torch_threads
from vitprune.stages.effort import choose_effort
from vitprune.stages.lab import Lab
from vitprune.stages.load import load
from vitprune.stages.profile import check_belongs, sample_plans, start_profile, train_walks
from vitprune.stages.record import profile_of
from vitprune.stages.studies import criteria_study, gradient_study, recovery_study

DEFAULT_EPOCHS = 0.25
DEFAULT_BUDGET_PER_BLOCK = 2 / 3


@dataclass(frozen=True)
class Request:
    """Without `studies`, all are run that the inputs allow."""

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
        return study in (self.studies or STUDIES)

    def budget(self, depth: int) -> int:
        budget = self.config.budget
        if budget is not None and budget >= 2 * depth:
            raise InputError(f"--budget must be below {2 * depth} for {depth} blocks, not {budget}.")
        return round(DEFAULT_BUDGET_PER_BLOCK * depth) if budget is None else budget


def analyze(request: Request, progress: Progress) -> tuple[Analysis, Path]:
    """Writes `analysis.json` and the plots after every study, and returns them with their folder."""
    config = request.config
    check_destination(config)
    deployment = resolve_deployment(config.device, config.runtime, config.batch_size, config.num_threads)
    profile = profile_of(config.profile) if config.profile else None
    other = profile_of(config.map_from) if config.map_from else None
    with torch_threads(deployment.threads):
        lab = None
        if request.has_weights:
            torch.manual_seed(config.seed)
            workload = load(config, deployment, None, None, progress)
            if profile:
                check_belongs(profile, workload, config.profile, progress)
            lab = Lab(workload, choose_effort(workload, config, 1, NO_DEADLINE), progress)
            budget, folder = request.budget(workload.layout.depth), RunFolder.create(config)
            profile = _measured(profile, lab, config, folder, progress)
        source, samples = _samples(request, profile)
        if not lab:
            budget, folder = request.budget(samples.depth), RunFolder.create(config)
        analysis = Analysis(source)
        for finished in _studies(request, samples, budget, other, lab, progress):
            analysis = replace(analysis, **finished)
            write_json(folder.path / ANALYSIS, analysis)
            for name, figure in study_figures(replace(Analysis(source), **finished)):
                folder.write_figure(f"{name}.png", figure)
    return analysis, folder.path


def _measured(
    stored: Profile | None, lab: Lab, config: Config, folder: RunFolder, progress: Progress
) -> Profile:
    save = partial(write_json, folder.path / PROFILE)
    profile = stored or start_profile(lab, with_settings=False)
    lab.remember(profile)
    if not stored or stored.borrowed:
        profile = sample_plans(replace(profile, borrowed=None), lab, save, progress, NO_DEADLINE)
    if config.sample_epochs:
        profile = train_walks(
            profile, lab, DistilOptions(config.sample_epochs, seed=config.seed), save, progress
        )
    return profile


def _samples(request: Request, profile: Profile | None) -> tuple[str, MapSamples]:
    if profile:
        source, samples = f"{profile.model} on {profile.data}", map_samples(profile)
    else:
        assert request.table and request.layers is not None
        source, samples = request.table.name, read_map_table(request.table, request.layers)
    check_enough(samples, source)
    return source, samples


def _studies(
    request: Request,
    samples: MapSamples,
    budget: int,
    other: Profile | None,
    lab: Lab | None,
    progress: Progress,
) -> Iterator[dict[str, Any]]:
    config = request.config
    if request.wants("degree"):
        yield {"degree": degree_study(samples)}
    if request.wants("stability"):
        yield {"stability": stability_study(samples, budget, config.seed)}
    if request.wants("transfer") and other:
        yield {"transfer": transfer_study(samples, map_samples(other), f"{other.model} on {other.data}")}
    if request.wants("gradients") and lab:
        yield {"gradients": gradient_study(lab)}
    if request.wants("criteria") and lab:
        attention = min(fit_map(*samples).best_split(budget).attention, samples.depth - 1)
        yield {"criteria": criteria_study(lab, attention, budget - attention, config.seed)}
    if request.wants("recovery") and lab:
        epochs = DEFAULT_EPOCHS if config.epochs is None else config.epochs
        yield {"recovery": recovery_study(lab, DistilOptions(epochs, checks=1, seed=config.seed), progress)}
