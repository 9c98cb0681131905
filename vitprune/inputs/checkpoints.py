"""A model's weights, out of whatever a training script saved with them."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from vitprune.core.errors import InputError
from vitprune.inputs.weight_files import how_to_convert, read_file

Weights = dict[str, Tensor]

# The names, or the pattern of a name, that show where a model's weights begin.
AnchorKeys = Sequence[str] | re.Pattern[str]
# A frozen BatchNorm has none, and no output depends on it.
STEP_COUNT = "num_batches_tracked"
WRAPPER_KEYS = ("state_dict", "model", "model_state_dict")
DEEPEST_NESTING = 3
# The patch embedding in timm and torchvision. Whatever stands before it is a wrapper's prefix.
FIRST_LAYER = re.compile(r"(|.*?\.)(patch_embed|conv_proj)\.")
EMA = re.compile(r"(?<![a-z])(ema|swa|averaged?)(?![a-z])", re.IGNORECASE)
# What trainers keep beside the model. A matrix, or any other tensor, may be a layer that the model needs.
BOOKKEEPING = re.compile(r"loss|criterion|metric|accuracy|n_averaged|num_updates|(^|\.)(initted|step|decay)$")
BEIT_POSITIONS = re.compile(r"(blocks\.0\.attn|rel_pos_bias)\.relative_position_bias_table")


class _Copy(NamedTuple):
    """One model's weights, with the keys and the prefix that they were found under.

    `outside` names those that stood beside the prefix.
    """

    keys: tuple[str, ...]
    prefix: str
    weights: Weights
    outside: tuple[str, ...]

    @property
    def place(self) -> str:
        return ".".join((*self.keys, self.prefix)).strip(".") or "the top level"


def read_weights(
    path: Path,
    use_ema: bool = False,
    note: Callable[[str], None] = lambda _: None,
    like: Any = None,
    first_layer: re.Pattern[str] = FIRST_LAYER,
) -> Weights:
    """The weights of a model with the layers of `like`, or under the prefix that `first_layer` captures."""
    names = list(like.state_dict()) if like else []
    is_transformer = not names or any(map(first_layer.match, names))
    # The first name alone may come again deeper in the model, as ResNet's conv1 does.
    weighted = [name for name in names if not name.endswith(STEP_COUNT)]
    found = list(
        _copies(read_file(path), first_layer if is_transformer else (names[0], max(weighted, key=len)))
    )
    copies = [each for each in found if each.weights]
    if not copies:
        kind = "this --model" if is_transformer else f"this --model, which begins with {names[0]}"
        raise InputError(f"{path} holds no state dict of {kind}. {how_to_convert(path)}")
    averaged = [each for each in copies if EMA.search(each.place)]
    if use_ema and not averaged:
        raise InputError(f"{path} holds no EMA weights. Leave out --use-ema.")
    wanted = averaged if use_ema else [each for each in copies if not EMA.search(each.place)] or averaged
    wanted = [each for each in wanted if set(each.keys) <= set(WRAPPER_KEYS)] or wanted
    if len(wanted) > 1:
        raise InputError(
            f"{path} holds several models, under {' and '.join(each.place for each in wanted)}. "
            "Save the state dict of the one to prune by itself."
        )
    taken, is_ema = wanted[0], bool(EMA.search(wanted[0].place))
    if averaged or len(copies) > 1:
        hint = " --use-ema takes its EMA weights." if averaged and not is_ema else ""
        note(f"Of {path}, the {'EMA' if is_ema else 'plain'} weights under {taken.place} are taken.{hint}")
    if taken.outside:
        note(
            f"In {path}, {taken.outside[0]} stands outside {taken.place}, and is taken for a part of it. "
            "Check that your model pools its tokens as --model does."
        )
    if loose := [each.place for each in found if not each.weights]:
        note(f"{path} has further layers under {' and '.join(loose)}, which are NOT used.")
    return taken.weights


def _prefixes(names: Collection[str], landmarks: AnchorKeys) -> set[str]:
    if isinstance(landmarks, re.Pattern):
        return {match[1] for match in map(landmarks.match, names) if match}
    before = (name.removesuffix(landmarks[0]) for name in names if f".{name}".endswith(f".{landmarks[0]}"))
    return {prefix for prefix in before if all(prefix + each in names for each in landmarks)}


def _copies(stored: Any, landmarks: AnchorKeys, keys: tuple[str, ...] = ()) -> Iterator[_Copy]:
    """Layers that are no model's give a copy without weights."""
    if not isinstance(stored, Mapping) or len(keys) > DEEPEST_NESTING:
        return
    # torch.compile leaves its mark wherever in the model it was applied.
    tensors = {
        str(name).replace("_orig_mod.", ""): each for name, each in stored.items() if isinstance(each, Tensor)
    }
    prefixes = sorted(_prefixes(tensors, landmarks), key=len, reverse=True)
    owner = {name: next((each for each in prefixes if name.startswith(each)), None) for name in tensors}
    unmatched = {
        name: tensors[name]
        for name in tensors
        if owner[name] is None and (tensors[name].ndim > 1 or not BOOKKEEPING.search(name))
    }
    for prefix in prefixes:
        own = {name.removeprefix(prefix): tensors[name] for name in tensors if owner[name] == prefix}
        outside = {
            f"{name} (outside {prefix})" if name in own else name: each for name, each in unmatched.items()
        }
        yield _Copy(keys, prefix, own | outside, tuple(outside))
    if not prefixes and any(name.endswith("weight") and each.ndim > 1 for name, each in tensors.items()):
        yield _Copy(keys, "", {}, ())
    for key, inner in stored.items():
        yield from _copies(inner, landmarks, (*keys, str(key)))


