"""The checks that a stored card describes its stored weights, before and after the model is built."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vitprune.core.card import CARD, WEIGHTS, Card, ModelCard
from vitprune.core.errors import InputError, first_line
from vitprune.core.limits import MAX_TOKENS
from vitprune.core.scratch import utf8_path
from vitprune.models.architecture import build_on_meta

Shapes = dict[str, tuple[int, ...]]

# The dense model's values for each stored one. A block without either site keeps a twelfth of its weights.
DENSE_RATIO, DENSE_RATIO_WITH_WIDTHS, SPARE_VALUES = 20, 200, 30_000_000
MODULES_PER_TENSOR, SPARE_MODULES = 12, 200


@contextmanager
def as_card_error(run: Path) -> Iterator[None]:
    """A context in which any failure is the card's. An edited one can make a library raise anything."""
    try:
        yield
    except Exception as error:
        raise InputError(
            f"{run / CARD} does not describe the run's model: {first_line(error)}. Copy the run again."
        ) from error


def stored_shapes(run: Path) -> Shapes:
    """The shapes from the file's header, which the reader checks against the file's size."""
    try:
        with utf8_path(run / WEIGHTS) as opened, safe_open(opened, "pt") as file:
            return {name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()}
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot read {run / WEIGHTS}: {first_line(error)}. Copy the run again.") from error


def check_against_weights(card: ModelCard, stored: Shapes) -> None:
    """Refuses a model that is larger than these weights call for. Nothing is allocated."""
    model = build_on_meta(card.architecture, MODULES_PER_TENSOR * len(stored) + SPARE_MODULES)
    plan = card.plan
    for name, tensor in model.state_dict().items():
        own, its = tuple(tensor.shape), stored.get(name)
        may_differ = plan.widths or (plan.image_size and name.endswith("pos_embed"))
        if its is not None and own != its and not may_differ:
            raise InputError(f"{name} would have the shape {own}, and the stored one has {its}")
    values = sum(each.numel() for each in (*model.parameters(), *model.buffers()))
    ratio = DENSE_RATIO_WITH_WIDTHS if plan.widths else DENSE_RATIO
    if values > ratio * (count := sum(map(math.prod, stored.values()))) + SPARE_VALUES:
        raise InputError(f"it would have {values:,} values, and the weights have {count:,}")
    _check_tokens(model, card, stored)


@torch.no_grad()
def check_outputs(model: Callable[[Tensor], Any], card: Card) -> None:
    """Runs the model on one input."""
    outputs = model(torch.zeros(1, *card.input_shape))
    if not outputs.isfinite().all():
        raise InputError("the outputs are not finite")
    if not isinstance(card, ModelCard) or card.task in ("embeddings", "features"):
        return
    count = max(outputs.numel(), 2 * (card.task == "classify"))
    if count != len(card.labels):
        raise InputError(f"it has {len(card.labels)} label(s) for {count} outputs")


def _check_tokens(model: Any, card: ModelCard, stored: Shapes) -> None:
    if not hasattr(embedding := getattr(model, "patch_embed", None), "feat_ratio"):
        return
    assert embedding
    patch, size = math.prod(embedding.feat_ratio(as_scalar=False)), card.plan.image_size or 0
    if "pos_embed" in stored and size**2 / patch > math.prod(stored["pos_embed"][:-1]):
        raise InputError(f"the stored positions do not fit an image_size of {size}")
    if max(size**2, math.prod(card.input_shape[1:])) / patch > MAX_TOKENS:
        raise InputError(f"its images would have over {MAX_TOKENS:,} tokens")
