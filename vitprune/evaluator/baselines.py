"""The baselines' measurements, and the choices that follow from them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np
from torch import Tensor

from vitprune.core.config import AUTO
from vitprune.core.errors import InputError
from vitprune.core.intervals import speedup_interval
from vitprune.core.plan import Floats, Plan
from vitprune.core.profile import LatencyTable
from vitprune.core.result import Baseline, Estimate
from vitprune.core.scratch import ScratchFolder
from vitprune.core.sequence import LEAST_GAIN, worst_case_drop
from vitprune.core.target import BYTES_PER_MB, Target
from vitprune.evaluator.conversions import GIVEN, Conversion, conversions, conversions_on
from vitprune.evaluator.evaluator import Candidate, Evaluator
from vitprune.pruning.metrics import Score
from vitprune.report.wording import conversion_name
from vitprune.run import Run
from vitprune.runtimes.base import Engine, Runtime
from vitprune.runtimes.onnx_export import shared_exports
from vitprune.runtimes.timing import Repeats, time_side_by_side

# What the best baseline may lose where the target sets no limit.
USUAL_DROP_POINTS = 1.0
# A float32 export that is this near the dense model on so many images takes the dense score.
EXACT_NATS, COMPARED_IMAGES = 1e-6, 16
MIN_ROUNDS = 11
# A baseline that passes a limit on speed by this factor also passes the verdict's own timing.
SAFE_MARGIN = 1.1


@dataclass(frozen=True, eq=False)
class Row:
    """A conversion's score on the first selection images, and its milliseconds in each timed round."""

    conversion: Conversion
    score: Score
    times_ms: Floats

    @property
    def latency_ms(self) -> float:
        return float(np.median(self.times_ms))

    def over(self, other: "Row") -> Estimate:
        return speedup_interval(other.times_ms, self.times_ms)


