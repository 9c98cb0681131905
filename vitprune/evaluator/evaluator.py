"""The evaluator, which builds, scores and times plans, and does each only once."""

import hashlib
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Literal

import torch
from torch import nn

from vitprune import migrations
from vitprune.budget import SampleBudget
from vitprune.core.config import Config
from vitprune.core.plan import Floats, Plan
from vitprune.core.profile import ImagePasses, Origin, Sample
from vitprune.core.progress import NO_DEADLINE, SILENT, Deadline, Progress
from vitprune.core.result import Estimate, Recovery, Result
from vitprune.evaluator.teacher import Teacher
from vitprune.evaluator.worker import Worker, quick_images
from vitprune.outputs.journal import Journal, Tensors, plan_key
from vitprune.pruning.autocast import autocast
from vitprune.pruning.batches import size
from vitprune.pruning.blocks import Replacement
from vitprune.pruning.metrics import Score
from vitprune.pruning.repair.activations import screened_images
from vitprune.pruning.site_scores import learn_site_scores
from vitprune.pruning.sizes import count_parameters
from vitprune.pruning.trainer import Checkpoint, TrainOptions
from vitprune.pruning.width.channels import Kept
from vitprune.pruning.width.selection import ChannelSelector
from vitprune.runtimes.base import Engine, Runtime
from vitprune.runtimes.timing import Repeats, Timer, time_side_by_side
from vitprune.workload import Workload

TRIAL_WINDOWS = 3

Repair = Literal["quick", "full"] | None


@dataclass(frozen=True)
class Candidate:
    """A pruned float model, with the score on the selection split that it has at the plan's precisions.

    A baseline has the dense model itself, and the runtime and the engine of its `conversion`.
    """

    plan: Plan
    model: nn.Module
    score: Score
    recovery: Recovery | None = None
    conversion: tuple[Runtime, Engine] | None = None


