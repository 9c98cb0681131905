"""Measures what each runtime's tuning gains, and how near its int8 layers come to the CPU's best."""

import argparse
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks import served, workloads
from vitprune.core.deployment import PRECISION_HINTS, Deployment
from vitprune.core.plan import Plan
from vitprune.core.result import Estimate
from vitprune.core.storage import read_json, write_json
from vitprune.loading.load import load
from vitprune.pruning.layers import mark_layers, marked, trace_calls
from vitprune.pruning.width.selection import ChannelSelector
from vitprune.report.wording import RUNTIME_NAMES
from vitprune.runtimes.base import Engine, Runtime, runtime_for
from vitprune.runtimes.onnx import OnnxRuntime
from vitprune.runtimes.openvino import OpenVinoRuntime
from vitprune.runtimes.timing import Repeats, time_side_by_side

RESULT = workloads.RESULTS / "engine.json"
INT8, REPEATS = Plan(linear_precision="int8"), Repeats(60, max_rounds=300)
CALIBRATION_IMAGES, PROFILED_CALLS = 32, 200
# The rows and the width of a product that is large, and whose weights still fit in a core's cache.
BEST_ROWS, BEST_WIDTH, BEST_LAYERS = 512, 1024, 4
# onnxruntime's int8 attention holds the projection of queries, keys and values, and is counted whole.
LINEAR_OPERATORS = ("FullyConnected", "DynamicQuantizeMatMul", "MatMulIntegerToFloat", "QAttention")


@dataclass(frozen=True)
class Row:
    """One model in int8 on one runtime.

    Attributes:
        gain: The speed-up of the tuned engine over the untuned one, with the same quantizer.
        linear_share: The linear layers' share of the tuned engine's time, by the runtime's profiler.
        gmacs: Their billions of multiply-accumulates a second.
        best_gmacs: The same for large products alone, which were timed in the same rounds.
    """

    runtime: str
    model: str
    gain: Estimate
    linear_share: float
    gmacs: float
    best_gmacs: float


@dataclass(frozen=True)
class Record:
    machine: str
    rows: tuple[Row, ...]


def measure(runtime: Runtime, name: str, model: nn.Module, images: Tensor) -> Row:
    def in_int8(runtime: Runtime, model: nn.Module, inputs: Tensor) -> Engine:
        return runtime.build(model, tuple(inputs.shape[1:]), traceable=True).quantize(INT8, lambda: inputs)

    products = nn.Sequential(*(nn.Linear(BEST_WIDTH, BEST_WIDTH) for _ in range(BEST_LAYERS))).eval()
    mark_layers(products)
    rows, tuned = torch.randn(2, BEST_ROWS, BEST_WIDTH), in_int8(runtime.tuned(), model, images)
    timers = [each.timer(images[:1]) for each in (in_int8(runtime, model, images), tuned)]
    timing = time_side_by_side([*timers, in_int8(runtime, products, rows).timer(rows[:1])], REPEATS)
    shares = _operator_shares(runtime, tuned, images[:1].numpy())
    linear = sum(share for operator, share in shares.items() if operator.startswith(LINEAR_OPERATORS))
    return Row(
        runtime.deployment.runtime,
        name,
        timing.speedup(),
        linear,
        _linear_macs(model, images) / (1e6 * linear * timing.latency_ms(1)),
        _linear_macs(products, rows) / (1e6 * timing.latency_ms(2, beside=1)),
    )


def _linear_macs(model: nn.Module, inputs: Tensor) -> int:
    layers, calls = marked(model, (nn.Linear,)), trace_calls(model, inputs)
    return sum(math.prod(calls[name].outputs) * layers[name].in_features for name in calls if name in layers)


def _operator_shares(runtime: Runtime, engine: Engine, image: np.ndarray) -> dict[str, float]:
    """Returns each kind of operator's share of the time, by the runtime's own profiler."""
    times: defaultdict[str, float] = defaultdict(float)
    with TemporaryDirectory() as folder:
        engine.save(file := Path(folder, runtime.file), {})
        if isinstance(runtime, OpenVinoRuntime):
            settings = {
                "PERF_COUNT": True,
                "INFERENCE_NUM_THREADS": runtime.deployment.threads,
                "INFERENCE_PRECISION_HINT": PRECISION_HINTS[runtime.deployment.dtype],
            }
            request = runtime.core.compile_model(file, "CPU", settings).create_infer_request()
            for _ in range(PROFILED_CALLS):
                request.infer([image])
            for each in request.profiling_info:
                times[each.node_type] += each.real_time.total_seconds()
        else:
            assert isinstance(runtime, OnnxRuntime)
            session = runtime.session(file, Path(folder, "profile"))
            for _ in range(PROFILED_CALLS):
                session.run(None, {"images": image})
            for each in json.loads(Path(session.end_profiling()).read_text()):
                times[each["args"].get("op_name", "")] += each["dur"] * (each["cat"] == "Node")
    return {operator: time / sum(times.values()) for operator, time in times.items()}


def table(record: Record) -> Iterator[str]:
    yield "| Runtime | Model | Tuning's gain | Linear layers' time | Their GMAC/s | Large products' GMAC/s |"
    yield "|---" * 6 + "|"
    for row in record.rows:
        gain = workloads.speedup_text(row.gain)
        figures = f"{gain} | {row.linear_share:.0%} | {row.gmacs:.0f} | {row.best_gmacs:.0f}"
        yield f"| {RUNTIME_NAMES[row.runtime]} | {row.model} | {figures} |"
    yield f"\nMeasured on {record.machine}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    workloads.add_data_root(parser)
    parser.add_argument("--out", type=Path, default=RESULT)
    flags, plan = parser.parse_args(), read_json(served.PLAN, Plan)
    workload = load(workloads.with_flags(served.WORKLOAD, flags.data_root, {"optimize": True}))
    images, pruner, rows = workload.batch(CALIBRATION_IMAGES), workload.pruner, []
    pruned = pruner.prune(plan, kept=ChannelSelector(pruner, lambda: images).kept(plan))
    for name in served.RUNTIMES:
        deployment = Deployment("cpu", name, 1, workload.deployment.threads)
        runtime = runtime_for(replace(deployment, dtype=runtime_for(deployment).half_precision))
        rows += [measure(runtime, *each, images) for each in (("dense", pruner.dense), ("pruned", pruned))]
    write_json(flags.out, record := Record(workloads.machine("cpu"), tuple(rows)))
    print(*table(record), sep="\n")


if __name__ == "__main__":
    workloads.run(main)
