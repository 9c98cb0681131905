"""Search: each searcher proposes a plan, sees it really evaluated, and tries again on the refitted tables."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from vitprune.agents.base import SearchOptions
from vitprune.agents.joint.base import Desk
from vitprune.agents.joint.registry import SEARCHERS
from vitprune.agents.ppo import check_hyperparams
from vitprune.core.config import Config
from vitprune.core.errors import InputError
from vitprune.core.joint import JointProfile, Trial
from vitprune.core.plan import Floats
from vitprune.core.progress import Deadline, Progress
from vitprune.core.result import SearcherResult
from vitprune.core.target import BYTES_PER_MB, Target
from vitprune.predictor.joint.problem import JointProblem, Reward
from vitprune.predictor.joint.reach import greatest_speedup
from vitprune.stages.joint.lab import JointLab

# A busy spell of a machine slows large float kernels most, and was seen to add a tenth to a speed-up.
AIM_MARGIN, TRIAL_MARGIN = 1.14, 1.1
SIZE_MARGIN = 0.99


@dataclass(frozen=True)
class JointFinding:
    """A searcher's best plan. `shortfall` is 0 if it should meet the target; more `merit` is better."""

    result: SearcherResult
    shortfall: float
    merit: float
    trials: tuple[Trial, ...] = ()

    @property
    def rank(self) -> tuple[float, float]:
        return -self.shortfall, self.merit


class JointSearch:
    """Without a `lab` there are no weights, and every figure is a prediction."""

    def __init__(
        self, profile: JointProfile, target: Target, config: Config, lab: JointLab | None, progress: Progress
    ) -> None:
        self._profile, self._target, self._config = profile, target, config
        self._lab, self._progress, self._reward = lab, progress, Reward.of(config.env_kwargs)

    def run(self, deadline: Deadline) -> list[JointFinding]:
        # Fixed beforehand, so that one searcher's overrun starves no other.
        seconds = deadline.seconds_left / len(self._config.searchers)
        return [self.find(name, Deadline.after(seconds)) for name in self._config.searchers]

    def find(self, name: str, deadline: Deadline) -> JointFinding:
        config, started = self._config, time.monotonic()
        options = SearchOptions(1, config.seed, config.n_timesteps, config.n_trials, None, config.hyperparams)
        desk = Desk(name, self._problem(()), options, self._progress)
        rounds, trials = None, list[Trial]()
        for left in range(config.evaluations, 0, -1):
            desk.options = replace(options, deadline=deadline.share(1 / (1 + left)))
            rounds = rounds or SEARCHERS[name](desk)
            next(rounds)
            plan = desk.best([trial.plan for trial in trials])
            if plan is None:
                break
            if self._lab is None:
                return self._finding(name, Trial(plan), started)
            with self._progress.task(f"Trying {name.upper()}'s plan", 1) as advance:
                trials.append(self._lab.trial(plan))
                advance(1)
            self._progress.scalar(
                f"search/{name}_best_measured", max(t.accuracy or 0 for t in trials), len(trials)
            )
            desk.problem = self._problem(trials)
            # A plan that keeps the target is worth more than the time limit.
            if deadline.passed and any(not self._shortfall(trial) for trial in trials):
                break
        best = max(trials, key=lambda trial: (-self._shortfall(trial), self._merit(trial)))
        return self._finding(name, best, started, trials)

    def _problem(self, trials: Sequence[Trial]) -> JointProblem:
        """It aims off the target by as much as the refitted tables still overrate the last trial."""
        target, lab = self._target, self._lab
        problem = JointProblem.of(
            self._profile.with_trials(*trials), target, self._config.levers, self._reward
        )
        if lab is None:
            return problem
        speed, size, in_reach = AIM_MARGIN, SIZE_MARGIN, greatest_speedup(problem) / TRIAL_MARGIN
        if trials and (last := trials[-1]).speedup and last.size_bytes:
            shares = problem.outcome(problem.space.choices(last.plan)).shares
            speed /= min(shares[0] * last.speedup, 1)
            size *= shares[2] * self._profile.size_bytes / last.size_bytes
        aim = replace(
            target,
            speedup=target.speedup and max(min(target.speedup * speed, in_reach), target.speedup),
            max_size_mb=target.max_size_mb and target.max_size_mb * size,
        )

        def learn_channels() -> list[Floats]:
            return (
                [each.double().numpy() for each in lab.cutter.scores("decore")]
                if self._profile.groups
                else []
            )

        return replace(problem, target=aim, learn_channels=learn_channels)

    def _shortfall(self, trial: Trial) -> float:
        assert trial.speedup and trial.params and trial.size_bytes
        target, profile = self._target, self._profile
        gaps = (
            target.speedup and 1 / trial.speedup - 1 / (TRIAL_MARGIN * target.speedup),
            target.fewer_params and trial.params / profile.params - (1 - target.fewer_params / 100),
            target.max_size_mb
            and (trial.size_bytes - target.max_size_mb * BYTES_PER_MB) / profile.size_bytes,
        )
        return sum(max(gap or 0, 0) for gap in gaps)

    def _merit(self, trial: Trial) -> float:
        """On few inputs, the error of the logits is a steadier measure than the accuracy."""
        assert (
            trial.logit_error is not None
            and trial.accuracy is not None
            and trial.speedup
            and trial.size_bytes
        )
        if self._reward.reward == "target":
            return -trial.logit_error
        return float(
            self._reward.value(trial.accuracy, 1 / trial.speedup, trial.size_bytes / self._profile.size_bytes)
        )

    def _finding(self, name: str, best: Trial, started: float, trials: Sequence[Trial] = ()) -> JointFinding:
        """Its predictions are those of the profile alone, which has not seen the plan."""
        plan = best.plan
        before = JointProblem.of(self._profile, self._target, self._config.levers, self._reward)
        outcome = before.outcome(before.space.choices(plan))
        accuracy, speedup = (
            float(before.fidelity.accuracy(outcome.squared_error)),
            float(1 / outcome.shares[0]),
        )
        seconds = time.monotonic() - started
        result = SearcherResult(
            name, plan, accuracy, best.accuracy, speedup, len(trials), seconds, best.speedup
        )
        if not trials:
            return JointFinding(result, float(outcome.shortfall), float(outcome.value))
        return JointFinding(result, self._shortfall(best), self._merit(best), tuple(trials))


def compare(findings: Sequence[JointFinding], is_product: bool) -> str | None:
    """How the lead searcher did against the best of the others."""
    if len(findings) < 2:
        return None
    lead, rival = findings[0], max(findings[1:], key=lambda each: each.rank)
    verb = "beat" if lead.rank > rival.rank else "lost to" if lead.rank < rival.rank else "tied with"
    basis = "measured after a quick repair" if lead.trials else "predicted"
    if lead.shortfall != rival.shortfall:
        detail = "they are not equally near the target"
    elif lead.trials and not is_product:
        detail = f"an output error of {-lead.merit:.3g} against {-rival.merit:.3g}, {basis}"
    else:
        detail = f"a value of {lead.merit:.2f} against {rival.merit:.2f}, {basis}"
    return f"{lead.result.name.upper()} {verb} {rival.result.name.upper()}, the best of the others: {detail}."


def check_searchers(config: Config) -> None:
    for name in config.searchers:
        if name not in SEARCHERS:
            raise InputError(
                f"In {config.env}, --algo and --compare take {', '.join(SEARCHERS)}, not {name}."
            )
    Reward.of(config.env_kwargs)
    if config.hyperparams:
        check_hyperparams(config.hyperparams)
