"""Quantization of single layers of an ONNX graph, for onnxruntime's kernels."""

import copy
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization.onnx_model import ONNXModel

from vitprune.core.plan import INT4_BLOCK, Precision
from vitprune.core.scratch import scratch_folder
from vitprune.runtimes.onnx_attention import DOMAIN, attention_after
from vitprune.runtimes.onnx_export import quiet, weighted_operators

INT8_ARITHMETIC = 4
# Between int8 convolutions these run in int8 too, or every layer would convert there and back.
FOLLOWERS = ("Relu", "Clip", "Add", "MaxPool", "AveragePool", "GlobalAveragePool", "Concat")
# Without VNNI, products of full 8-bit weights saturate. With 7 bits, one file is right on every CPU.
INT8_WEIGHT_BOUND = 64

Feed = Mapping[str, np.ndarray]


def quantized(
    graph: ModelProto, precisions: Mapping[str, Precision], calibration: Callable[[], Collection[Feed]]
) -> ModelProto:
    """A copy. Convolutions take their ranges from `calibration`, and linear layers from each input."""

    def nodes(precision: Precision, *types: str) -> list[str]:
        return [
            n.name for n in graph.graph.node if precisions.get(n.name) == precision and n.op_type in types
        ]

    model = copy.deepcopy(graph)
    with quiet():
        _dynamic_int8(model, nodes("int8", "MatMul"))
        if names := nodes("int4", "MatMul"):
            model = _int4(model, names)
        if names := nodes("int8", "Conv"):
            model = _static_int8(model, names, calibration())
        if names := nodes("float16", "Conv", "MatMul"):
            model = to_float16(model, names)
    return model


def plain_int8(graph: ModelProto, calibration: Callable[[], Collection[Feed]]) -> ModelProto:
    """Quantizes as onnxruntime's guide advises: statically for a CNN, and dynamically for any other model.

    `reduce_range` is the guide's remedy for CPUs without VNNI. It costs no time.
    """
    operators = Counter(weighted_operators(graph).values())
    with quiet(), scratch_folder() as folder:
        path = Path(folder, "model.onnx")
        if operators["Conv"] > operators["MatMul"]:
            unsigned, reader = quantization.QuantType.QUInt8, _Reader(calibration())
            quantization.quantize_static(
                graph, path, reader, activation_type=unsigned, per_channel=True, reduce_range=True
            )
        else:
            quantization.quantize_dynamic(graph, path, op_types_to_quantize=["MatMul"], reduce_range=True)
        return onnx.load(path)


def _dynamic_int8(model: ModelProto, names: Collection[str]) -> None:
    """The graph of `quantize_dynamic`, in place. That loops over the channels, for 8 seconds on ViT-S.

    A fused attention layer takes its projection into one int8 kernel.
    """
    weights = {each.name: each for each in model.graph.initializer}
    nodes: list[NodeProto] = []
    fused: set[str] = set()
    for node in model.graph.node:
        if fused.intersection(node.output):
            continue
        if node.name not in names:
            nodes.append(node)
            continue
        weight = numpy_helper.to_array(weights[node.input[1]])
        scale = np.maximum(np.abs(weight).max(axis=0) / INT8_WEIGHT_BOUND, np.finfo(np.float32).tiny)
        parts = ("x", "x_scale", "x_zero", "w", "w_scale", "scale", "sums", "floats")
        x, x_scale, x_zero, w, w_scale, both, sums, floats = (f"{node.name}/{part}" for part in parts)
        model.graph.initializer.append(numpy_helper.from_array((weight / scale).round().astype(np.int8), w))
        model.graph.initializer.append(numpy_helper.from_array(scale, w_scale))
        nodes.append(helper.make_node("DynamicQuantizeLinear", node.input[:1], [x, x_scale, x_zero]))
        if chain := attention_after(model, node):
            bias, attention = next(each for each in chain[0].input if each != node.output[0]), chain[-1]
            inputs = [x, w, bias, x_scale, w_scale, "", x_zero]
            nodes.append(
                helper.make_node("QAttention", inputs, attention.output, f"{node.name}_quant", domain=DOMAIN)
            )
            nodes[-1].attribute.extend(attention.attribute)
            fused.update(output for each in chain for output in each.output)
            continue
        nodes += [
            helper.make_node("Mul", [x_scale, w_scale], [both]),
            helper.make_node("MatMulInteger", [x, w, x_zero], [sums], f"{node.name}_quant"),
            helper.make_node("Cast", [sums], [floats], to=TensorProto.FLOAT),
            helper.make_node("Mul", [floats, both], node.output),
        ]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    ONNXModel(model).clean_initializers()


def _static_int8(model: ModelProto, names: list[str], calibration: Collection[Feed]) -> ModelProto:
    with scratch_folder() as folder:
        quantization.quantize_static(
            model,
            path := Path(folder, "model.onnx"),
            _Reader(calibration),
            op_types_to_quantize=["Conv", *FOLLOWERS],
            nodes_to_quantize=_with_followers(model, names),
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            per_channel=True,
            reduce_range=True,
        )
        return onnx.load(path)


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds: Collection[Feed]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> Any:
        return next(self._feeds, None)


def _with_followers(model: ModelProto, convolutions: list[str]) -> list[str]:
    names, constants = list(convolutions), {each.name for each in model.graph.initializer}
    in_int8: set[str] = set()
    for node in model.graph.node:
        inputs = set(node.input) - constants - {""}
        follows = node.op_type in FOLLOWERS and inputs and inputs <= in_int8
        if follows or node.name in convolutions:
            in_int8.update(node.output)
            names += [node.name] if follows else []
    return names


def _int4(model: ModelProto, names: list[str]) -> ModelProto:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    others = [node.name for node in model.graph.node if node.name not in names]
    quantizer = MatMulNBitsQuantizer(
        model, 4, INT4_BLOCK, accuracy_level=INT8_ARITHMETIC, nodes_to_exclude=others
    )
    quantizer.process()
    quantizer.model.topological_sort()
    return quantizer.model.model


def to_float16(model: ModelProto, names: Collection[str]) -> ModelProto:
    """The bare converter would round the inputs and outputs of every other node too."""
    from onnxruntime.transformers.onnx_model import OnnxModel

    others = [node.name for node in model.graph.node if node.name not in names]
    wrapped = OnnxModel(model)
    wrapped.convert_float_to_float16(
        use_symbolic_shape_infer=False, keep_io_types=True, node_block_list=others
    )
    wrapped.topological_sort()
    return wrapped.model
