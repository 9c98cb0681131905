"""Images that come as a torch `Dataset`, and scikit-learn's bundled digits."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from vitprune.core.digest import digest
from vitprune.core.errors import InputError
from vitprune.data.images import Example, deep_range
from vitprune.data.splits import Splits, make_splits

DIGITS_WHITE = 16


def read_dataset(dataset: Any, name: str = "dataset", has_vectors: bool = False) -> Splits:
    """Each item is an image or a tensor, alone or followed by its label: a class index, or a vector."""
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise InputError(
            f"The data must be a path or a Dataset with a length, not a {type(dataset).__name__}."
        )
    if isinstance(dataset, Mapping) and 0 not in dataset:
        raise InputError(
            "The data must be one Dataset, not a dict. To keep your splits, give a folder or a manifest."
        )
    labels, ranges, firsts, first_with = list[Any](), [], list[int](), dict[str, int]()
    for index in range(len(dataset)):
        image, label = _unpack(dataset[index])
        labels.append(_label(label, has_vectors))
        ranges.append(deep_range(image))
        content = (
            image.tobytes()
            if isinstance(image, Image.Image)
            else image.detach().cpu().float().numpy().tobytes()
        )
        firsts.append(first_with.setdefault(digest(content), index))
    known = [label for label in labels if label is not None]
    if known and (len(known) < len(labels) or (not has_vectors and min(known) < 0)):
        raise InputError("Either every item of the Dataset has a class index of 0 or more, or none has one.")
    class_ids: tuple[str, ...] = ()
    has_names = False
    if known and not has_vectors:
        names, count = getattr(dataset, "classes", ()), max(known) + 1
        has_names = len(set(names)) == len(names) >= count
        class_ids = tuple(map(str, names if has_names else range(count)))
        labels = [class_ids[label] for label in labels]
    examples = [
        Example(partial(_read_item, dataset, index), label, deep_range=ranges[index])
        for index, label in enumerate(labels)
    ]
    calibration, selection, test = make_splits(name, examples, groups=lambda _: firsts)
    return Splits(
        name,
        class_ids,
        calibration,
        selection,
        test,
        has_indices=not has_names,
        is_ordered=has_names,
        may_be_seen=True,
    )


def read_digits() -> Splits:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = [Image.fromarray((pixels * 255 / DIGITS_WHITE).astype(np.uint8)) for pixels in digits.images]
    # No model here is trained on the digits' test split.
    return replace(read_dataset(list(zip(images, digits.target, strict=True)), "digits"), may_be_seen=False)


def _read_item(dataset: Any, index: int) -> Image.Image | Tensor:
    return _unpack(dataset[index])[0]


def _unpack(item: Any) -> tuple[Image.Image | Tensor, Any]:
    image, *rest = item if isinstance(item, tuple | list) else (item,)
    if not isinstance(image, Image.Image | Tensor):
        raise InputError(f"The Dataset must give PIL images or tensors, not a {type(image).__name__}.")
    return image, rest[0] if rest else None


def _label(label: Any, has_vectors: bool) -> Any:
    """A class index, or a vector as JSON."""
    if label is None:
        return None
    values = np.ravel(label.tolist() if isinstance(label, Tensor) else label)
    if has_vectors:
        return json.dumps(values.tolist())
    # A single logit is trained on the floats 0 and 1.
    if len(values) == 1 and (values.dtype.kind in "iub" or values[0] in (0.0, 1.0)):
        return int(values[0])
    raise InputError(
        f"The Dataset's labels must be class indices, not {label!r}. "
        'For other labels, give task="regression" or task="multi-label".'
    )
