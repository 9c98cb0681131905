"""A run, from a checkpoint, images and a target to a smaller model that was measured."""

from dataclasses import dataclass, replace
from functools import partial

from vitprune import joint_pipeline
from vitprune.core.config import Config
from vitprune.core.plan import Floats, Masks, Plan
from vitprune.core.profile import Deployment, Profile, Sample
from vitprune.core.progress import Deadline, Progress
from vitprune.core.result import Result
from vitprune.core.storage import read_json
from vitprune.core.target import Target
from vitprune.outputs.journal import Journal
from vitprune.outputs.run_folder import check_destination
from vitprune.outputs.run_log import RunLog
from vitprune.outputs.shared_study import SharedStudy
from vitprune.predictor.costs import lever_shares
from vitprune.predictor.reach import check_reachable, greatest_speedup
from vitprune.predictor.trust import lies_outside
from vitprune.pruning.distil import DistilOptions
from vitprune.runtimes.runners import resolve_deployment
from vitprune.stages.choose import Choice, choose
from vitprune.stages.clock import Clock
from vitprune.stages.crew import load_everywhere
from vitprune.stages.effort import Effort, choose_effort
from vitprune.stages.elsewhere import Elsewhere
from vitprune.stages.fastest import ATTEMPTS, fastest_within
from vitprune.stages.guard import guarded, take_up
from vitprune.stages.joint import search as joint_search
from vitprune.stages.lab import Lab
from vitprune.stages.load import Objects, Workload
from vitprune.stages.profile import borrowed_samples, check_belongs, sample_plans, start_profile, train_walks
from vitprune.stages.record import Record, finished_result, profile_of, stored_profile
from vitprune.stages.recovery import Candidate
from vitprune.stages.resuming import check_same_inputs, settled_effort
from vitprune.stages.salvage import Salvage
from vitprune.stages.saved import write_model
from vitprune.stages.search import Finding, Search, check_searchers
from vitprune.stages.verify import verify
from vitprune.stages.workers import join_study

# Of the time left under --time-limit. What these stages do not use goes to finetuning.
PROFILE_SHARE, SEARCH_SHARE = 0.45, 0.35
# Past this, no further finalist is repaired: finetuning gains more than a choice among near equals.
CHOICE_SHARE = 0.5
# Beside other levers few layers go, so MAP's walks need not get far, and the grid needs the time.
PROFILE_SHARE_WITH_SETTINGS = 0.25


def run(config: Config, progress: Progress, given: Objects = Objects()) -> Result:
    check_flags(config)
    check_destination(config)
    deployment = resolve_deployment(config.device, config.runtime, config.batch_size, config.num_threads)
    if config.is_joint:
        return joint_pipeline.run(config, deployment, RunLog(progress), given)
    this = _Run(config, RunLog(progress))
    with guarded(config, deployment, this.journal, this.salvage.write):
        if config.on_profile_alone:
            return this.on_profile_alone(deployment)
        plan = read_json(config.plan, Plan) if config.plan else None
        stored = stored_profile(config)
        workload = this.load(deployment, given)
        if stored:
            check_belongs(stored, workload, config.profile or config.out, this.log, bool(this.elsewhere))
        if finished := finished_result(config, plan):
            check_same_inputs(finished.inputs_digest, workload.inputs_digest)
            return finished
        lab = this.open_lab(workload)
        if plan is not None:
            return this.verify(lab, this.follow(lab, plan))
        profile = this.profile(lab, stored)
        if config.stop_after:
            return this.stop_early(profile, lab)
        return this.verify(lab, this.meet_target(lab, profile), profile)


def check_flags(config: Config) -> None:
    config.check_search()
    (joint_search.check_searchers if config.is_joint else check_searchers)(config)


@dataclass(frozen=True)
class _Attempt:
    candidate: Candidate
    choice: Choice | None = None


