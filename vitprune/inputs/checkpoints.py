"""Weights from a file. No code in a checkpoint is ever run."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from vitprune.core.errors import InputError

Weights = dict[str, Tensor]

WRAPPER_KEYS = ("state_dict", "model", "model_state_dict")
PREFIXES = ("module.", "_orig_mod.")


def read_weights(path: Path) -> Weights:
    if not path.is_file():
        raise InputError(f"The weights file {path} does not exist. Check the path.")
    try:
        stored: Any = (
            load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        )
    # A damaged file makes the unpickler raise nearly anything.
    except Exception as error:
        raise InputError(
            f"{path} is damaged, or holds more than plain weights. Save the weights alone, "
            "with safetensors.torch.save_file(model.state_dict(), 'weights.safetensors')."
        ) from error
    for key in WRAPPER_KEYS:
        if isinstance(stored, Mapping) and isinstance(stored.get(key), Mapping):
            stored = stored[key]
    if not isinstance(stored, Mapping) or not stored or not all(map(torch.is_tensor, stored.values())):
        raise InputError(f"{path} holds no state dict, bare or under one of: {', '.join(WRAPPER_KEYS)}.")
    return {_without_prefixes(str(name)): tensor for name, tensor in stored.items()}


def load_exactly(model: nn.Module, weights: Weights, source: object) -> None:
    """Loads every weight or fails, for a partly random model would give confident wrong numbers."""
    expected = model.state_dict()
    faults = {
        "missing": expected.keys() - weights.keys(),
        "not in the model": weights.keys() - expected.keys(),
        "of another shape": {
            name for name in expected.keys() & weights.keys() if expected[name].shape != weights[name].shape
        },
        "not finite": {name for name, tensor in weights.items() if not tensor.isfinite().all()},
    }
    if any(faults.values()):
        found = "; ".join(
            f"{len(names)} {fault}, such as {min(names)}" for fault, names in faults.items() if names
        )
        raise InputError(
            f"The weights in {source} do not fit the model: {found}. Check --model and --model-kwargs."
        )
    model.load_state_dict(weights)


def class_count(weights: Weights) -> int:
    return len(weights["head.weight"]) if "head.weight" in weights else 0


def trained_image_size(model: Any, weights: Weights) -> int | None:
    """The side of the square images that the position embedding fits, where that is not the model's own."""
    stored, own = weights.get("pos_embed"), getattr(model, "pos_embed", None)
    if stored is None or own is None or stored.ndim != 3 or stored.shape[1] == own.shape[1]:
        return None
    patches = stored.shape[1] - (own.shape[1] - model.patch_embed.num_patches)
    side = math.isqrt(max(patches, 0))
    return side * model.patch_embed.patch_size[0] if side and side**2 == patches else None


def _without_prefixes(name: str) -> str:
    while name.startswith(PREFIXES):
        name = name.partition(".")[2]
    return name
