"""A run in JointCompress-v0, which also narrows layers and lowers their precision."""

from dataclasses import dataclass, replace
from functools import partial

from vitprune.core.config import Config
from vitprune.core.joint import JointProfile
from vitprune.core.plan import Floats, Masks, Plan
from vitprune.core.profile import Deployment
from vitprune.core.progress import Deadline
from vitprune.core.result import Result
from vitprune.core.storage import read_json, write_json
from vitprune.core.target import Target
from vitprune.outputs import figures
from vitprune.outputs.journal import Journal
from vitprune.outputs.run_folder import PLAN, PROFILE, RunFolder
from vitprune.outputs.run_log import RunLog
from vitprune.predictor.joint.problem import JointProblem, Reward
from vitprune.predictor.joint.reach import check_reachable, greatest_speedup
from vitprune.pruning.distil import DistilOptions
from vitprune.stages.clock import Clock
from vitprune.stages.fastest import fastest_within, is_worth_keeping
from vitprune.stages.guard import guarded, take_up
from vitprune.stages.joint.effort import JointEffort, choose_effort
from vitprune.stages.joint.lab import JointLab
from vitprune.stages.joint.load import JointWorkload, load
from vitprune.stages.joint.profile import check_belongs, measure_profile, stored_profile
from vitprune.stages.joint.search import JointFinding, JointSearch, compare
from vitprune.stages.joint.verify import verify, write_model
from vitprune.stages.load import Objects
from vitprune.stages.record import Record, finished_result
from vitprune.stages.recovery import Candidate
from vitprune.stages.resuming import check_same_inputs, settled_effort
from vitprune.stages.saved import write_weights

# Of the time left under --time-limit. What these stages do not use goes to finetuning.
PROFILE_SHARE, SEARCH_SHARE = 0.35, 0.3


def run(config: Config, deployment: Deployment, log: RunLog, given: Objects) -> Result:
    this = _Run(config, log)
    with guarded(config, deployment, this.journal, this.salvage):
        plan, stored = read_json(config.plan, Plan) if config.plan else None, stored_profile(config)
        if stored and config.on_profile_alone:
            if deployment != stored.deployment:
                log.note(f"These predictions hold for the profile's deployment alone: {stored.deployment}.")
            return this.stop_early(this.begin(stored))
        take_up(config, this.journal)
        with this.clock.stage("load"):
            workload = load(config, deployment, log, given)
        if stored:
            check_belongs(stored, workload, config)
        if finished := finished_result(config, plan):
            check_same_inputs(finished.inputs_digest, workload.inputs_digest)
            return finished
        lab = this.open_lab(workload)
        if plan is not None:
            lab.check(plan)
            this.open_folder()
            return this.verify(lab, _Attempt(this.recover(lab, plan, this.deadline)))
        profile = this.begin(stored or this.profile(lab))
        if config.stop_after:
            return this.stop_early(profile)
        return this.verify(lab, this.meet_target(lab, profile), profile)


@dataclass(frozen=True)
class _Attempt:
    candidate: Candidate
    findings: tuple[JointFinding, ...] = ()


def _winner(findings: tuple[JointFinding, ...]) -> JointFinding:
    return max(findings, key=lambda each: each.rank)