def load_exactly(model: nn.Module, weights: Weights, source: object) -> None:
    """Loads every weight or fails, for a partly random model would give confident wrong numbers."""
    expected = model.state_dict()
    # Older versions of timm stored tables that the model now computes.
    computed = {name for name, _ in model.named_buffers(remove_duplicate=False)} - expected.keys()
    weights = {name: tensor for name, tensor in weights.items() if name not in computed}
    weights = {name: tensor for name, tensor in expected.items() if name.endswith(STEP_COUNT)} | weights
    faults = {
        "missing": expected.keys() - weights.keys(),
        "not in the model": weights.keys() - expected.keys(),
        "of another shape": {
            name for name in expected.keys() & weights.keys() if expected[name].shape != weights[name].shape
        },
        "not finite": {name for name, tensor in weights.items() if not tensor.float().isfinite().all()},
    }
    if any(faults.values()):
        found = "; ".join(
            f"{len(names)} {fault}, such as {min(names)}" for fault, names in faults.items() if names
        )
        raise InputError(
            f"The weights in {source} do not fit the model: {found}. "
            "Check --model, --model-kwargs and --img-size."
        )
    model.load_state_dict(weights)


def renamed(weights: Weights, renames: Sequence[tuple[str, Any]]) -> Weights:
    """Each pair is a pattern and its replacement, and they apply in turn."""
    for pattern, replacement in renames:
        weights = {re.sub(pattern, replacement, name): tensor for name, tensor in weights.items()}
    return weights


def shows_image_size(weights: Weights) -> bool:
    return "pos_embed" in weights or any(map(BEIT_POSITIONS.match, weights))


def trained_image_size(model: Any, weights: Weights) -> int | None:
    """The side of the square images that the stored positions fit, where that is not the model's own."""
    own, side = model.state_dict(), 0.0
    changed = [name for name in own if name in weights and own[name].shape != weights[name].shape]
    if "pos_embed" in changed and weights["pos_embed"].ndim == 3:
        patches = model.patch_embed.num_patches + weights["pos_embed"].shape[1] - own["pos_embed"].shape[1]
        side = math.sqrt(max(patches, 0))
    elif tables := [name for name in changed if BEIT_POSITIONS.match(name)]:
        # One row for each offset between two patches, and three for the class token.
        side = (math.sqrt(max(len(weights[tables[0]]) - 3, 0)) + 1) / 2
    return int(side) * model.patch_embed.feat_ratio() if side and side.is_integer() else None
