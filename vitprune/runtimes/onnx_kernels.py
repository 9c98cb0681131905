"""The time of single layers' kernels on onnxruntime."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from vitprune.core.scratch import scratch_folder
from vitprune.runtimes.base import KERNEL_PASSES, WARM_UP_PASSES, Kernel
from vitprune.runtimes.onnx_export import IR_VERSION, OPSET
from vitprune.runtimes.onnx_quantization import Feed, quantized
from vitprune.runtimes.timing import Timer

COPIES = 8
# Alone, a layer converts its input and output. Inside a model, its neighbours mostly spare it that.
CONVERSIONS = ("ReorderInput", "ReorderOutput", "Transpose", "QuantizeLinear", "DequantizeLinear", "Cast")
MARK = re.compile(r"kernel(\d+)_")


def profile_kernels(kernels: Sequence[Kernel], open_session: Callable[[bytes, Path], Any]) -> list[float]:
    """Median milliseconds. The kernels share one graph, so that none keeps its weights in the cache."""
    model, feed = _quantized_graph(kernels)
    with scratch_folder() as folder:
        session = open_session(model.SerializeToString(), Path(folder, "profile"))
        for _ in range(WARM_UP_PASSES + KERNEL_PASSES):
            session.run(None, feed)
        events = json.loads(Path(session.end_profiling()).read_text())
    microseconds = defaultdict(list)
    for event in events:
        if event["cat"] == "Node" and event["args"].get("op_name") not in (None, *CONVERSIONS):
            microseconds[event["name"]].append(event["dur"])
    times_ms = np.zeros(len(kernels))
    for name, durations in microseconds.items():
        if mark := MARK.search(name):
            times_ms[int(mark[1])] += np.median(durations[WARM_UP_PASSES:]) / 1000
    return np.maximum(times_ms, 1e-3).tolist()


def clock_kernels(kernels: Sequence[Kernel], timer_of: Callable[[ModelProto, Feed], Timer]) -> list[float]:
    """Median milliseconds on a GPU, where the profiler sees only a launch. Copies share the wait for it."""
    times_ms = []
    for kernel in kernels:
        timer = timer_of(*_quantized_graph([kernel] * COPIES))
        seconds = [timer() for _ in range(WARM_UP_PASSES + KERNEL_PASSES)]
        times_ms.append(1000 * float(np.median(seconds[WARM_UP_PASSES:])) / COPIES)
    return times_ms


def _quantized_graph(kernels: Sequence[Kernel]) -> tuple[ModelProto, Feed]:
    model, feed = _graph(kernels)
    precisions = {f"kernel{index}_": each.precision for index, each in enumerate(kernels)}
    return quantized(model, precisions, lambda: [feed]), feed


def _graph(kernels: Sequence[Kernel]) -> tuple[ModelProto, dict[str, np.ndarray]]:
    rng = np.random.default_rng(0)
    nodes, weights, feed = [], [], {}
    for index, kernel in enumerate(kernels):
        name = f"kernel{index}_"
        feed[f"{name}in"] = rng.random(kernel.inputs, np.float32)
        weight = rng.random(kernel.weight, np.float32) - 0.5
        wiring = [f"{name}in", f"{name}weight"], [f"{name}out"]
        if kernel.strides:
            layout: dict[str, Any] = {
                "strides": kernel.strides,
                "pads": 2 * kernel.pads,
                "dilations": kernel.dilations,
            }
            groups = kernel.inputs[1] // kernel.weight[1]
            nodes.append(helper.make_node("Conv", *wiring, name, group=groups, **layout))
        else:
            nodes.append(helper.make_node("MatMul", *wiring, name))
        weights.append(numpy_helper.from_array(weight if kernel.strides else weight.T, f"{name}weight"))
    inputs = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, each.shape) for name, each in feed.items()
    ]
    outputs = [helper.make_tensor_value_info(node.output[0], TensorProto.FLOAT, None) for node in nodes]
    graph = helper.make_graph(nodes, "kernels", inputs, outputs, weights)
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION), feed