class _Run:
    def __init__(self, config: Config, log: RunLog) -> None:
        self.config, self.target, self.log = config, config.target, log
        self.clock, self.journal = Clock(config.minutes_allowed), Journal()
        self._lab: JointLab | None = None
        self._record: Record | None = None
        self._latest: Candidate | None = None

    def open_lab(self, workload: JointWorkload) -> JointLab:
        with self.clock.stage("load"):
            choose = partial(choose_effort, workload, self.clock.deadline)
            effort = settled_effort(self.journal, workload.inputs_digest, JointEffort, choose)
            self._lab = lab = JointLab(workload, effort, self.config.seed, self.log, self.journal)
            if not self.config.skip_accuracy_check:
                lab.check_labels()
            self.deadline = self.clock.deadline.less(lab.verify_seconds())
        return lab

    def open_folder(self) -> Record:
        if self._record is None:
            self._record = Record(self.config, self.log, self.journal)
            if lab := self._lab:
                settled_effort(self.journal, lab.workload.inputs_digest, JointEffort, lambda: lab.effort)
        return self._record

    def profile(self, lab: JointLab) -> JointProfile:
        with self.clock.stage("profile"):
            return measure_profile(lab, self.config, self.deadline.share(PROFILE_SHARE), self.open_folder)

    def begin(self, profile: JointProfile) -> JointProfile:
        if self._record:
            write_json(self._record.folder.path / PROFILE, profile)
        if self.config.stop_after != "profile":
            check_reachable(JointProblem.of(profile, self.target, self.config.levers))
        write_json(self.open_folder().folder.path / PROFILE, profile)
        return profile

    def meet_target(self, lab: JointLab, profile: JointProfile) -> _Attempt:
        def attempt(target: Target, deadline: Deadline) -> _Attempt:
            findings = self._search(profile, target, deadline.share(SEARCH_SHARE))
            return _Attempt(self.recover(lab, _winner(findings).result.plan, deadline), findings)

        if self.target.max_drop is None or not self.target.wants_fastest:
            return attempt(self.target, self.deadline)

        def attempt_at(speedup: float, left: int) -> tuple[_Attempt, Masks | Floats]:
            made = attempt(Target(speedup=speedup), self.deadline.share(1 / left))
            self._offer(lab, made.candidate)
            return made, made.candidate.score.correct

        greatest = greatest_speedup(JointProblem.of(profile, Target(), self.config.levers))
        dense = lab.teacher.dense_score.correct
        if best := fastest_within(self.target.max_drop, dense, greatest, attempt_at, self.log):
            return best
        self.log.note("No compressed model is sure to keep --max-drop, so no layer is changed.")
        return _Attempt(lab.teacher.repair(Plan()))

    def recover(self, lab: JointLab, plan: Plan, deadline: Deadline) -> Candidate:
        with self.clock.stage("compress"):
            self._offer(lab, repaired := lab.teacher.repair(plan))
            options = DistilOptions(self.config.most_epochs, deadline, seed=self.config.seed)
            trained = lab.teacher.finetune(repaired, options)
            if not self.target.wants_fastest:
                return trained
            return replace(trained, score=lab.teacher.score(lab.deployed(trained.model, plan), plan))

    def verify(self, lab: JointLab, attempt: _Attempt, profile: JointProfile | None = None) -> Result:
        candidate, workload, folder = attempt.candidate, lab.workload, self.open_folder().folder
        result = Result(self.config.env, workload.metric_name, self.target, workload.deployment)
        found_by = "user" if self.config.plan else "none"
        result = replace(result, plan=candidate.plan, found_by=found_by, recovery=candidate.recovery)
        with self.clock.stage("verify"):
            write_model(folder, candidate.model, candidate.plan, lab)
            result = verify(result, folder, lab)
        if profile and attempt.findings and result.speedup and result.drop_points:
            winner = _winner(attempt.findings).result
            drop = replace(result.drop_points, predicted=profile.accuracy - winner.predicted_accuracy)
            result = replace(
                result, speedup=replace(result.speedup, predicted=winner.speedup), drop_points=drop
            )
        return self._finish(result, attempt.findings, profile)

    def stop_early(self, profile: JointProfile) -> Result:
        result = Result(self.config.env, profile.metric, self.target, profile.deployment)
        if self.config.stop_after == "profile":
            return self._finish(result, (), profile)
        findings = self._search(profile, self.target, self.clock.deadline.share(0.9))
        winner, problem = _winner(findings).result, JointProblem.of(profile, self.target)
        limit, lost = self.target.max_drop, profile.accuracy - winner.predicted_accuracy
        is_met = not problem.outcome(problem.space.choices(winner.plan)).shortfall
        result = replace(result, plan=winner.plan, target_met=is_met and (limit is None or lost <= limit))
        return self._finish(result, findings, profile)

    def salvage(self, folder: RunFolder) -> None:
        kept = "Its measurements are"
        if self._lab and self._latest:
            write_weights(folder, self._latest.model, self._lab.workload.card.pruned(self._latest.plan))
            kept = "The best model so far, which is in float and not yet tested or timed, is"
        self.log.note(f"{kept} kept. The same command with --resume --out {folder.path} continues.")

    def _offer(self, lab: JointLab, candidate: Candidate) -> None:
        if is_worth_keeping(self.target, lab.teacher.dense_score, candidate.score):
            self._latest = candidate

    def _search(self, profile: JointProfile, target: Target, deadline: Deadline) -> tuple[JointFinding, ...]:
        with self.clock.stage("search"):
            findings = tuple(JointSearch(profile, target, self.config, self._lab, self.log).run(deadline))
        write_json(self.open_folder().folder.path / PLAN, _winner(findings).result.plan)
        return findings

    def _finish(
        self, result: Result, findings: tuple[JointFinding, ...], profile: JointProfile | None
    ) -> Result:
        if profile and findings:
            winner = _winner(findings).result
            self.log.picture("plan/chosen", figures.layer_picture(winner.plan, profile))
            result = replace(
                result,
                found_by=winner.name,
                searchers=tuple(each.result for each in findings),
                comparison=compare(findings, Reward.of(self.config.env_kwargs).reward == "product"),
            )
        return self.open_folder().result(replace(result, seconds=self.clock.seconds()))
