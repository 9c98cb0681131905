"""A run, from a checkpoint, images and a target to a smaller model that was measured."""

import math
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from vitprune.core.config import Config
from vitprune.core.plan import Plan
from vitprune.core.profile import Deployment, Profile
from vitprune.core.progress import Progress
from vitprune.core.result import Result
from vitprune.core.storage import read_json, write_json
from vitprune.outputs import figures
from vitprune.outputs.run_folder import PLAN, PROFILE, RESULT, TENSORBOARD, RunFolder, check_destination
from vitprune.outputs.run_log import RunLog
from vitprune.predictor.costs import PlanCosts
from vitprune.predictor.fit import build_problem, check_reachable, fit_profile_map
from vitprune.pruning.distil import DistilOptions
from vitprune.runtimes.runners import resolve_deployment, torch_threads
from vitprune.stages.choose import Choice, choose
from vitprune.stages.clock import Clock
from vitprune.stages.effort import choose_effort
from vitprune.stages.lab import Lab
from vitprune.stages.load import load
from vitprune.stages.profile import check_belongs, sample_plans, start_profile
from vitprune.stages.recovery import Candidate
from vitprune.stages.saved import write_model
from vitprune.stages.search import Search, check_searchers
from vitprune.stages.verify import verify

DEFAULT_EPOCHS = 3


def run(config: Config, progress: Progress, module: nn.Module | None = None, dataset: Any = None) -> Result:
    """`module` and `dataset`, where given, take the place of the config's model and data."""
    check_searchers(config)
    check_destination(config)
    if config.out and (config.out / RESULT).exists():
        earlier = read_json(config.out / RESULT, Result)
        if earlier.verified_file:
            return replace(earlier, folder=str(config.out))
    deployment = resolve_deployment(config.device, config.runtime, config.batch_size, config.num_threads)
    with closing(RunLog(progress)) as log, torch_threads(deployment.threads):
        torch.manual_seed(config.seed)
        return _Run(config, log).execute(deployment, module, dataset)


class _Run:
    def __init__(self, config: Config, log: RunLog) -> None:
        self.config, self.log = config, log
        self.clock = Clock(config.time_limit)

    def execute(self, deployment: Deployment, module: nn.Module | None, dataset: Any) -> Result:
        config = self.config
        plan = read_json(config.plan, Plan) if config.plan else None
        profile = self._stored_profile()
        has_inputs = config.model or config.data or module is not None or dataset is not None
        if config.profile and profile and config.stop_after and not has_inputs:
            self._begin(profile)
            return self._finish(self._search(profile, None)[0])

        with self.clock.stage("load"):
            workload = load(config, deployment, module, dataset, self.log)
            lab = Lab(workload, choose_effort(workload.layout), self.log)
        if plan is not None:
            plan.check_fits(workload.layout.depth)
            self._begin(None)
            result = Result(config.env, workload.metric, config.target, deployment, plan=plan)
            with self.clock.stage("compress"):
                candidate = lab.teacher.repair(plan)
            return self._finish(self._deliver(result, candidate, lab))

        profile = self._profile(profile, lab)
        if config.stop_after == "profile":
            return self._finish(Result(config.env, workload.metric, config.target, deployment))
        result, choice = self._search(profile, lab)
        if config.stop_after == "search" or choice.candidate is None:
            return self._finish(result)
        return self._finish(self._deliver(result, choice.candidate, lab, profile))

    def _stored_profile(self) -> Profile | None:
        config = self.config
        if config.profile:
            return read_json(config.profile, Profile)
        if config.out and (config.out / PROFILE).exists():
            profile = read_json(config.out / PROFILE, Profile)
            return replace(
                profile, samples=tuple(each for each in profile.samples if each.origin != "search")
            )
        return None

    def _begin(self, profile: Profile | None) -> None:
        """Makes the run's folder, once nothing more can be found wrong with the input."""
        if profile:
            check_reachable(PlanCosts(profile.layout, profile.latency), self.config.target)
        self.folder = RunFolder.create(self.config)
        shared = self.config.tensorboard_log
        self.log.open_tensorboard(
            shared / self.folder.path.name if shared else self.folder.path / TENSORBOARD
        )
        if profile:
            write_json(self.folder.path / PROFILE, profile)

    def _profile(self, stored: Profile | None, lab: Lab) -> Profile:
        with self.clock.stage("profile"):
            if stored:
                check_belongs(stored, lab.workload, self.config.profile or self.config.out)
            profile = stored or start_profile(lab)
            self._begin(profile)
            if self.config.profile:
                return profile
            save = partial(write_json, self.folder.path / PROFILE)
            return sample_plans(profile, lab, save, self.log, self.clock.deadline.share(0.3))

    def _search(self, profile: Profile, lab: Lab | None) -> tuple[Result, Choice]:
        config = self.config
        with self.clock.stage("search"):
            counts = np.mgrid[: profile.layout.depth + 1, : profile.layout.depth + 1]
            self.log.picture(
                "map/surface",
                figures.map_surface(fit_profile_map(profile).at(*counts).clip(0, 100), profile.samples),
            )
            findings = Search(profile, config.target, config, lab, self.log).run(
                self.clock.deadline.share(0.3)
            )
            measured = {sample.plan: sample for finding in findings for sample in finding.samples}
            measured |= {sample.plan: sample for sample in profile.samples}
            write_json(self.folder.path / PROFILE, replace(profile, samples=tuple(measured.values())))
            for finding in findings:
                if finding.policy:
                    self.folder.write_policy(finding.policy)
            choice = choose(findings, config.target, lab and lab.teacher)
        best = choice.winner.result
        write_json(self.folder.path / PLAN, best.plan)
        self.log.picture("plan/chosen", figures.plan_picture(best.plan, profile.layout.depth))
        result = Result(
            config.env,
            profile.metric,
            config.target,
            profile.deployment,
            target_met=choice.winner.shortfall == 0,
            plan=best.plan,
            found_by=best.name,
            searchers=choice.searchers,
            comparison=choice.comparison,
        )
        return result, choice

    def _deliver(
        self, result: Result, repaired: Candidate, lab: Lab, profile: Profile | None = None
    ) -> Result:
        config = self.config
        with self.clock.stage("compress"):
            epochs = (
                (math.inf if config.time_limit else DEFAULT_EPOCHS)
                if config.epochs is None
                else config.epochs
            )
            options = DistilOptions(epochs, self.clock.deadline.share(0.8), seed=config.seed)
            finetuned, recovery = lab.teacher.finetune(repaired, options)
        with self.clock.stage("verify"):
            write_model(self.folder, finetuned.model, replace(lab.workload.card, plan=finetuned.plan))
            verdict = verify(self.folder, lab, self.log)
        speedup, drop_points = verdict.speedup, verdict.drop_points
        if profile:
            problem, mask = build_problem(profile, config.target), finetuned.plan.mask(profile.layout.depth)
            speedup = replace(speedup, predicted=float(problem.costs.speedup(mask)))
            drop_points = replace(drop_points, predicted=float(problem.outcome(mask).drop_points))
        return replace(
            result,
            target_met=verdict.meets(config.target, finetuned.plan),
            verified_file=verdict.verified_file,
            dense=verdict.dense,
            pruned=verdict.pruned,
            speedup=speedup,
            drop_points=drop_points,
            images=lab.workload.counts,
            recovery=recovery,
        )

    def _finish(self, result: Result) -> Result:
        result = replace(result, seconds=self.clock.seconds(), notes=tuple(self.log.notes))
        write_json(self.folder.path / RESULT, result)
        return replace(result, folder=str(self.folder.path))
