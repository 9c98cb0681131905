"""The plan: a description of a compressed model."""

import operator
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from vitprune.core.errors import InputError
from vitprune.core.limits import MAX_SIDE, MAX_TOKENS

# The last axis runs over the 2L sites: attention 0, GELU 0, attention 1, ... True means removed.
Masks = NDArray[np.bool_]
Floats = NDArray[np.float64]

ATTENTION_SITES = np.s_[..., 0::2]
GELU_SITES = np.s_[..., 1::2]

MergeKind = Literal["tome", "gtp", "ward"]
MERGE_KINDS: tuple[MergeKind, ...] = get_args(MergeKind)
Precision = Literal["float32", "int8", "int4", "float16"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
# So many 4-bit weights share a scale and a zero point.
INT4_BLOCK = 32
Importance = Literal["activation", "l1", "decore", "obs"]
IMPORTANCES: tuple[Importance, ...] = get_args(Importance)


@dataclass(frozen=True)
class Plan:
    """A description of a compressed model, with a part for each lever.

    Args:
        attention: The blocks, counted from 0, whose attention layer is removed.
        gelu: The blocks whose GELU is removed, so that their FFN is one linear layer.
        image_size: The side of the input images in pixels.
        merge: The number of tokens that each block merges away.
        merge_kind: The merging method: "tome" (the default), "gtp" or "ward".
        widths: The output channels that a layer keeps, by its name in the dense model.
        precisions: A layer's precision, by its name in the dense model.
        importance: The criterion that selects the channels.
        linear_precision: The precision of every linear layer, in place of `precisions`.
    """

    attention: tuple[int, ...] = ()
    gelu: tuple[int, ...] = ()
    image_size: int | None = None
    merge: tuple[int, ...] | None = None
    merge_kind: MergeKind | None = None
    widths: dict[str, int] | None = field(default=None, hash=False)
    precisions: dict[str, Precision] | None = field(default=None, hash=False)
    importance: Importance | None = None
    linear_precision: Precision | None = None

    def __post_init__(self) -> None:
        if self.image_size is not None and not (
            isinstance(self.image_size, int) and 0 < self.image_size <= MAX_SIDE
        ):
            raise InputError(
                f"A plan's image_size is a number of pixels up to {MAX_SIDE:,}, not {self.image_size!r}."
            )
        if self.merge_kind not in (None, *MERGE_KINDS):
            raise InputError(
                f"A plan's merge_kind is one of {', '.join(MERGE_KINDS)}, not {self.merge_kind!r}."
            )
        # Plans that do the same must compare equal, for they are the keys of caches.
        for kind in ("attention", "gelu"):
            object.__setattr__(self, kind, _sorted_blocks(kind, getattr(self, kind)))
        object.__setattr__(self, "merge", _trimmed_counts(() if self.merge is None else self.merge) or None)
        object.__setattr__(self, "merge_kind", self.merge and (self.merge_kind or MERGE_KINDS[0]))
        if self.importance not in (None, *IMPORTANCES):
            raise InputError(
                f"A plan's importance is one of {', '.join(IMPORTANCES)}, not {self.importance!r}."
            )
        object.__setattr__(self, "widths", _sorted_widths(self.widths or {}) or None)
        object.__setattr__(self, "precisions", _quantized(self.precisions or {}) or None)
        object.__setattr__(self, "importance", self.widths and (self.importance or IMPORTANCES[0]))
        if self.linear_precision not in (None, *PRECISIONS[1:]) or (
            self.linear_precision and self.precisions
        ):
            raise InputError(
                f"A plan without precisions may have a linear_precision of {' or '.join(PRECISIONS[1:])}."
            )

    def __str__(self) -> str:
        parts = [f"attention {_listed(self.attention)}", f"GELU {_listed(self.gelu)}"]
        if self.image_size:
            parts.append(f"{self.image_size} px")
        if self.merge:
            parts.append(f"{self.merge_kind} {_listed(self.merge)}")
        if self.is_joint and not (self.attention or self.gelu):
            del parts[:2]
        if self.widths:
            parts.append(f"{len(self.widths)} channel-pruned")
        parts += [f"{count} in {name}" for name, count in Counter((self.precisions or {}).values()).items()]
        if self.linear_precision:
            parts.append(self.linear_precision)
        return "; ".join(parts)

    @property
    def is_joint(self) -> bool:
        """Whether the plan names single layers."""
        return bool(self.widths or self.precisions)

    @property
    def low_precisions(self) -> set[Precision]:
        """The precisions below float32 that any of its layers has."""
        return set(filter(None, (*(self.precisions or {}).values(), self.linear_precision)))

    @property
    def is_quantized(self) -> bool:
        return bool(self.low_precisions)

    def precision_of(self, layer: str, is_convolution: bool = False) -> Precision:
        """Returns a layer's precision, whether the plan names that layer or states one for all."""
        return (
            (self.precisions or {}).get(layer) or (not is_convolution and self.linear_precision) or "float32"
        )

    @property
    def in_float(self) -> "Plan":
        return replace(self, precisions=None, linear_precision=None)

    @property
    def setting(self) -> "Plan":
        """The part that is chosen outside the environments: image size, merging and `linear_precision`."""
        return replace(self, attention=(), gelu=(), widths=None, precisions=None)

    def with_sites(self, mask: Masks) -> "Plan":
        sites = Plan.from_mask(mask)
        return replace(self, attention=sites.attention, gelu=sites.gelu)

    def merges(self, depth: int) -> tuple[int, ...]:
        """The tokens merged away in each of `depth` blocks."""
        self.check_fits(depth)
        return ((self.merge or ()) + (0,) * depth)[:depth]

    def patches_left(self, patches: int, depth: int) -> list[int]:
        """The patch tokens that enter each block, and then those that leave the last."""
        left = [patches]
        for block, count in enumerate(self.merges(depth)):
            if count > left[-1] // 2:
                raise InputError(
                    f"The plan merges {count} tokens in block {block}, but at most half of the "
                    f"{left[-1]} patch tokens there can go."
                )
            left.append(left[-1] - count)
        return left

    @classmethod
    def from_mask(cls, mask: Masks) -> "Plan":
        return cls(tuple(np.flatnonzero(mask[ATTENTION_SITES])), tuple(np.flatnonzero(mask[GELU_SITES])))

    def mask(self, depth: int) -> Masks:
        self.check_fits(depth)
        mask = np.zeros(2 * depth, dtype=bool)
        mask[ATTENTION_SITES][list(self.attention)] = True
        mask[GELU_SITES][list(self.gelu)] = True
        return mask

    def check_fits(self, depth: int) -> None:
        deepest = max(-1, len(self.merge or ()) - 1, *self.attention, *self.gelu)
        if deepest >= depth:
            raise InputError(f"The plan names block {deepest}, but this model's blocks are 0 to {depth - 1}.")


def _sorted_blocks(kind: str, blocks: Iterable[int]) -> tuple[int, ...]:
    try:
        indices = sorted(operator.index(block) for block in blocks)
    except TypeError:
        raise InputError(f"A plan's {kind} is a list of block numbers, not {blocks!r}.") from None
    if len(set(indices)) < len(indices) or min(indices, default=0) < 0:
        raise InputError(f"A plan's {kind} names each block once, counting from 0, not {indices}.")
    return tuple(indices)


def _trimmed_counts(counts: Iterable[int]) -> tuple[int, ...]:
    try:
        numbers = [operator.index(count) for count in counts]
    except TypeError:
        raise InputError(f"A plan's merge is a list with a count for each block, not {counts!r}.") from None
    if min(numbers, default=0) < 0:
        raise InputError(f"A plan's merge counts tokens, 0 or more in each block, not {numbers}.")
    return tuple(numbers[: len(np.trim_zeros(numbers, "b"))])


def _sorted_widths(widths: Mapping[str, int]) -> dict[str, int]:
    if not isinstance(widths, Mapping) or not all(type(each) is int and each > 0 for each in widths.values()):
        raise InputError(f"A plan's widths give each layer's name 1 or more channels, not {widths!r}.")
    return dict(sorted(widths.items()))


def _quantized(precisions: Mapping[str, Precision]) -> dict[str, Precision]:
    if not isinstance(precisions, Mapping) or not all(each in PRECISIONS for each in precisions.values()):
        raise InputError(
            f"A plan's precisions give each layer's name one of {', '.join(PRECISIONS)}, not {precisions!r}."
        )
    return {name: each for name, each in sorted(precisions.items()) if each != "float32"}


def _listed(numbers: Iterable[int]) -> str:
    return ",".join(map(str, numbers)) or "none"


def grid_side(image_size: int, patch_size: int, name: str = "A plan's image_size") -> int:
    """The patches along one side of an image."""
    if image_size < patch_size or image_size % patch_size:
        below = max(image_size // patch_size, 1) * patch_size
        raise InputError(
            f"{name} must be a multiple of the patch size {patch_size}, such as {below}, not {image_size}."
        )
    if (image_size // patch_size) ** 2 > MAX_TOKENS:
        raise InputError(
            f"{name} of {image_size:,} would give an image over {MAX_TOKENS:,} tokens. Lower it."
        )
    return image_size // patch_size
