"""A run's steps: the finetuned models that it has measured and stored, and could deliver."""

from dataclasses import dataclass, replace

from vitprune.compression.comparison import Choice
from vitprune.compression.recovery import deploy
from vitprune.compression.space import SearchSpace
from vitprune.core.card import CARD, WEIGHTS
from vitprune.core.config import Config
from vitprune.core.plan import Plan
from vitprune.core.result import Result, Step
from vitprune.core.sequence import best_step, worst_case_drop
from vitprune.evaluator.baselines import Baselines
from vitprune.evaluator.evaluator import Candidate, Evaluator
from vitprune.evaluator.fallback import paired
from vitprune.evaluator.verification import write_model
from vitprune.pruning.layers import mark_layers, marked
from vitprune.pruning.metrics import Score
from vitprune.report.wording import step_line
from vitprune.run import Run
from vitprune.store.integrity import check_files, step_prefix
from vitprune.store.journal import plan_key
from vitprune.store.model_files import read_model

# The name in `found_by` of a plan that only shrinks the image.
RESOLUTION = "resolution"


@dataclass(frozen=True)
class Outcome:
    """A finetuned model, with its searcher's name and the search that found its plan, if there was one."""

    candidate: Candidate
    found_by: str
    choice: Choice | None = None


class Steps:
    """Tests, times and stores each finetuned model.

    Attributes:
        figures: Each step's measurements, in order.
        free: The speed-up over the dense float model that needs no search.
    """

    def __init__(
        self, space: SearchSpace, evaluator: Evaluator, baselines: Baselines | None, run: Run
    ) -> None:
        self.figures: list[Step] = []
        self.free = baselines.gain(baselines.best) if baselines and run.config.optimize else 1.0
        self._outcomes: list[Outcome] = []
        self._space, self._evaluator, self._baselines, self._run = space, evaluator, baselines, run

    def __getitem__(self, step: Step) -> Outcome:
        return self._outcomes[step.number - 1]

    @property
    def best(self) -> Step | None:
        return best_step(self.figures)

    @property
    def floors(self) -> list[Step]:
        """The steps that only shrink the image."""
        return [each for each in self.figures if each.found_by == RESOLUTION]

    def count(self, plan: Plan) -> int:
        """Returns the number of steps that have this plan."""
        return sum(each.plan == plan for each in self.figures)

    def add(self, outcome: Outcome, is_on_target: bool) -> None:
        """Measures a model as the next step. Ctrl-C then saves the best step so far."""
        run, number, plan = self._run, len(self.figures) + 1, outcome.candidate.plan

        def measure() -> Step:
            nonlocal outcome
            with run.pacer.measuring_step():
                outcome = replace(outcome, candidate=deploy(outcome.candidate, self._evaluator))
                step = self._measure(number, self.with_fallback(outcome.candidate))
                folder = run.open_folder() / step_prefix(number)
                folder.mkdir(parents=True, exist_ok=True)
                write_model(folder, outcome.candidate, self._evaluator)
            return replace(
                step,
                is_on_target=is_on_target,
                found_by=outcome.found_by,
                recovery=outcome.candidate.recovery,
            )

        with run.stage("compress"):
            step = run.journal.record_once(f"step {number} {plan_key(plan)}", Step, measure)
        self.figures.append(step)
        self._outcomes.append(outcome)
        run.log.note(
            step_line(self.figures, run.config.target, self.free, run.config.optimize, not self._space.device)
        )
        if best := self.best:
            run.best_model = self[best].candidate.model, self._evaluator.workload.card.pruned(best.plan)

    def with_fallback(self, small: Candidate) -> Candidate:
        """Returns the model as it would be delivered: under `--fallback`, with any baseline that it needs."""
        config, baselines = self._run.config, self._baselines
        if not (config.fallback and baselines):
            return small
        return paired(small, baselines, self._evaluator, config.max_drop or 0)

    def pair_speedup(self, candidate: Candidate) -> float:
        """Returns the speed-up of the mean time, which includes the images that are passed on."""
        own = self._space.deployed_speedup(candidate.plan, self._evaluator, candidate.engine)
        return 1 / (1 / own + candidate.fallback.share / self.free) if candidate.fallback else own

    def reopen(self, finished: Result) -> None:
        """Takes up the steps of a finished run, from their files."""
        folder, workload = self._run.open_folder(), self._evaluator.workload
        for step in finished.steps:
            check_files(folder, (CARD, WEIGHTS), step_prefix(step.number))
            model = read_model(folder / step_prefix(step.number), workload.dense).to(workload.pruner.device)
            # The quantizers and the distillation find layers by these names, which a stock model lacks.
            if not marked(model):
                mark_layers(model)
            candidate = self._evaluator.scored(model, step.plan, in_float=True)
            self.figures.append(step)
            self._outcomes.append(
                Outcome(replace(candidate, recovery=step.recovery), step.found_by or "none")
            )

    def _measure(self, number: int, candidate: Candidate) -> Step:
        """Judges a model by its score on the selection images, and times it."""
        plan, score, evaluator = candidate.plan, candidate.score, self._evaluator
        speedup = self._space.deployed_speedup(plan, evaluator, candidate.engine)
        step = Step(number, plan, speedup, *judge(score, evaluator, self._run.config), len(score.divergences))
        if not candidate.fallback:
            return step
        return replace(step, passed_share=candidate.fallback.share, pair_speedup=self.pair_speedup(candidate))


def judge(score: Score, evaluator: Evaluator, config: Config) -> tuple[float, float, bool]:
    """Returns the points that a model loses, their bound, and whether it keeps the limits on accuracy.

    For the fastest model within a limit, that limit must hold at 90% confidence, or the steps would
    end on a model that passed by luck. With a speed to reach, the measured loss decides.
    """
    dense, target = evaluator.teacher.dense_score, config.target
    drop = round(dense.accuracy - score.accuracy, 9)
    # A metric such as F1 is one figure for all the images, and so has no bound.
    bound = drop if evaluator.workload.metric else worst_case_drop(dense.correct, score.correct)
    keeps_all = target.max_drop is None or (bound if config.bounds_loss else drop) <= target.max_drop
    keeps_each_class = target.max_class_drop is None or score.class_drop_points <= target.max_class_drop
    return drop, bound, keeps_all and keeps_each_class
