"""The evaluator, which builds, scores and times plans, and does each only once."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Literal

import torch
from torch import nn

from vitprune.core.budget import Budget
from vitprune.core.config import Config
from vitprune.core.plan import Floats, Plan
from vitprune.core.profile import ImagePasses, Origin, Sample
from vitprune.core.progress import SILENT, Progress
from vitprune.core.result import Estimate, Recovery, Result
from vitprune.evaluator.teacher import Teacher
from vitprune.evaluator.worker import Worker, quick_images
from vitprune.pacer import Pacer
from vitprune.pruning.autocast import autocast
from vitprune.pruning.batches import size
from vitprune.pruning.blocks import Replacement
from vitprune.pruning.metrics import Reference, Score
from vitprune.pruning.repair.activations import screened_images
from vitprune.pruning.site_scores import learn_site_scores
from vitprune.pruning.sizes import count_parameters
from vitprune.pruning.trainer import Checkpoint, Pace, TrainOptions, unpaced
from vitprune.pruning.width.channels import Kept
from vitprune.pruning.width.selection import ChannelSelector
from vitprune.runtimes.base import Engine, Runtime
from vitprune.runtimes.timing import Repeats, Timer, time_side_by_side
from vitprune.store import migrations
from vitprune.store.journal import Journal, Tensors, plan_key
from vitprune.workload import Workload

TRIAL_WINDOWS = 3

Repair = Literal["quick", "full"] | None


@dataclass(frozen=True)
class Candidate:
    """A pruned float model, with its score on the selection split: its `engine`'s, or else its own.

    A baseline has the dense model itself, and the runtime and the engine of its `conversion`.
    `engine` is the quantized model as it is deployed, if that has been built.
    With a `fallback`, the score is the pair's.
    """

    plan: Plan
    model: nn.Module
    score: Score
    recovery: Recovery | None = None
    conversion: tuple[Runtime, Engine] | None = None
    engine: Engine | None = None
    fallback: "Fallback | None" = None


@dataclass(frozen=True)
class Fallback:
    """The baseline that gets the images with a margin below `threshold`, and their share of the selection."""

    large: Candidate
    threshold: float
    share: float


class Evaluator:
    """The real measurements of one workload's plans.

    Attributes:
        runtime: The runtime that the model is delivered on. The workload's may be a quicker proxy.
        base_size: The image size of the finetuned model that cuts are made from; None for the dense model.
        repair_name: The quick repair's description. Samples compare only if they have the same one.
        known: Samples from an earlier run or from another worker, which are not measured again.
        reference: The engine to time plans beside, with its speed-up over the dense float model. Under
            another load, that model would slow down otherwise than the one that the target names.
    """

    def __init__(
        self,
        workload: Workload,
        budget: Budget,
        progress: Progress = SILENT,
        journal: Journal | None = None,
        seed: int = 0,
        pacer: Pacer | None = None,
    ) -> None:
        self.workload, self.budget, self.progress = workload, budget, progress
        self.runtime = workload.runtime
        self._deployed_dense: Engine | None = None
        self.journal = journal or Journal()
        self.pacer = pacer or Pacer()
        self.base_size: int | None = None
        self._base_reference: Reference | None = None
        self._seed = seed
        self._quick_images = quick_images(workload, budget, None)
        self.repair_name = "quick repair on {} images, scored on {}".format(*map(size, self._quick_images))
        self.known: dict[Plan, Sample] = {}
        self.reference: tuple[Engine, float] | None = None
        self._proxy_reference: tuple[Engine, float] | None = None
        self._results: dict[str, Tensors] = {}
        self._last_scored: Plan | None = None
        # Plans that differ only in their precisions share a model and an export, as do a score and a timing.
        self._trial_model = lru_cache(1)(self.build)
        self._trial_export = lru_cache(1)(self._export_trial)
        self._trial_engine = lru_cache(1)(self._quantize_trial)

    @cached_property
    def teacher(self) -> Teacher:
        return Teacher(Worker(self.workload, self.budget, self.progress), self.journal)

    @cached_property
    def replacements(self) -> list[Replacement]:
        return self.teacher.worker.fit_replacements()

    @cached_property
    def channels(self) -> ChannelSelector:
        # The importance depends on the head, which the teacher fits.
        base, budget = self.teacher.worker.base, self.teacher.worker.base_budget
        read, more = (
            partial(base.batch, count) for count in (budget.quick_selection_images, budget.repair_images)
        )
        suffix = f" at {self.base_size}" if self.base_size else ""

        def once(key: str, compute: Callable[[], Tensors]) -> Tensors:
            return self.journal.once(key + suffix, compute)

        return ChannelSelector(base.pruner, read, self._seed, self.progress, once, more)

    @cached_property
    def dense_engine(self) -> Engine:
        """The engine to time others against. It may have been built before the head was fitted."""
        original = self.workload.original
        return original.float_engine(original.dense, Plan(), self.workload.runtime)

    @cached_property
    def uncut_engine(self) -> Engine:
        """The engine of the model that plans change, which is the dense one unless there is a student."""
        workload = self.workload
        return workload.float_engine(workload.dense, Plan()) if workload.teacher else self.dense_engine

    @cached_property
    def images_digest(self) -> str:
        """A digest of the quick repair's pixels and labels."""
        digest = hashlib.sha256()
        for images in self._quick_images:
            for index in range(size(images)):
                pixels, label = images[index]
                digest.update(pixels.detach().cpu().numpy().tobytes() + f"{label},".encode())
        return digest.hexdigest()[:16]

    @property
    def has_proxy(self) -> bool:
        return self.runtime.deployment != self.workload.deployment

    def deploy_on(self, runtime: Runtime, dense: Engine | None = None) -> None:
        """Changes the runtime, before any plan is measured. `dense` is the float model's engine on it."""
        self.runtime, self._deployed_dense = runtime, dense
        if runtime.proxy.deployment != self.workload.deployment:
            self.workload = replace(self.workload, runtime=runtime.proxy)

    def restart_from(self, finetuned: Candidate | None) -> None:
        """Makes later cuts from a model that was finetuned at a smaller size, or from the dense model again.

        A trial then costs only what the small images do, and its errors are measured against that model.
        """
        worker, self.base_size = self.teacher.worker, finetuned.plan.image_size if finetuned else None
        worker.restart_from(finetuned.model if finetuned else None, self.base_size)
        for cached in ("replacements", "channels"):
            vars(self).pop(cached, None)
        self._base_reference = self._proxy_reference = None
        if finetuned:
            count = worker.base_budget.quick_selection_images
            outputs = worker.selection_outputs(finetuned.model, self.base_size, count)[0]
            self._base_reference = replace(
                self.teacher.selection.first(count),
                dense_logits=outputs[: len(self.teacher.selection.labels)],
            )
            self.repair_name = "quick repair on {} images, scored on {}".format(
                *map(size, quick_images(worker.base, worker.base_budget, None))
            )

    def timed(self, key: str, measure: Callable[[], Iterable[float]]) -> list[float]:
        """Returns the figures of a timing, which a run measures only once."""
        return self.pacer.timings(key, lambda: migrations.recall_timing(self.journal, key) or measure())

    def deployed_dense(self) -> Engine:
        """The dense float model on `runtime`, with its fitted head."""
        if self._deployed_dense is None:
            original = self.teacher.worker.workload.original
            self._deployed_dense = original.float_engine(original.dense, Plan(), self.runtime)
        return self._deployed_dense

    def new_result(self, config: Config) -> Result:
        """Returns a result with what is known before any plan is tried."""
        return Result(
            config.env,
            self.workload.metric_name,
            config.target,
            self.runtime.deployment,
            may_be_seen=self.workload.may_be_seen,
            selection_accuracy=self.teacher.dense_score.accuracy,
        )

    def kept(self, plan: Plan) -> Kept:
        return self.channels.kept(plan) if plan.widths else {}

    def build(self, plan: Plan, repair: Repair) -> nn.Module:
        """The plan's float model. Unrepaired, it shares the dense weights, and is only for timing."""
        kept = self.kept(plan)
        if not repair:
            return self.workload.pruner.view(plan, kept=kept)
        worker, has_sites = self.teacher.worker, plan.attention or plan.gelu
        base, budget = worker.base, worker.base_budget
        if self.base_size:
            assert plan.image_size == self.base_size
            plan = replace(plan, image_size=None)
        count = budget.quick_repair_images if repair == "quick" else budget.repair_images
        images = base.batch(count) if kept else None
        replacements = self.replacements if has_sites else ()
        model = base.pruner.prune(plan, replacements, kept, images, budget.bfloat16)
        if base.layout and (has_sites or plan.image_size or plan.merge or plan.importance == "obs"):
            worker.repair(model, plan, kept, repair == "quick")
        return model

    def engine(self, model: nn.Module, plan: Plan) -> Engine:
        return self.quantize(
            self.workload.float_engine(model, plan, self.runtime), plan, self.budget.repair_images
        )

    def unrepaired_engine(self, plan: Plan) -> Engine:
        """Returns the plan's engine with arbitrary weights in its cut layers, which serves only to time."""
        return self._trial_engine(plan, None)

    def quantize(self, engine: Engine, plan: Plan, images: int) -> Engine:
        return engine.quantize(plan, partial(self.workload.batch, images, plan.image_size))

    def score(self, plan: Plan) -> Score:
        """Returns a plan's score after the quick repair."""
        return Score.from_tensors(
            self._once(f"evaluation {plan_key(plan)}", lambda: self._score(plan).as_tensors())
        )

    def screen(self, plan: Plan) -> float:
        """The logit error of a plan without widths, with no repair and on a few images."""

        def measure() -> Tensors:
            worker, own = self.teacher.worker, replace(plan, image_size=None) if self.base_size else plan
            error = worker.screen(worker.base.pruner.view(own, self.replacements), own)
            return {"error": torch.tensor(error, dtype=torch.float64)}

        return float(self._once(f"screening {plan_key(plan)}", measure)["error"])

    @property
    def image_passes(self) -> ImagePasses:
        repaired, scored = map(size, self._quick_images)
        return ImagePasses(repaired + scored, screened_images(scored))

    def sample(self, plan: Plan, origin: Origin = "search") -> Sample:
        if plan in self.known:
            return replace(self.known[plan], origin=origin)
        score, fingerprint = self.score(plan), self.workload.fingerprint
        # The coefficient of determination has no lower bound.
        accuracy = max(score.accuracy, -100)
        return Sample(
            plan, accuracy, score.divergence, origin, self.repair_name, fingerprint, score.logit_error
        )

    def speedup(self, plan: Plan, windows: int = TRIAL_WINDOWS) -> Estimate:
        """The speed-up in a short timing. It does not depend on the weights, so it needs no recovery."""

        def time() -> Estimate:
            on_proxy = self._proxy_reference if plan.is_quantized else None
            reference = (on_proxy if self.has_proxy else self.reference) or (self.dense_engine, 1.0)
            return self._speedup_by(reference, self._engine_to_measure(plan), plan, windows)

        return self._timed_once(f"timing {plan_key(plan)}", time)

    def use_as_proxy_reference(self, plan: Plan) -> None:
        """Makes a quantized plan on the proxy what `reference` is on the runtime."""
        ratio = self.speedup(plan).measured
        self._proxy_reference = self._engine_to_measure(plan), ratio

    def deployed_speedup(self, plan: Plan, engine: Engine | None = None) -> Estimate:
        """Returns the speed-up on `runtime`. Without its `engine`, the plan may take a minute to build."""
        if not self.has_proxy:
            return self.speedup(plan)

        def time() -> Estimate:
            built = engine
            if not built:
                # Calibrated, since the images decide whether SmoothQuant's products are added.
                model = self._trial_model(plan, "quick" if plan.image_size == self.base_size else None)
                built = self.workload.float_engine(model, plan, self.runtime)
                built = self.quantize(built, plan, self.budget.quick_repair_images)
            return self._speedup_by(self.reference or (self.deployed_dense(), 1.0), built, plan)

        return self._timed_once(f"deployed {plan_key(plan)}", time)

    def speedup_of(
        self,
        engine: Engine,
        image_size: int | None = None,
        dense: Engine | None = None,
        windows: int = TRIAL_WINDOWS,
    ) -> Estimate:
        repeats = Repeats(self.budget.timing_seconds / 3, min_rounds=11, max_rounds=100)
        # The proxy's reference is built at the base's size, and may take no other.
        dense_size = self.base_size if self._proxy_reference and dense is self._proxy_reference[0] else None
        timers = self.timer(dense or self.dense_engine, dense_size), self.timer(engine, image_size)
        return time_side_by_side(timers, repeats, windows=windows).speedup()

    def timer(self, engine: Engine, image_size: int | None = None) -> Timer:
        return engine.timer(
            self.workload.calibration.at(image_size).batch(self.workload.deployment.batch_size)
        )

    def size(self, plan: Plan) -> tuple[int, int]:
        """The bytes of the plan's engine, and its number of parameters."""

        def measure() -> Tensors:
            sizes = self._engine_to_measure(plan).size_bytes, count_parameters(self.build(plan, None))
            return {"sizes": torch.tensor(sizes)}

        size_bytes, params = self._once(f"size {plan_key(plan)}", measure)["sizes"].tolist()
        return size_bytes, params

    def site_scores(self, attention: int, gelu: int, seed: int = 0) -> Floats:
        """The scores of BoundaryDPT's step 2, for removing so many sites of each kind."""

        def learn() -> Tensors:
            cache, pruner = self.teacher.worker.activations(), self.teacher.worker.base.pruner
            inputs = (self.replacements, cache.calibration_trace[0], cache.calibration.answers)
            with autocast(pruner.device, self.budget.bfloat16):
                scores = learn_site_scores(pruner, *inputs, (attention, gelu), seed, self.progress)
            return {"scores": torch.from_numpy(scores)}

        key = f"sites {attention} {gelu} {seed}" + f" at {self.base_size}" * bool(self.base_size)
        return self.journal.once(key, learn)["scores"].numpy()

    def channel_scores(self, groups: Sequence[str]) -> list[Floats]:
        """Returns DECORE's score for each channel of these groups."""
        return [self.channels.scores("decore")[name].double().numpy() for name in groups]

    def candidate(self, plan: Plan, in_float: bool = False) -> Candidate:
        """Returns the plan after the full repair, scored at its precisions or else `in_float`.

        A plan that only shrinks the image or merges tokens keeps the dense weights if those score better.
        """
        key, pruner = f"repair {plan_key(plan)}", self.workload.pruner
        if weights := self.journal.recall(key):
            model = pruner.prune(plan, kept=self.kept(plan))
            model.load_state_dict(weights, strict=False)
        else:
            model = self.build(plan, "full")
            self.journal.keep(key, model.state_dict())
        is_setting = plan == plan.setting and plan.in_float != Plan() and not self.base_size
        models = [model, pruner.prune(plan)] if is_setting else [model]
        candidates = (self.scored(each, plan, in_float) for each in models)
        return max(candidates, key=lambda each: each.score.rank)

    def scored(self, model: nn.Module, plan: Plan, in_float: bool = False) -> Candidate:
        """Returns a model with its score at the plan's precisions, or else `in_float`."""
        engine = self.engine(model, plan) if plan.is_quantized and not in_float else None
        return Candidate(plan, model, self.teacher.score(engine or model, plan.image_size), engine=engine)

    def train(
        self,
        model: nn.Module,
        plan: Plan,
        before: Score,
        options: TrainOptions,
        name: str | None = None,
        pace: Pace = unpaced,
    ) -> tuple[Score, float]:
        """Finetunes in place and in float. Returns the best score and the epochs trained.

        The score is on as many selection images as `before` is. A training with a `name` can be resumed.
        """
        if not options.epochs:
            return before, 0.0
        teacher, checkpoint = self.teacher, Checkpoint()
        if name:
            key = f"{name} {plan_key(plan)}"
            load = partial(migrations.trainer_state, self.journal.recall(key), model)
            checkpoint = Checkpoint(load, partial(self.journal.keep, key))
        targets = teacher.targets(self.kept(plan)) if options.recipe == "quick" else None
        selection = teacher.selection.first(len(before.divergences))
        return teacher.worker.train(
            model, plan.image_size, targets, selection, before, options, checkpoint=checkpoint, pace=pace
        )

    def _speedup_by(
        self, reference: tuple[Engine, float], engine: Engine, plan: Plan, windows: int = TRIAL_WINDOWS
    ) -> Estimate:
        beside, ratio = reference
        over = self.speedup_of(engine, plan.image_size, beside, windows)
        return Estimate(ratio * over.measured, ratio * over.low, ratio * over.high)

    def _score(self, plan: Plan) -> Score:
        self._last_scored = plan
        model = self._trial_engine(plan, "quick") if plan.is_quantized else self._trial_model(plan, "quick")
        if isinstance(model, nn.Module) and self.workload.layout and not (plan.widths or self.base_size):
            return self.teacher.worker.score_from_cache(model, plan)
        count = self.teacher.worker.base_budget.quick_selection_images
        return self.teacher.score(model, plan.image_size, count, reference=self._base_reference)

    def _engine_to_measure(self, plan: Plan) -> Engine:
        return self._trial_engine(plan, "quick" if plan == self._last_scored else None)

    def _export_trial(self, plan: Plan, repair: Repair) -> Engine:
        return self.workload.float_engine(self._trial_model(plan, repair), plan)

    def _quantize_trial(self, plan: Plan, repair: Repair) -> Engine:
        images = self.budget.quick_repair_images if repair else 1
        return self.quantize(self._trial_export(plan.in_float, repair), plan, images)

    def _timed_once(self, key: str, time: Callable[[], Estimate]) -> Estimate:
        return Estimate(*self.timed(key, lambda: astuple(time())[:3]))

    def _once(self, key: str, compute: Callable[[], Tensors]) -> Tensors:
        if key not in self._results:
            self._results[key] = self.journal.once(key, compute)
        return self._results[key]
