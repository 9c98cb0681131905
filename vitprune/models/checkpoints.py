"""A model's weights, out of whatever a training script saved with them."""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from vitprune.core.errors import InputError
from vitprune.models.weight_files import how_to_convert, read_file

Weights = dict[str, Tensor]

# A frozen BatchNorm has none, and no output depends on it.
STEP_COUNT = "num_batches_tracked"
WRAPPER_KEYS = ("state_dict", "model", "model_state_dict")
DEEPEST_NESTING = 3
EMA = re.compile(r"(?<![a-z])(ema|swa|averaged?)(?![a-z])", re.IGNORECASE)
# Beside this key, which has the plain weights, Lightning's `state_dict` has the averaged ones.
LIGHTNING_PLAIN = "current_model_state"
LOSS = re.compile(r"(^|[._])(loss|criterion)")
# What trainers keep beside the model. A matrix, or any other tensor, may be a layer that the model needs.
BOOKKEEPING = re.compile(r"loss|metric|accuracy|n_averaged|num_updates|(^|\.)(initted|step|decay)$")
# The keys under which training scripts store their flags.
SETTINGS_KEYS = ("args", "hyper_parameters")
BEIT_POSITIONS = re.compile(r"(blocks\.0\.attn|rel_pos_bias)\.relative_position_bias_table")


class Checkpoint(NamedTuple):
    """A model's weights, and the flags of the script that trained it, as far as the file has them."""

    weights: Weights
    settings: Mapping[str, Any]


class _Copy(NamedTuple):
    """The tensors that may be one model's, with the keys and the prefix that they were found under.

    Attributes:
        hits: How many of the model's own names stand under the prefix.
        is_ema: Whether they are an average over the training's steps.
    """

    keys: tuple[str, ...]
    prefix: str
    hits: int
    is_ema: bool

    @property
    def place(self) -> str:
        return ".".join((*self.keys, self.prefix)).strip(".") or "the top level"


def read_checkpoint(
    path: Path, names: Collection[str], use_ema: bool, note: Callable[[str], None], inner: Sequence[str] = ()
) -> Checkpoint:
    """Finds the weights of a model by the model's own `names`, under whatever keys and prefix they stand.

    Args:
        inner: The prefixes that belong to the model, if `names` are only those of its backbone.
    """
    stored, names = read_file(path), [name for name in names if not name.endswith(STEP_COUNT)]
    dicts = dict(_state_dicts(stored))
    copies = _copies(dicts, names, inner)
    averaged = [each for each in copies if each.is_ema]
    wanted = averaged if use_ema else [each for each in copies if not each.is_ema] or averaged
    wanted = [each for each in wanted if set(each.keys) <= set(WRAPPER_KEYS)] or wanted
    # The blocks of another architecture may each share a few names with this one.
    if not copies or (len(wanted) > 1 and not inner and 2 * wanted[0].hits < len(names)):
        raise InputError(
            f"{path} holds no state dict of this --model, which begins with {names[0]}. "
            f"{how_to_convert(path)}"
        )
    if not wanted:
        raise InputError(f"{path} holds no EMA weights. Leave out --use-ema.")
    if len(wanted) > 1:
        raise InputError(
            f"{path} holds several models, under {' and '.join(each.place for each in wanted)}. "
            "Save the state dict of the one to prune by itself."
        )
    taken = wanted[0]
    if averaged or len(copies) > 1:
        hint = " --use-ema takes its EMA weights." if averaged and not taken.is_ema else ""
        note(
            f"Of {path}, the {'EMA' if taken.is_ema else 'plain'} weights under {taken.place} are "
            f"taken.{hint}"
        )
    unused = dicts.keys() - {each.keys for each in copies}
    if loose := [".".join(keys) for keys in dicts if keys in unused and _has_layers(dicts[keys])]:
        note(f"{path} has further layers under {' and '.join(loose)}, which are NOT used.")
    prefixes = [each.prefix for each in copies if each.keys == taken.keys]
    return Checkpoint(_weights(dicts[taken.keys], taken, prefixes, path, note), _settings(stored))


def _state_dicts(stored: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Weights]]:
    """Yields the tensors of each dictionary in a file, after the keys that lead to it."""
    if not isinstance(stored, Mapping) or len(keys) > DEEPEST_NESTING:
        return
    # torch.compile leaves its mark wherever in the model it was applied.
    named = {str(name).replace("_orig_mod.", ""): each for name, each in stored.items()}
    yield keys, {name: each for name, each in named.items() if isinstance(each, Tensor)}
    for key, inner in stored.items():
        yield from _state_dicts(inner, (*keys, str(key)))


def _copies(
    dicts: Mapping[tuple[str, ...], Weights], names: Sequence[str], inner: Sequence[str]
) -> list[_Copy]:
    """Returns each place that has the model's first layer, and at least half as many of its names as any."""
    copies, own = [], set(names)
    for keys, tensors in dicts.items():
        starts = (
            (name, start)
            for name in tensors
            for start in (0, *(dot.end() for dot in re.finditer(r"\.", name)))
        )
        hits = Counter(name[:start] for name, start in starts if name[start:] in own)
        is_averaged = keys[-1:] == ("state_dict",) and (*keys[:-1], LIGHTNING_PLAIN) in dicts
        for prefix in (each for each in hits if each + names[0] in tensors):
            outer = next(
                (prefix.removesuffix(each) for each in inner if f".{prefix}".endswith(f".{each}")), prefix
            )
            is_ema = is_averaged or bool(EMA.search(".".join((*keys, outer))))
            copies.append(_Copy(keys, outer, hits[prefix], is_ema))
    most = max((each.hits for each in copies), default=0)
    return [each for each in copies if 2 * each.hits >= most]


def _weights(
    tensors: Weights, taken: _Copy, prefixes: Sequence[str], path: Path, note: Callable[[str], None]
) -> Weights:
    """Returns the tensors under the taken prefix, and those beside every prefix that the model may need."""
    longest_first = sorted(prefixes, key=len, reverse=True)
    owner = {name: next((each for each in longest_first if name.startswith(each)), None) for name in tensors}
    own = {name.removeprefix(taken.prefix): tensors[name] for name in tensors if owner[name] == taken.prefix}
    outside = [name for name in tensors if owner[name] is None]
    if passed := [name for name in outside if _is_for_training(name, tensors)]:
        note(
            f"In {path}, {', '.join(passed[:3])} stands beside the model, and is passed over as a part of "
            "its training."
        )
    if needed := [name for name in outside if name not in passed]:
        note(
            f"In {path}, {needed[0]} stands outside {taken.place}, and is taken for a part of it. "
            "Check that your model pools its tokens as --model does."
        )
    return own | {
        f"{name} (outside {taken.prefix})" if name in own else name: tensors[name] for name in needed
    }


def _is_for_training(name: str, tensors: Weights) -> bool:
    """Tells whether a tensor is a trainer's or a loss's, as a vector of weights in no layer is."""
    is_loss_weight = "." not in name and "weight" in name
    return bool(
        LOSS.search(name) or (tensors[name].ndim <= 1 and (is_loss_weight or BOOKKEEPING.search(name)))
    )


def _has_layers(tensors: Weights) -> bool:
    return any(name.endswith("weight") and each.ndim > 1 for name, each in tensors.items())


def _settings(stored: Mapping[Any, Any]) -> Mapping[str, Any]:
    found = (getattr(stored.get(key), "fields", stored.get(key)) for key in SETTINGS_KEYS)
    return next((each for each in found if isinstance(each, Mapping)), {})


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