class Evaluator:
    """The real measurements of one workload's plans.

    Attributes:
        runtime: The runtime that the model is delivered on. The workload's may be a quicker proxy.
        repair_name: The quick repair's description. Samples compare only if they have the same one.
        known: Samples from an earlier run or from another worker, which are not measured again.
        reference: A quantized engine on `runtime` to time plans beside, with its speed-up over the dense
            float model. Under another load, that model would slow down otherwise than they do.
    """

    def __init__(
        self,
        workload: Workload,
        budget: SampleBudget,
        progress: Progress = SILENT,
        journal: Journal | None = None,
        seed: int = 0,
    ) -> None:
        self.workload, self.budget, self.progress = workload, budget, progress
        self.runtime = workload.runtime
        self._deployed_dense: Engine | None = None
        self.journal = journal or Journal()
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
        read, more = (
            partial(self.teacher.worker.workload.batch, count)
            for count in (self.budget.quick_selection_images, self.budget.repair_images)
        )
        return ChannelSelector(self.workload.pruner, read, self._seed, self.progress, self.journal.once, more)

    @cached_property
    def dense_engine(self) -> Engine:
        """The engine to time others against. It may have been built before the head was fitted."""
        return self.workload.float_engine(self.workload.dense, Plan())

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

    def deployed_dense(self) -> Engine:
        """The dense float model on `runtime`, with its fitted head."""
        if self._deployed_dense is None:
            self._deployed_dense = self.workload.float_engine(
                self.teacher.worker.workload.dense, Plan(), self.runtime
            )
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
        workload, budget = self.workload, self.budget
        kept = self.kept(plan)
        if not repair:
            return workload.pruner.view(plan, kept=kept)
        worker, has_sites = self.teacher.worker, plan.attention or plan.gelu
        count = budget.quick_repair_images if repair == "quick" else budget.repair_images
        images = workload.batch(count) if kept else None
        replacements = self.replacements if has_sites else ()
        model = workload.pruner.prune(plan, replacements, kept, images, budget.bfloat16)
        if has_sites or plan.image_size or plan.merge or (workload.layout and plan.importance == "obs"):
            worker.repair(model, plan, kept, repair == "quick")
        return model

    def engine(self, model: nn.Module, plan: Plan) -> Engine:
        return self.quantize(
            self.workload.float_engine(model, plan, self.runtime), plan, self.budget.repair_images
        )

    def quantize(self, engine: Engine, plan: Plan, images: int) -> Engine:
        return engine.quantize(plan, partial(self.workload.batch, images, plan.image_size))

    def score(self, plan: Plan, rival: Score | None = None) -> Score | None:
        """The score after the quick repair; None if it is clearly worse than `rival` on the first images."""
        key = f"evaluation {plan_key(plan)}"
        rejected = f"hopeless {plan_key(plan)} against {rival and rival.logit_error}"
        if self._recall(key) is None and self._recall(rejected) is None:
            score = self._score(plan, rival)
            self._keep(key if score else rejected, score.as_tensors() if score else {})
        return Score.from_tensors(self._results[key]) if key in self._results else None

    def screen(self, plan: Plan) -> float:
        """The logit error of a plan without widths, with no repair and on a few images."""

        def measure() -> Tensors:
            error = self.teacher.worker.screen(self.workload.pruner.view(plan, self.replacements), plan)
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
        assert score is not None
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

    def deployed_speedup(self, plan: Plan) -> Estimate:
        """The speed-up on `runtime`, which may take a minute to build the plan."""
        if not self.has_proxy:
            return self.speedup(plan)

        def time() -> Estimate:
            # Calibrated, since the images decide whether SmoothQuant's products are added.
            engine = self.workload.float_engine(self._trial_model(plan, "quick"), plan, self.runtime)
            engine = self.quantize(engine, plan, self.budget.quick_repair_images)
            return self._speedup_by(self.reference or (self.deployed_dense(), 1.0), engine, plan)

        return self._timed_once(f"deployed {plan_key(plan)}", time)

    def speedup_of(
        self,
        engine: Engine,
        image_size: int | None = None,
        dense: Engine | None = None,
        windows: int = TRIAL_WINDOWS,
    ) -> Estimate:
        repeats = Repeats(self.budget.timing_seconds / 3, min_rounds=11, max_rounds=100)
        timers = self.timer(dense or self.dense_engine), self.timer(engine, image_size)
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

    def site_scores(
        self, attention: int, gelu: int, deadline: Deadline = NO_DEADLINE, seed: int = 0
    ) -> Floats:
        """The scores of BoundaryDPT's step 2, for removing so many sites of each kind."""

        def learn() -> Tensors:
            cache, pruner = self.teacher.worker.activations(), self.workload.pruner
            inputs = (self.replacements, cache.calibration_trace[0], cache.calibration.answers)
            with autocast(pruner.device, self.budget.bfloat16):
                scores = learn_site_scores(pruner, *inputs, (attention, gelu), seed, self.progress, deadline)
            return {"scores": torch.from_numpy(scores)}

        return self.journal.once(f"sites {attention} {gelu} {seed}", learn)["scores"].numpy()

    def candidate(self, plan: Plan) -> Candidate:
        """The plan after the full repair. A setting keeps the dense weights if those score better."""
        key, pruner = f"repair {plan_key(plan)}", self.workload.pruner
        if weights := self.journal.recall(key):
            model = pruner.prune(plan, kept=self.kept(plan))
            model.load_state_dict(weights, strict=False)
        else:
            model = self.build(plan, "full")
            self.journal.keep(key, model.state_dict())
        models = [model, pruner.prune(plan)] if plan == plan.setting and plan.in_float != Plan() else [model]
        candidates = (Candidate(plan, each, self.deployed_score(each, plan)) for each in models)
        return max(candidates, key=lambda each: each.score.rank)

    def deployed_score(self, model: nn.Module, plan: Plan) -> Score:
        return self.teacher.score(self.engine(model, plan) if plan.is_quantized else model, plan.image_size)

    def train(
        self, model: nn.Module, plan: Plan, before: Score, options: TrainOptions, name: str | None = None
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
            model, plan.image_size, targets, selection, before, options, checkpoint=checkpoint
        )

    def _speedup_by(
        self, reference: tuple[Engine, float], engine: Engine, plan: Plan, windows: int = TRIAL_WINDOWS
    ) -> Estimate:
        beside, ratio = reference
        over = self.speedup_of(engine, plan.image_size, beside, windows)
        return Estimate(ratio * over.measured, ratio * over.low, ratio * over.high)

    def _score(self, plan: Plan, rival: Score | None) -> Score | None:
        self._last_scored = plan
        model = self._trial_engine(plan, "quick") if plan.is_quantized else self._trial_model(plan, "quick")
        if isinstance(model, nn.Module) and self.workload.layout and not plan.widths:
            return self.teacher.worker.score_from_cache(model, plan, rival)
        return self.teacher.score(model, plan.image_size, self.budget.quick_selection_images)

    def _engine_to_measure(self, plan: Plan) -> Engine:
        return self._trial_engine(plan, "quick" if plan == self._last_scored else None)

    def _export_trial(self, plan: Plan, repair: Repair) -> Engine:
        return self.workload.float_engine(self._trial_model(plan, repair), plan)

    def _quantize_trial(self, plan: Plan, repair: Repair) -> Engine:
        images = self.budget.quick_repair_images if repair else 1
        return self.quantize(self._trial_export(plan.in_float, repair), plan, images)

    def _timed_once(self, key: str, time: Callable[[], Estimate]) -> Estimate:
        timed = self._once(key, lambda: {"ratios": torch.tensor(astuple(time())[:3], dtype=torch.float64)})
        return Estimate(*timed["ratios"].tolist())

    def _once(self, key: str, compute: Callable[[], Tensors]) -> Tensors:
        if self._recall(key) is None:
            self._keep(key, compute())
        return self._results[key]

    def _recall(self, key: str) -> Tensors | None:
        if key not in self._results and (tensors := self.journal.recall(key)) is not None:
            self._results[key] = tensors
        return self._results.get(key)

    def _keep(self, key: str, tensors: Tensors) -> None:
        self._results[key] = tensors
        self.journal.keep(key, tensors)