class Baselines:
    """The constructor builds, scores and times every conversion.

    With a latency `table`, they are the table's conversions, and have its times.

    Attributes:
        given: The model as given or, with a table, the dense float model.
        images: The number of selection images that the rows' scores are from.
        best: The fastest that keeps the limit on the drop. int8 loses a tie with float32.
        runtime: The runtime that the run goes on with: the best baseline's, unless the user chose one.
    """

    def __init__(self, evaluator: Evaluator, run: Run, table: LatencyTable | None = None) -> None:
        self._evaluator, self._run, self.table, config = evaluator, run, table, run.config
        count = len(evaluator.teacher.selection.labels)
        # A metric needs every class, however rare.
        self.images = count if evaluator.workload.metric else min(count, evaluator.budget.table_images)
        self._scratch = ScratchFolder()
        self._engines: dict[Conversion, tuple[Engine | Path, Plan]] = {}
        self._whole_score = cache(partial(self._recalled_score, count=None))
        self._max_drop = USUAL_DROP_POINTS if config.max_drop is None else config.max_drop
        offered = (
            [each for each in conversions_on(run.runtime) if each.name in table.conversions]
            if table
            else conversions(config, run.runtime, run.log)
        )
        with shared_exports():
            self.rows = self._measure(offered)
        self.given = self.rows[0]
        is_named = config.optimize and config.runtime != AUTO
        self._deliverable = [
            row
            for row in self.rows
            if (not is_named or row.conversion.runtime.deployment.runtime == config.runtime)
            # Only an exported graph can hold two models.
            and (row.conversion.runtime.exports or not config.fallback)
        ]
        keeping = (row for row in self._contenders() if self._keeps(row.conversion, self._max_drop))
        self.best = next(keeping, None) or max(self._deliverable, key=_accuracy)
        chooses = config.optimize or config.runtime == AUTO
        self.runtime: Runtime = self.best.conversion.runtime.tuned() if chooses else run.runtime
        self._set_aside({self.best, self.in_float(self.runtime)})

    def figures(self) -> tuple[Baseline, ...]:
        workload = self._evaluator.workload
        # The test split may have labels where the selection split has none.
        metric = workload.metric_name if self.given.score.has_labels else workload.task.metric_names[0]
        return tuple(
            Baseline(
                name=row.conversion.name,
                runtime=row.conversion.runtime.deployment.runtime,
                precision=row.conversion.precision,
                accuracy=row.score.accuracy,
                latency_ms=self.given.latency_ms / self._speed(row),
                speedup=self._speed(row),
                images=self.images,
                dtype=row.conversion.runtime.deployment.dtype if row.conversion.is_int8 else None,
                metric=None if metric == workload.metric_name else metric,
                timed_on=self.table.machine if self.table else None,
            )
            for row in self.rows
        )

    def corrections(self) -> Iterator[str]:
        """A note for each row, down to the best, that is on the other side of the limit on all the images."""
        teacher, figures = self._evaluator.teacher, dict(zip(self.rows, self.figures(), strict=True))
        ranked = self._contenders()
        for row in ranked[: ranked.index(self.best) + 1]:
            drop = self._whole_drop(row.conversion)
            keeps = drop <= self._max_drop
            if keeps != (self.given.score.accuracy - row.score.accuracy <= self._max_drop):
                yield (
                    f"{conversion_name(figures[row])} is {'within' if keeps else 'over'} the limit of "
                    f"{self._max_drop:g}: it loses a measured {drop:z.2f} points on "
                    f"{len(teacher.selection.labels):,} validation images. "
                    f"The table's figure differs, since it is for the first {self.images:,} only."
                )

    @cached_property
    def best_outputs(self) -> Tensor:
        """The best baseline's outputs on the selection images."""
        return self._outputs(self.best.conversion, None)

    def engine(self, row: Row) -> Engine:
        return self._built(row.conversion)[0]

    def in_float(self, runtime: Runtime) -> Row:
        """The dense float model on a runtime."""
        floats = (row for row in self.rows if not row.conversion.is_int8)
        return next(row for row in floats if row.conversion.runtime.deployment == runtime.deployment)

    def gain(self, row: Row) -> float:
        """Returns a row's speed-up over the dense float model on the run's runtime."""
        return row.over(self.in_float(self.runtime)).measured

    def is_int8_slower(self) -> bool:
        """Tells whether the run's runtime was measured in int8, and was slower in that than in float."""
        same = self.in_float(self.runtime)
        own = (row for row in self.rows if row.conversion.runtime.deployment == self.runtime.deployment)
        return 0 < max((row.over(same).high for row in own if row.conversion.is_int8), default=0) < 1

    def reference(self, target: Target, runtime: Runtime) -> Row:
        """The baseline that the target's speed-up is over, for a model on this runtime."""
        if target.relative_to is None:
            return self.in_float(runtime)
        return self.given if target.relative_to == GIVEN else self.best

    def meeting(self, target: Target) -> Row | None:
        """The most accurate that safely meets the target, or else the fastest that meets it at all."""
        if target.wants_fastest or target.budget or target.fewer_params:
            return None
        rows = [row for row in self._deliverable if self._meets(row, target, 1)]
        safe = [row for row in self._fastest_first(rows) if self._meets(row, target, SAFE_MARGIN)]
        ranked = [*sorted(safe, key=_accuracy, reverse=True), *self._fastest_first(rows)]
        return next((row for row in ranked if self._keeps(row.conversion, target.max_drop)), None)

    def beating(self, speedup: float, score: Score) -> Row | None:
        """The fastest that is no worse than a model in either figure. `speedup` is over the float model."""
        rows = self._fastest_first([row for row in self._deliverable if self.gain(row) >= speedup])
        better = (row for row in rows if self._whole_score(row.conversion).accuracy >= score.accuracy)
        return next((row for row in better if self._keeps(row.conversion, None)), None)

    def candidate(self, row: Row) -> Candidate:
        engine, plan = self._built(row.conversion)
        return Candidate(
            plan,
            self._evaluator.workload.original.dense,
            row.score,
            conversion=(row.conversion.runtime, engine),
        )

    def _built(self, conversion: Conversion) -> tuple[Engine, Plan]:
        workload = self._evaluator.teacher.worker.workload.original
        engine, plan = self._engines.get(conversion) or conversion.build(workload)
        if isinstance(engine, Path):
            engine = conversion.runtime.open(engine, lambda: workload.dense)
        self._engines[conversion] = engine, plan
        return engine, plan

    def _set_aside(self, needed: Collection[Row]) -> None:
        """Keeps the other exported engines on disk until the verdict, since each holds its own weights."""
        for conversion in (row.conversion for row in self.rows if row not in needed):
            if conversion.runtime.exports and conversion in self._engines:
                engine, plan = self._built(conversion)
                (folder := Path(self._scratch.name, conversion.name)).mkdir()
                engine.save(folder / conversion.runtime.file, {})
                self._engines[conversion] = folder, plan

    def _contenders(self) -> list[Row]:
        """Returns the rows that may be the best, the fastest first. int8 loses a tie with float32."""
        ranked = self._fastest_first(self._deliverable)
        # The best row's runtime is the run's, which a tie must not leave without int8.
        quantizable = (row for row in ranked if row.conversion.runtime.linear_precisions)
        exact = [row for row in quantizable if row.conversion.precision == "float32"]

        def is_tied(row: Row) -> bool:
            # A few disturbed rounds widen the interval, so the median must be near as well.
            gains = (row.over(each) for each in exact if row.conversion.is_int8)
            return any(each.low <= 1 and each.measured < LEAST_GAIN for each in gains)

        return sorted(ranked, key=is_tied)

    def _speed(self, row: Row) -> float:
        return row.over(self.given).measured

    def _fastest_first(self, rows: Sequence[Row]) -> list[Row]:
        return sorted(rows, key=self._speed, reverse=True)

    def _keeps(self, conversion: Conversion, max_drop: float | None) -> bool:
        """Tells whether a conversion keeps this limit, and any on each class, on all the selection images."""
        class_limit = self._run.config.max_class_drop
        if class_limit is not None and self._whole_score(conversion).class_drop_points > class_limit:
            return False
        teacher = self._evaluator.teacher
        # With too few images for any bound, no pair is made, and the baseline is judged as it is without one.
        if max_drop is not None and self._run.config.fallback and teacher.least_bound <= max_drop:
            # No threshold can keep a bound that the large model breaks by itself.
            own = self._whole_score(conversion)
            return worst_case_drop(teacher.dense_score.correct, own.correct) <= max_drop
        return max_drop is None or self._whole_drop(conversion) <= max_drop

    def _whole_drop(self, conversion: Conversion) -> float:
        return self._evaluator.teacher.dense_score.accuracy - self._whole_score(conversion).accuracy

    def _meets(self, row: Row, target: Target, margin: float) -> bool:
        reference = self.reference(target, row.conversion.runtime)
        return (
            (target.speedup is None or row.over(reference).low >= margin * target.speedup)
            and (target.latency_ms is None or margin * row.latency_ms <= target.latency_ms)
            and (
                target.max_size_mb is None or self.engine(row).size_bytes <= target.max_size_mb * BYTES_PER_MB
            )
        )

    def _measure(self, offered: Sequence[Conversion]) -> list[Row]:
        log = self._run.log
        scores: dict[Conversion, Score] = {}
        for each in log.track("Converting the dense model", offered):
            if self._cannot_win(each, scores):
                continue
            deployments = [other.runtime.deployment for other in scores]
            # Where the float model has failed, so would its int8 form.
            if each.is_int8 and each.runtime.deployment not in deployments:
                continue
            try:
                scores[each] = self._recalled_score(each, self.images)
            except InputError as error:
                if each.name == GIVEN or each.runtime.deployment.runtime == self._run.config.runtime:
                    raise
                log.note(f"The baselines leave out {each.name}. {error}")

        def time() -> Floats:
            if table := self.table:
                return np.tile(
                    [table.profile.latency_ms / table.conversions[each.name] for each in scores], MIN_ROUNDS
                )
            timers = [self._evaluator.timer(self._built(each)[0]) for each in scores]
            repeats = Repeats(self._evaluator.budget.timing_seconds / 3, MIN_ROUNDS)
            timing = time_side_by_side(timers, repeats, log, "Timing the baselines")
            return timing.blocks_ms.ravel()

        times_ms = self._evaluator.timed(f"baselines {[each.name for each in scores]}", time)
        return list(map(Row, scores, scores.values(), np.reshape(times_ms, (-1, len(scores))).T))

    def _cannot_win(self, conversion: Conversion, scores: Mapping[Conversion, Score]) -> bool:
        """Tells whether `optimize` can spare a runtime without int8, since an int8 model is accurate enough.

        The table's images decide, because only the model that turns out fastest is worth scoring on them all.
        """
        if not self._run.config.optimize or conversion.name == GIVEN or conversion.runtime.linear_precisions:
            return False
        given = next((score.accuracy for score in scores.values()), 0)
        return any(
            each.is_int8 and given - score.accuracy <= self._max_drop and self._keeps(each, None)
            for each, score in scores.items()
        )

    def _recalled_score(self, conversion: Conversion, count: int | None) -> Score:
        reference = self._evaluator.teacher.selection.first(count)
        tensors = self._run.journal.once(
            f"baseline {conversion.name} {len(reference.labels)}",
            lambda: reference.score(self._outputs(conversion, count)).as_tensors(),
        )
        return Score.from_tensors(tensors)

    def _outputs(self, conversion: Conversion, count: int | None) -> Tensor:
        """Returns the outputs on the first selection images. An exact export takes the dense model's."""
        teacher, engine = self._evaluator.teacher, self._built(conversion)[0]
        if conversion.name == GIVEN or (
            conversion.precision == "float32"
            and teacher.score(engine, count=COMPARED_IMAGES).divergence < EXACT_NATS
        ):
            return teacher.selection.dense_logits[:count]
        return teacher.outputs(engine, count=count, is_quantized=conversion.is_int8)


def _accuracy(row: Row) -> float:
    return row.score.accuracy
