"""ONNX export, and onnxruntime."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn

from vitprune.core.errors import InputError, failing_layer, first_line
from vitprune.core.profile import Deployment
from vitprune.runtimes.providers import create_session

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

INPUT = "images"
ERRORS_ONLY = 3


def export(
    model: nn.Module,
    input_size: tuple[int, ...],
    path: Path,
    metadata: Mapping[str, str] | None = None,
    output: str = "logits",
) -> None:
    """Writes the model with a free batch size; in one file, unless it is over ONNX's 2 GB."""
    _program(model, input_size, output).save(path, external_data=False)
    if metadata:
        stamp(path, metadata)


def to_graph(model: nn.Module, input_size: tuple[int, ...]) -> onnx.ModelProto:
    return _program(model, input_size, "logits").model_proto


def _program(model: nn.Module, input_size: tuple[int, ...], output: str) -> torch.onnx.ONNXProgram:
    # Given one image, the exporter would take the batch size for a constant.
    example = next(model.parameters()).new_zeros(2, *input_size)
    try:
        # An attention bias that wants gradients sends the exporter down a path that fails.
        with _quiet_exporter(), torch.no_grad():
            program = torch.onnx.export(
                model,
                (example,),
                input_names=[INPUT],
                output_names=[output],
                dynamic_shapes=({0: "batch"},),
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
    return program


def stamp(path: Path, metadata: Mapping[str, str]) -> None:
    """Adds metadata to a finished file, in place. Weights in a second file stay there."""
    model = onnx.load(path, load_external_data=False)
    onnx.helper.set_model_props(
        model, {each.key: each.value for each in model.metadata_props} | dict(metadata)
    )
    onnx.save(model, path)


def open_session(source: Path | bytes, deployment: Deployment) -> Callable[[Tensor], Tensor]:
    session = new_session(source, deployment)
    return lambda images: torch.from_numpy(session.run(None, {INPUT: images.cpu().numpy()})[0])


def new_session(
    source: Path | bytes, deployment: Deployment, profile: Path | None = None
) -> onnxruntime.InferenceSession:
    """With `profile`, the time of each kernel goes to a file of that prefix."""
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = bool(profile), str(profile)
    options.intra_op_num_threads = deployment.threads
    options.log_severity_level = ERRORS_ONLY
    # Threads that spin on after one model's call would slow the next model in a side-by-side timing.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        return create_session(source, options, deployment)
    # onnxruntime's errors share no narrower base class.
    except Exception as error:
        name = source if isinstance(source, Path) else "the exported model"
        raise InputError(f"onnxruntime cannot open {name}: {first_line(error)}.") from error


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """The exporter warns of its own internals, which no user can act on."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
