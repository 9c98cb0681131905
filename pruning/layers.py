"""A model's convolutions and linear layers, and hooks on their inputs and outputs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vitprune.core.errors import InputError, failing_layer, first_line

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
LAYERS = (*CONVOLUTIONS, nn.Linear)
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class Call(NamedTuple):
    """The shapes that a layer takes and gives, for one image."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def mark_layers(model: nn.Module) -> None:
    """Stores each layer's name on it, so that its copies keep the name wherever a lever puts them."""
    for name, module in model.named_modules():
        if isinstance(module, LAYERS + BATCH_NORMS):
            vars(module)["dense_name"] = name


def marked(model: nn.Module, kinds: tuple[type, ...] = LAYERS) -> dict[str, Any]:
    """The layers of these kinds, by their names in the dense model."""
    found: list[Any] = [each for each in model.modules() if isinstance(each, kinds)]
    return {each.dense_name: each for each in found if hasattr(each, "dense_name")}


@contextmanager
def hooked(
    layers: Mapping[str, nn.Module],
    before: Callable[[str, Tensor], Tensor | None] | None = None,
    after: Callable[[str, Tensor, Tensor], Tensor | None] | None = None,
) -> Iterator[None]:
    """Forward hooks. `before` gets a layer's name and input, `after` its output too; both may edit it."""

    def on_input(name: str, _: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor | None:
        return before(name, inputs[0]) if before else None

    def on_output(name: str, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor | None:
        return after(name, inputs[0], output) if after else None

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(on_input, name)))
            hooks.enter_context(layer.register_forward_hook(partial(on_output, name)))
        yield


@torch.no_grad()
def trace_calls(model: nn.Module, example: Tensor) -> dict[str, Call]:
    """The marked layers that run, in their order."""
    calls: dict[str, Call] = {}

    def note(name: str, inputs: Tensor, output: Tensor) -> None:
        calls.setdefault(name, Call(tuple(inputs.shape), tuple(output.shape)))

    try:
        with hooked(marked(model), after=note):
            model(example[:1])
    # A user's layer can fail in any way.
    except Exception as error:
        raise InputError(
            f"The model cannot be traced: {failing_layer(error, model)} fails on one input of shape "
            f"{tuple(example.shape[1:])}: {first_line(error)}. Check that layer, and the data."
        ) from error
    return calls


def as_rows(layer: nn.Module, activations: Tensor) -> Tensor:
    """The activations, shaped (images, positions, channels)."""
    if not isinstance(layer, nn.Linear):
        activations = activations.movedim(1, -1)
    return activations.reshape(len(activations), -1, activations.shape[-1])
