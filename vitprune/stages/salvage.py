"""What a run keeps when the user interrupts it."""

from vitprune.core.plan import Plan
from vitprune.core.profile import Profile
from vitprune.core.progress import Progress
from vitprune.core.storage import write_json
from vitprune.core.target import Target
from vitprune.outputs.run_folder import CARD, PLAN, RunFolder
from vitprune.predictor.fit import build_problem
from vitprune.stages.fastest import is_worth_keeping
from vitprune.stages.lab import Lab
from vitprune.stages.recovery import Candidate
from vitprune.stages.saved import write_weights


class Salvage:
    """The run sets `lab` and `profile` once it has them."""

    def __init__(self, target: Target, progress: Progress) -> None:
        self._target, self._progress = target, progress
        self.lab: Lab | None = None
        self.profile: Profile | None = None
        self._candidate: Candidate | None = None

    def offer(self, candidate: Candidate) -> None:
        """Finetuning may go on changing its model."""
        assert self.lab
        if is_worth_keeping(self._target, self.lab.teacher.dense_score, candidate.score):
            self._candidate = candidate

    def write(self, folder: RunFolder) -> None:
        kept = "Its measurements are"
        if self.lab and self._candidate:
            write_weights(folder, self._candidate.model, self.lab.workload.card.pruned(self._candidate.plan))
            kept = "The best model so far, which is not yet tested or timed, is"
        elif not (folder.path / CARD).exists() and (plan := self._best_plan()):
            write_json(folder.path / PLAN, plan)
            kept = "The best plan so far is"
        self._progress.note(f"{kept} kept. The same command with --resume --out {folder.path} continues.")

    def _best_plan(self) -> Plan | None:
        """The most faithful of the evaluated plans that are predicted to meet the target."""
        if not (self.lab and self.profile):
            return None
        scores, depth = self.lab.scores, self.profile.layout.depth
        problems = {
            setting: build_problem(
                self.profile.with_samples([self.lab.sample(setting, "search")]), self._target, setting
            )
            for setting in scores
            if setting == setting.setting
        } | {Plan(): build_problem(self.profile, self._target)}
        meeting = [
            plan
            for plan in scores
            if plan.setting in problems and not problems[plan.setting].shortfall(plan.mask(depth))
        ]
        return min(meeting, key=lambda plan: scores[plan].logit_error, default=None)
