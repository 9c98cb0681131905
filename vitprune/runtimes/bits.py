"""Lower precisions for single layers of an ONNX graph, by onnxruntime's own quantizers."""

import copy
import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization.onnx_model import ONNXModel

from vitprune.core.errors import InputError
from vitprune.core.plan import INT4_BLOCK, Precision
from vitprune.core.profile import Deployment

INT8_ARITHMETIC = 4
# Between int8 convolutions these run in int8 too, or every layer would convert there and back.
FOLLOWERS = ("Relu", "Clip", "Add", "MaxPool", "AveragePool", "GlobalAveragePool", "Concat")
# Without VNNI, products of full 8-bit weights saturate. With 7 bits, one file is right on every CPU.
INT8_WEIGHTS = {"per_channel": True, "reduce_range": True, "weight_type": quantization.QuantType.QInt8}

Feed = Mapping[str, np.ndarray]


def name_layers(model: ModelProto, weights: Mapping[str, tuple[str, np.ndarray]]) -> None:
    """Names each layer's node after it. `weights` has each layer's weight, and that weight's name.

    The exporter keeps the name of a weight that it fuses a BatchNorm into, but not of one that it transposes.
    """
    wrapped = ONNXModel(model)
    wrapped.replace_gemm_with_matmul()
    wrapped.clean_initializers()
    stored = {each.name: each for each in model.graph.initializer}
    by_key = {key: name for name, (key, _) in weights.items()}
    by_content = {_sketch(weight.T): name for name, (_, weight) in weights.items() if weight.ndim == 2}
    for node in model.graph.node:
        if node.op_type in ("Conv", "MatMul") and node.input[1] in stored:
            name = by_key.pop(node.input[1].removesuffix("_Transposed"), None)
            name = name or by_content.pop(_sketch(numpy_helper.to_array(stored[node.input[1]])), None)
            node.name = name or node.name
    # These still give the shapes from before the transposes.
    del model.graph.value_info[:]


def kernels(model: ModelProto, deployment: Deployment) -> dict[str, tuple[Precision, ...]]:
    """The lower precisions that each node has a real kernel for. CPUs only emulate 16-bit floats."""
    offered: dict[str, tuple[Precision, ...]] = {"Conv": ("int8",), "MatMul": ("int8", "int4")}
    if deployment.device.startswith("cuda"):
        offered = {"Conv": ("float16",), "MatMul": ("int4", "float16")}
    return {node.name: offered.get(node.op_type, ()) for node in model.graph.node}


def check_kernels(precisions: Mapping[str, Precision], offered: Mapping[str, Collection[Precision]]) -> None:
    for name, precision in precisions.items():
        if precision not in (own := offered.get(name, ())):
            raise InputError(
                f"onnxruntime has no {precision} kernel for the layer {name} on this device. "
                f"In the plan, give it {' or '.join(('float32', *own))}."
            )


def lowered(
    model: ModelProto, precisions: Mapping[str, Precision], calibration: Collection[Feed]
) -> ModelProto:
    """A copy. Convolutions take their ranges from `calibration`, and linear layers from each input."""

    def nodes(precision: Precision, *types: str) -> list[str]:
        return [
            n.name for n in original.graph.node if precisions.get(n.name) == precision and n.op_type in types
        ]

    original, model = model, copy.deepcopy(model)
    with TemporaryDirectory() as folder, _quiet():
        path = Path(folder, "model.onnx")
        if names := nodes("int8", "MatMul"):
            quantization.quantize_dynamic(model, path, ["MatMul"], nodes_to_quantize=names, **INT8_WEIGHTS)
            model = onnx.load(path)
        if names := nodes("int4", "MatMul"):
            model = _four_bits(model, names)
        if names := nodes("int8", "Conv"):
            quantization.quantize_static(
                model,
                path,
                _Reader(calibration),
                op_types_to_quantize=["Conv", *FOLLOWERS],
                nodes_to_quantize=_with_followers(model, names),
                activation_type=quantization.QuantType.QUInt8,
                **INT8_WEIGHTS,
            )
            model = onnx.load(path)
        if names := nodes("float16", "Conv", "MatMul"):
            model = _half(model, names)
    return model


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


def _four_bits(model: ModelProto, names: list[str]) -> ModelProto:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    others = [node.name for node in model.graph.node if node.name not in names]
    quantizer = MatMulNBitsQuantizer(
        model, 4, INT4_BLOCK, accuracy_level=INT8_ARITHMETIC, nodes_to_exclude=others
    )
    quantizer.process()
    quantizer.model.topological_sort()
    return quantizer.model.model


def _half(model: ModelProto, names: list[str]) -> ModelProto:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    others = [node.name for node in model.graph.node if node.name not in names]
    wrapped = ONNXModel(convert_float_to_float16(model, keep_io_types=True, node_block_list=others))
    wrapped.topological_sort()
    return wrapped.model


def _sketch(weight: np.ndarray) -> tuple[tuple[int, ...], bytes]:
    return weight.shape, weight[:2].tobytes()


@contextmanager
def _quiet() -> Iterator[None]:
    """The quantizers give advice through the root logger, and set it up if the caller has not."""
    root, silence, before = logging.root, logging.NullHandler(), logging.root.manager.disable
    root.addHandler(silence)
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
        root.removeHandler(silence)
