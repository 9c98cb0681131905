"""Which of a model's outputs each of the data's classes is."""

from collections.abc import Sequence
from dataclasses import dataclass

from timm.data import ImageNetInfo, infer_imagenet_subset

from vitprune.core.errors import InputError


@dataclass(frozen=True)
class Classes:
    """In the order of the logits: the folder names, and the names to show."""

    ids: tuple[str, ...]
    labels: tuple[str, ...]
    needs_new_head: bool = False


def match_classes(data_ids: Sequence[str], head_size: int, label_names: Sequence[str]) -> Classes:
    """Keeps the head if its classes are the data's: by name, by WordNet ID, or failing those by count."""
    data_ids, label_names = tuple(data_ids), tuple(label_names)
    if not data_ids and not head_size:
        raise InputError(
            "The model has no head, and --data has no classes to fit one. Put each class in a subfolder."
        )
    folder_of = {_spelling(name): name for name in data_ids}
    if (
        label_names
        and folder_of.keys() <= set(map(_spelling, label_names))
        and len(folder_of) == len(data_ids)
    ):
        return Classes(tuple(folder_of.get(_spelling(name), name) for name in label_names), label_names)
    if subset := infer_imagenet_subset({"num_classes": head_size}):
        imagenet = ImageNetInfo(subset)
        wordnet_ids = tuple(imagenet.label_names())
        if set(data_ids) <= set(wordnet_ids):
            return Classes(wordnet_ids, tuple(map(imagenet.label_name_to_description, wordnet_ids)))
    if not data_ids:
        numbers = tuple(map(str, range(head_size)))
        return Classes(numbers, numbers)
    if len(data_ids) == head_size and not _both_named(data_ids, label_names):
        return Classes(data_ids, data_ids)
    if len(data_ids) < 2:
        raise InputError(
            f"--data has the one class {data_ids[0]}, and a head needs two. "
            "For images without labels, give the folder that holds them directly."
        )
    return Classes(data_ids, data_ids, needs_new_head=True)


def _spelling(name: str) -> str:
    return name.casefold().replace("_", " ").replace("-", " ")


def _both_named(data_ids: tuple[str, ...], label_names: tuple[str, ...]) -> bool:
    """Whether both sides have names for their classes, as against numbers or placeholders."""
    return all(
        names and not all(name.removeprefix("LABEL_").isdigit() for name in names)
        for names in (data_ids, label_names)
    )
