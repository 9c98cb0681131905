"""Export to ONNX, with a dynamic batch size and each layer's node under its name in the dense model."""

import copy
import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any

import numpy as np
import onnx
import torch
from onnx import ModelProto, numpy_helper
from onnxruntime.quantization.onnx_model import ONNXModel
from torch import Tensor, nn

from vitprune.core.copying import copy_module
from vitprune.core.errors import InputError, failing_layer, first_line
from vitprune.runtimes.onnx_attention import AttentionForm, attention_as

INPUT = "images"
OPSET, IR_VERSION = 20, 10
# Protocol buffers end at 2 GB, so a larger model keeps its weights in a second file.
MAX_INLINE_BYTES = 1536 * 2**20

_shared: ContextVar[dict[object, ModelProto] | None] = ContextVar("exports", default=None)


def export(
    model: nn.Module, input_shape: tuple[int, ...], traceable: bool, attention: AttentionForm | None = None
) -> ModelProto:
    """Returns the float graph. Tracing is ten times as fast as `torch.export`, but supports fewer operators.

    A traced graph has its attention layers in the form `attention`, if one is given.
    """
    if (shared := _shared.get()) is None:
        return _export(model, input_shape, traceable, attention)
    if (key := (model, traceable and attention)) not in shared:
        shared[key] = _export(model, input_shape, traceable, attention)
    return copy.deepcopy(shared[key])


@contextmanager
def shared_exports() -> Iterator[None]:
    """A context in which no model changes, so that each is exported once for all runtimes."""
    token = _shared.set({})
    try:
        yield
    finally:
        _shared.reset(token)


def _export(
    model: nn.Module, input_shape: tuple[int, ...], traceable: bool, attention: AttentionForm | None
) -> ModelProto:
    if not next(model.parameters()).is_cpu:
        model = copy_module(model).cpu()
    # Given one image, the exporter would take the batch size for a constant.
    example = next(model.parameters()).new_zeros(2, *input_shape)
    is_small = sum(each.nbytes for each in model.parameters()) < MAX_INLINE_BYTES
    graph = None
    # An attention bias that requires gradients sends the exporter down a path that fails.
    with quiet(), torch.no_grad():
        if traceable and is_small:
            # The tracer is deprecated, and a later torch may lack it. So any failure leads to the other one.
            with suppress(Exception), attention_as(attention, model) if attention else nullcontext():
                graph = _trace(model, example)
        graph = graph or _capture(model, example)
    _name_layers(graph, model)
    return graph


def weighted_operators(graph: ModelProto) -> dict[str, str]:
    """The operator of each convolution and linear layer, by the name of its node."""
    ranks = {each.name: len(each.dims) for each in graph.graph.initializer}
    return {
        node.name: node.op_type
        for node in graph.graph.node
        if (node.op_type == "Conv" and node.input[1] in ranks)
        or (node.op_type == "MatMul" and ranks.get(node.input[1]) == 2)
    }


def _trace(model: nn.Module, example: Tensor) -> ModelProto:
    # On a failure, it would print the whole graph to standard output.
    torch._C._jit_set_onnx_log_enabled(False)
    output, content = _output_name(model(example)), io.BytesIO()
    # The tracer would pass the other arguments' defaults as tensors.
    traced: Any = copy.copy(model)
    traced.forward = lambda images: model.forward(images)
    torch.onnx.export(
        traced,
        (example,),
        content,  # type: ignore[arg-type]
        dynamo=False,
        opset_version=OPSET,
        input_names=[INPUT],
        output_names=[output],
        dynamic_axes={name: {0: "batch"} for name in (INPUT, output)},
    )
    return onnx.load_from_string(content.getvalue())


def _capture(model: nn.Module, example: Tensor) -> ModelProto:
    try:
        program = torch.onnx.export(
            model,
            (example,),
            input_names=[INPUT],
            output_names=[_output_name(model(example))],
            dynamic_shapes=({0: "batch"},),
            opset_version=OPSET,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        raise InputError(
            f"The model cannot be traced: the export to ONNX fails at {failing_layer(error, model)}: "
            f"{first_line(error.__cause__ or error)}. Rewrite that layer."
        ) from error
    assert program is not None
    # The exporter attaches stack traces, which would ship this machine's paths inside the model.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    program.model.graph.metadata_props.clear()
    return program.model_proto


def _output_name(outputs: Tensor) -> str:
    return "features" if outputs.ndim == 3 else "logits"


def _name_layers(graph: ModelProto, model: nn.Module) -> None:
    """The exporter keeps the name of a weight that it fuses a BatchNorm into, but not of a transposed one."""
    wrapped = ONNXModel(graph)
    wrapped.replace_gemm_with_matmul()
    wrapped.clean_initializers()
    stored = {each.name: each for each in graph.graph.initializer}
    by_key, by_content = {}, {}
    for key, weight in model.named_parameters():
        owner, _, kind = key.rpartition(".")
        if kind == "weight" and (name := getattr(model.get_submodule(owner), "dense_name", None)):
            by_key[key] = name
            if weight.ndim == 2:
                by_content[_sketch(weight.detach().cpu().numpy().T)] = name
    for node in graph.graph.node:
        if node.op_type in ("Conv", "MatMul") and node.input[1] in stored:
            name = by_key.pop(node.input[1].removesuffix("_Transposed"), None)
            name = name or by_content.pop(_sketch(numpy_helper.to_array(stored[node.input[1]])), None)
            node.name = name or node.name
    # These still give the shapes from before the transposes.
    del graph.graph.value_info[:]


def _sketch(weight: np.ndarray) -> tuple[tuple[int, ...], bytes]:
    return weight.shape, weight[:2].tobytes()


@contextmanager
def quiet() -> Iterator[None]:
    """Silences the exporter and the quantizers, which also configure the root logger if nobody has."""
    root, silence, before = logging.root, logging.NullHandler(), logging.root.manager.disable
    root.addHandler(silence)
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
        root.removeHandler(silence)
