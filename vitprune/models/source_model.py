"""The user's model as it was read, and the request that names it."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vitprune.core.card import CROP_MODES, Architecture, Preprocessing, TaskName
from vitprune.core.errors import InputError, failing_layer, first_line

Note = Callable[[str], None]
ALL_ASSUMED = frozenset({"size", "crop", "resize", "colours", "normalisation"})
# The flags of a training script that state each part.
STATED = {
    "normalisation": ("mean", "std"),
    "crop": ("crop_pct",),
    "resize": ("crop_mode",),
    "filter": ("interpolation",),
}
# Relative to the greatest output. Rounding errors stay below this, and a wrong weight or layer far above.
TOLERANCE = 1e-3


@dataclass(frozen=True)
class ModelRequest:
    """The model flags of a run. Without `needs_processor`, the user states how images are prepared."""

    name: str
    checkpoint: Path | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    image_size: int | None = None
    use_ema: bool = False
    head_activation: str | None = None
    needs_processor: bool = True


@dataclass(frozen=True)
class SourceModel:
    """A model on the CPU, in float32 and in eval mode.

    Attributes:
        label_names: The names of its outputs, if its source has any.
        has_head: False for a backbone.
        stock: Its architecture with the library's own head. A timm model needs none.
        task: The task that its configuration states.
        original: The source library's own model, if `module` is a conversion of that.
        assumed: The parts of the preprocessing that its source does not state.
        floors_crop: Whether the centre crop's offset is rounded down.
    """

    module: Any
    preprocessing: Preprocessing
    label_names: tuple[str, ...] = ()
    has_head: bool = True
    stock: Architecture | None = None
    task: TaskName | None = None
    original: Callable[[Tensor], Tensor] | None = None
    assumed: frozenset[str] = frozenset()
    floors_crop: bool = False

    @torch.no_grad()
    def output_size(self) -> int:
        """The head's outputs; 0 without one. It also shows that the model runs at its image size."""
        shape = self.preprocessing.input_size
        try:
            outputs = self.module(torch.zeros(2, *shape))
        # A user's layer can fail in any way.
        except Exception as error:
            raise InputError(
                f"The model cannot run: {failing_layer(error, self.module)} fails on images of shape "
                f"{shape}: {first_line(error)}. Check --img-size."
            ) from error
        if not isinstance(outputs, Tensor):
            raise InputError(f"The model must return one tensor, not a {type(outputs).__name__}.")
        return outputs.reshape(2, -1, *outputs.shape[2:]).shape[-1] if self.has_head else 0


def with_stated(source: SourceModel, settings: Mapping[str, Any]) -> SourceModel:
    """Returns the model with the preprocessing that a checkpoint states, under the names of timm's flags."""
    channels = source.preprocessing.input_size[0]
    for part, keys in STATED.items():
        # Another script may mean something else by these names.
        with suppress(InputError, KeyError, TypeError, ValueError):
            values: dict[str, Any] = {key: settings[key] for key in keys}
            if part == "normalisation":
                values = {
                    key: tuple(map(float, np.broadcast_to(each, channels))) for key, each in values.items()
                }
            if (
                max(values.get("mean", (0,))) <= 1
                and values.get("crop_mode", "center") in CROP_MODES.values()
            ):
                preprocessing = replace(source.preprocessing, **values)
                source = replace(source, preprocessing=preprocessing, assumed=source.assumed - {part})
    return source


def stated_size(settings: Mapping[str, Any]) -> int | None:
    """Returns the side of the square images that a checkpoint states it was trained on."""
    # A single number under `input_size` may as well count channels or features.
    match settings.get("input_size"), settings.get("img_size"):
        case [int(), int(height), int(width)], _ if height == width:
            return width
        case _, int(side):
            return side
    return None


@torch.no_grad()
def check_same_outputs(
    ours: Callable[[Tensor], Tensor], original: Callable[[Tensor], Tensor], images: Tensor, cause: str
) -> None:
    """Stops a run whose dense model is not the user's."""
    expected, outputs = original(images), ours(images)
    if not expected.isfinite().all():
        raise InputError("The model's outputs are not finite. Check its weights, --mean and --std.")
    if outputs.shape != expected.shape:
        fault = f"have the shape {tuple(outputs.shape[1:])}, not {tuple(expected.shape[1:])}"
    elif (gap := (outputs - expected).abs().max()) <= TOLERANCE * expected.abs().max():
        return
    else:
        fault = f"differ by {gap:.2g}, where the greatest is {expected.abs().max():.2g}"
    raise InputError(f"vitprune's dense model would not be yours: its outputs {fault}. {cause}")
