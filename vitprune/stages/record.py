"""What a run writes down as it goes, and what a resumed run finds written."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vitprune.core.config import Config
from vitprune.core.errors import InputError
from vitprune.core.plan import Plan
from vitprune.core.profile import Profile
from vitprune.core.result import PredictorFit, Result
from vitprune.core.storage import read_json, write_json
from vitprune.envs import bundled
from vitprune.outputs import figures
from vitprune.outputs.journal import Journal
from vitprune.outputs.run_folder import PLAN, PROFILE, RESULT, TENSORBOARD, RunFolder
from vitprune.outputs.run_log import RunLog
from vitprune.predictor.fit import fit_profile_map
from vitprune.predictor.trust import held_out_fit
from vitprune.stages.report import write_report
from vitprune.stages.search import Finding


class Record:
    """Making one makes the run's folder, so that waits until nothing more can be wrong with the input."""

    def __init__(self, config: Config, log: RunLog, journal: Journal) -> None:
        self.folder, self._log = RunFolder.create(config, journal.open), log
        shared = config.tensorboard_log
        log.open_tensorboard(shared / self.folder.path.name if shared else self.folder.path / TENSORBOARD)

    def profile(self, profile: Profile) -> None:
        self._profile = profile
        write_json(self.folder.path / PROFILE, profile)

    def map_surface(self) -> None:
        accuracy = fit_profile_map(self._profile).table.clip(0, 100)
        walked = [sample for sample in self._profile.samples if sample.origin == "walk"]
        self._log.picture("map/surface", figures.map_surface(accuracy, walked))

    def findings(self, findings: Sequence[Finding]) -> None:
        for finding in findings:
            self.profile(self._profile.with_samples(finding.samples))
            if finding.policy:
                self.folder.write_policy(finding.policy)
        if front := findings[0].front:
            self._log.picture("search/front", figures.front(front, [each.result for each in findings]))

    def predictor_fit(self) -> PredictorFit | None:
        return held_out_fit(self._profile)

    def plan(self, plan: Plan, depth: int) -> None:
        write_json(self.folder.path / PLAN, plan)
        self._log.picture("plan/chosen", figures.plan_picture(plan, depth))

    def result(self, result: Result) -> Result:
        result = replace(result, notes=tuple(self._log.notes))
        write_json(self.folder.path / RESULT, result)
        write_report(self.folder.path)
        return replace(result, folder=str(self.folder.path))


def finished_result(config: Config, plan: Plan | None) -> Result | None:
    if not (config.out and (config.out / RESULT).exists()):
        return None
    result = read_json(config.out / RESULT, Result)
    if plan is not None and plan != result.plan:
        raise InputError(
            f"The run in {config.out} applied another plan than {config.plan}. Choose a new --out."
        )
    if not result.verified_file:
        return None
    # A run that was killed between its last two files has no report, or that of an earlier --stop-after.
    write_report(config.out)
    return replace(result, folder=str(config.out))


def profile_of(source: Path) -> Profile:
    """From a run's folder, a file, or the name of a bundled profile."""
    return bundled.open_profile(source / PROFILE if source.is_dir() else source)


def stored_profile(config: Config) -> Profile | None:
    if config.profile:
        return profile_of(config.profile)
    if config.trained_agent and config.on_profile_alone:
        run = config.trained_agent
        return profile_of(run if run.is_dir() else run.parent)
    return (
        read_json(config.out / PROFILE, Profile) if config.out and (config.out / PROFILE).exists() else None
    )