class _Run:
    def __init__(self, config: Config, log: RunLog) -> None:
        self.config, self.target, self.log = config, config.target, log
        self.clock, self.journal = Clock(config.minutes_allowed), Journal()
        self.salvage = Salvage(self.target, log)
        self.elsewhere = config.latency_table and Elsewhere(config.latency_table, config.varies_setting)
        self.study = SharedStudy(config.storage, config.study_name or "") if config.storage else None

    def load(self, deployment: Deployment, given: Objects) -> Workload:
        take_up(self.config, self.journal)
        with self.clock.stage("load"):
            workload = load_everywhere(self.config, deployment, self.log, given)
        if self.elsewhere:
            self.elsewhere.check(workload)
        return workload

    def open_lab(self, workload: Workload) -> Lab:
        with self.clock.stage("load"):
            attempts = ATTEMPTS if self.target.wants_fastest else 1
            choose = partial(choose_effort, workload, self.config, attempts, self.clock.deadline)
            effort = settled_effort(self.journal, workload.inputs_digest, Effort, choose)
            table = self.elsewhere.table.latency if self.elsewhere else None
            lab = Lab(workload, effort, self.log, self.journal, table)
            if not self.config.skip_accuracy_check:
                lab.check_labels()
            if self.study:
                join_study(self.study, lab)
        self.deadline = self.clock.deadline.less(lab.effort.verify_seconds)
        self.salvage.lab = lab
        return lab

    def profile(self, lab: Lab, stored: Profile | None) -> Profile:
        with self.clock.stage("profile"):
            borrowed = self._borrowed(lab.workload.layout.depth)
            profile = stored or replace(start_profile(lab, self.config.varies_setting), borrowed=borrowed)
            if self.elsewhere:
                profile = self.elsewhere.retimed(profile)
            if profile.images != lab.images_id:
                # This run's samples will join those of other images, and no later run may take either over.
                profile = replace(profile, images=None)
            lab.remember(profile)
            if self.config.varies_setting and not profile.latency.covers_settings:
                profile = replace(profile, latency=lab.stopwatch.measure_table(with_settings=True))
            self._begin(profile, lab)
            if not self.config.profile:
                share = PROFILE_SHARE_WITH_SETTINGS if self.config.varies_setting else PROFILE_SHARE
                profile = sample_plans(
                    profile, lab, self.record.profile, self.log, self.deadline.share(share)
                )
            if self.config.sample_epochs:
                options = DistilOptions(self.config.sample_epochs, seed=self.config.seed)
                self.log.note("MAP alone, which map and the lattice use, predicts the finetuned accuracy.")
                profile = train_walks(profile, lab, options, self.record.profile, self.log)
            return profile

    def meet_target(self, lab: Lab, profile: Profile) -> _Attempt:
        self.record.map_surface()
        if self.target.max_drop is None or not self.target.wants_fastest:
            # The most accurate plan that keeps the other limits is the likeliest to keep the drop as well.
            return self._attempt(lab, profile, replace(self.target, max_drop=None), self.deadline)

        def attempt(speedup: float, left: int) -> tuple[_Attempt, Masks | Floats]:
            made = self._attempt(lab, profile, Target(speedup=speedup), self.deadline.share(1 / left))
            self.salvage.offer(made.candidate)
            return made, made.candidate.score.correct

        greatest = greatest_speedup(profile, self.config.levers)
        if best := fastest_within(
            self.target.max_drop, lab.teacher.dense_score.correct, greatest, attempt, self.log
        ):
            return best
        self.log.note("No pruned model is sure to keep --max-drop, so no layer is removed.")
        return _Attempt(lab.teacher.repair(Plan()))

    def follow(self, lab: Lab, plan: Plan) -> _Attempt:
        lab.workload.surgeon.view(plan, lab.workload.surgeon.blank_stand_ins())
        if self.elsewhere:
            self.elsewhere.forecast(plan)
        self._open_folder(lab)
        with self.clock.stage("compress"):
            repaired = lab.teacher.repair(plan)
        return _Attempt(self._finetune(lab, repaired, self.deadline))

    def verify(self, lab: Lab, attempt: _Attempt, profile: Profile | None = None) -> Result:
        candidate, workload = attempt.candidate, lab.workload
        with self.clock.stage("verify"):
            self.record.plan(candidate.plan, workload.layout.depth)
            write_model(self.record.folder, candidate.model, workload.card.pruned(candidate.plan))
            result = Result(
                self.config.env, workload.metric, self.target, workload.deployment, plan=candidate.plan
            )
            result = replace(
                result, found_by="user" if self.config.plan else "none", recovery=candidate.recovery
            )
            # This machine's speed has no say in the verdict on another device.
            judged_here = replace(self.target, speedup=None) if self.elsewhere else self.target
            result = verify(replace(result, target=judged_here), self.record.folder, lab, self.log)
            result = replace(result, target=self.target)
        if profile and attempt.choice:
            result = _beside_predictions(result, attempt.choice.winner, profile)
        return self._finish(result, attempt.choice)

    def on_profile_alone(self, deployment: Deployment) -> Result:
        profile = stored_profile(self.config)
        assert profile is not None
        if self.elsewhere:
            profile = self.elsewhere.retimed(profile)
        if deployment != profile.deployment:
            self.log.note(f"These predictions hold for the profile's deployment alone: {profile.deployment}.")
        self._begin(profile, None)
        return self.stop_early(profile, None)

    def stop_early(self, profile: Profile, lab: Lab | None) -> Result:
        self.record.map_surface()
        result = Result(self.config.env, profile.metric, self.target, profile.deployment)
        if self.config.stop_after == "profile":
            return self._finish(result, None)
        choice = self._search(lab, profile, self.target, self.clock.deadline.share(0.7), self.clock.deadline)
        plan = choice.winner.result.plan
        self.record.plan(plan, profile.layout.depth)
        return self._finish(replace(result, plan=plan, target_met=choice.winner.shortfall == 0), choice)

    def _borrowed(self, depth: int) -> tuple[Sample, ...] | None:
        source = self.config.map_from
        return borrowed_samples(profile_of(source), depth, source) if source else None

    def _begin(self, profile: Profile, lab: Lab | None) -> None:
        if self.config.stop_after != "profile":
            check_reachable(profile, self.target, self.config.levers)
        self._open_folder(lab)
        self.record.profile(profile)

    def _open_folder(self, lab: Lab | None) -> None:
        self.record = Record(self.config, self.log, self.journal)
        if lab:
            settled_effort(self.journal, lab.workload.inputs_digest, Effort, lambda: lab.effort)

    def _attempt(self, lab: Lab, profile: Profile, target: Target, deadline: Deadline) -> _Attempt:
        choice = self._search(
            lab, profile, target, deadline.share(SEARCH_SHARE), deadline.share(CHOICE_SHARE)
        )
        assert choice.candidate is not None
        return _Attempt(self._finetune(lab, choice.candidate, deadline), choice)

    def _search(
        self, lab: Lab | None, profile: Profile, target: Target, searched_by: Deadline, chosen_by: Deadline
    ) -> Choice:
        self.salvage.profile = profile
        with self.clock.stage("search"):
            findings = Search(profile, target, self.config, lab, self.log).run(searched_by)
            self.record.findings(findings)
            choice = choose(findings, target, lab.teacher if lab else None, chosen_by)
        if lies_outside(profile, plan := choice.winner.result.plan):
            self.log.note(
                f"No sample in the profile removes as many layers of both kinds as the plan ({plan}), "
                "so its predicted accuracy is an extrapolation. Measured figures are not affected."
            )
        return choice

    def _finetune(self, lab: Lab, repaired: Candidate, deadline: Deadline) -> Candidate:
        self.salvage.offer(repaired)
        with self.clock.stage("compress"):
            options = DistilOptions(
                self.config.most_epochs, deadline, seed=self.config.seed, recipe=self.config.recipe
            )
            return lab.teacher.finetune(repaired, options)

    def _finish(self, result: Result, choice: Choice | None) -> Result:
        if choice:
            result = replace(
                result,
                found_by=choice.winner.result.name,
                searchers=choice.searchers,
                comparison=choice.comparison,
                front=choice.front,
                predictor=self.record.predictor_fit(),
            )
        if self.elsewhere:
            result = self.elsewhere.judged(result)
        return self.record.result(replace(result, seconds=self.clock.seconds()))


def _beside_predictions(result: Result, winner: Finding, profile: Profile) -> Result:
    assert result.speedup and result.drop_points
    return replace(
        result,
        speedup=replace(result.speedup, predicted=winner.result.speedup),
        drop_points=replace(result.drop_points, predicted=winner.predicted_drop_points),
        lever_shares=lever_shares(profile.layout, profile.latency, winner.result.plan),
    )
