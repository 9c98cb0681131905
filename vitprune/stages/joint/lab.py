"""Real evaluations of joint plans: each is cut, repaired, exported, lowered, scored and timed."""

import math
import time
from dataclasses import astuple, replace
from functools import cached_property, partial

import torch
from onnx import ModelProto
from torch import Tensor, nn

from vitprune.core.intervals import speedup_interval
from vitprune.core.joint import Trial
from vitprune.core.plan import Floats, Plan, Precision
from vitprune.core.progress import Progress
from vitprune.core.storage import to_json
from vitprune.outputs.journal import Journal, Tensors
from vitprune.pruning.sizes import count_parameters
from vitprune.pruning.width.layers import marked
from vitprune.runtimes import bits, onnx
from vitprune.runtimes.runners import Runner
from vitprune.runtimes.timing import Repeats, time_pair
from vitprune.stages.joint.cutter import Cutter
from vitprune.stages.joint.effort import JointEffort
from vitprune.stages.joint.load import JointWorkload
from vitprune.stages.joint.teacher import JointTeacher
from vitprune.stages.sanity import check_above_chance, check_dense

# Of the verdict's timing.
TRIAL_TIMING_SHARE = 0.2
CALIBRATION_BATCH = 8


class JointLab:
    def __init__(
        self,
        workload: JointWorkload,
        effort: JointEffort,
        seed: int,
        progress: Progress,
        journal: Journal | None = None,
    ) -> None:
        self.workload, self.effort, self.progress = workload, effort, progress
        self.journal = journal or Journal()
        self.cutter = Cutter(workload, effort, seed, progress, self.journal)
        self._trials: dict[tuple[Plan, bool, bool], Trial] = {}
        self._last_export: tuple[object, ModelProto, int] | None = None

    @cached_property
    def teacher(self) -> JointTeacher:
        return JointTeacher(self.workload, self.effort, self.cutter, self.progress, self.journal)

    @cached_property
    def dense_graph(self) -> ModelProto:
        """Its BatchNorms are fused, as every plan's are."""
        if self.workload.images and self.workload.images.needs_head:
            _ = self.teacher
        return self.export(self.workload.dense, Plan())

    @cached_property
    def dense_runner(self) -> Runner:
        return self.open(self.dense_graph)

    @cached_property
    def kernels(self) -> dict[str, tuple[Precision, ...]]:
        """For each layer that runs."""
        offered = bits.kernels(self.dense_graph, self.workload.deployment)
        return {name: offered.get(name, ()) for name in self.cutter.calls(Plan())}

    def check_labels(self) -> None:
        if self.workload.images is None:
            check_above_chance(self.teacher.selection)
        elif self.workload.images.has_own_classes:
            check_dense(self.workload.images, self.teacher.selection)

    def check(self, plan: Plan) -> None:
        self.cutter.check(plan)
        runs = self.cutter.calls(plan)
        bits.check_kernels(
            plan.precisions or {}, {name: own for name, own in self.kernels.items() if name in runs}
        )

    def export(self, model: nn.Module, plan: Plan) -> ModelProto:
        """In float, with each layer's node under its name in the dense model."""
        graph = onnx.to_graph(model, tuple(self.workload.batch(1, plan).shape[1:]))
        keys = {parameter: key for key, parameter in model.named_parameters()}
        layers = marked(model).items()
        bits.name_layers(
            graph,
            {name: (keys.get(each.weight, ""), each.weight.detach().cpu().numpy()) for name, each in layers},
        )
        return graph

    def lower(self, graph: ModelProto, plan: Plan, inputs: int) -> ModelProto:
        precisions = plan.precisions or {}
        bits.check_kernels(precisions, bits.kernels(graph, self.workload.deployment))
        batches = self.workload.batch(inputs, plan).cpu().split(CALIBRATION_BATCH)
        return bits.lowered(graph, precisions, [{onnx.INPUT: batch.numpy()} for batch in batches])

    def open(self, graph: ModelProto) -> Runner:
        return onnx.open_session(graph.SerializeToString(), self.workload.deployment)

    def deployed(self, model: nn.Module, plan: Plan) -> Runner:
        return self.open(self.lower(self.export(model, plan), plan, self.effort.repair_inputs))

    def verify_seconds(self) -> float:
        """An estimate. It exports the dense model, whose time stands for that of the delivered one."""
        _, started = self.teacher, time.monotonic()
        _ = self.dense_runner
        testing = 1.2 * len(self.workload.test) * self.effort.input_seconds
        return 2 * (time.monotonic() - started) + testing + 2 * self.effort.timing_seconds

    def time(self, runner: Runner, plan: Plan, repeats: Repeats, spells: int = 1) -> Floats:
        """The dense model's milliseconds and the runner's, side by side."""
        dense, other = partial(self.dense_runner, self._timed(Plan())), partial(runner, self._timed(plan))
        return time_pair(dense, other, repeats, spells, self.progress).T

    def trial(self, plan: Plan, scored: bool = True, exported: bool = True) -> Trial:
        """Measured only once. Unless `exported`, it is scored in PyTorch, and neither lowered nor timed."""

        def measure() -> Tensors:
            figures = astuple(self._measure(plan, scored, exported))[1:]
            return {
                "figures": torch.tensor([math.nan if x is None else x for x in figures], dtype=torch.float64)
            }

        if (key := (plan, scored, exported)) not in self._trials:
            figures = self.journal.once(f"trial {scored} {exported} {to_json(plan)}", measure)[
                "figures"
            ].tolist()
            speedup, accuracy, error, size, params = (None if math.isnan(each) else each for each in figures)
            self._trials[key] = Trial(
                plan, speedup, accuracy, error, size and int(size), params and int(params)
            )
        return self._trials[key]

    def _measure(self, plan: Plan, scored: bool, exported: bool) -> Trial:
        inputs, trial = self.effort.quick_inputs * scored, Trial(plan)
        if exported:
            graph, params = self._float_graph(replace(plan, precisions=None), inputs)
            graph = self.lower(graph, plan, inputs or 1)
            runner = self.open(graph)
            times_ms = self.time(runner, plan, Repeats(TRIAL_TIMING_SHARE * self.effort.timing_seconds))
            trial = Trial(
                plan, speedup_interval(*times_ms).measured, size_bytes=graph.ByteSize(), params=params
            )
        else:
            runner = self.cutter.build(plan, inputs)
        if not scored:
            return trial
        score = self.teacher.score(runner, plan, self.effort.quick_selection_inputs)
        return replace(trial, accuracy=score.accuracy, logit_error=score.logit_error)

    def _float_graph(self, plan: Plan, inputs: int) -> tuple[ModelProto, int]:
        """Plans that differ only in their precisions share one export, which is the dearest step."""
        needs_repair = bool(plan.widths or plan.attention or plan.gelu or plan.image_size)
        key = plan, inputs * needs_repair
        if self._last_export is None or self._last_export[0] != key:
            model = self.cutter.build(plan, inputs)
            self._last_export = key, self.export(model, plan), count_parameters(model)
        return self._last_export[1:]

    def _timed(self, plan: Plan) -> Tensor:
        return self.workload.selection.at(plan.image_size).batch(self.workload.deployment.batch_size)
