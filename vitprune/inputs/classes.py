"""Which of a model's outputs each of the data's classes is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from timm.data import ImageNetInfo, infer_imagenet_subset

from vitprune.core.errors import InputError
from vitprune.inputs.splits import Splits


@dataclass(frozen=True)
class Classes:
    """In the order of the logits: the folder names, and the names to show."""

    ids: tuple[str, ...]
    labels: tuple[str, ...]
    needs_new_head: bool = False


def classes_for(
    splits: Splits, head_size: int, label_names: Sequence[str], note: Callable[[str], None]
) -> Classes:
    """A class without images counts only if the head fits with it, for it may be a stray folder."""
    classes = match_classes(splits.class_ids, head_size, label_names)
    seen = {example.class_id for example in (*splits.calibration, *splits.selection, *splits.test)}
    if classes.needs_new_head and (empty := [name for name in splits.class_ids if name not in seen]):
        note(f"These hold no images, and are not taken for classes: {', '.join(empty)}.")
        classes = match_classes([name for name in splits.class_ids if name in seen], head_size, label_names)
    if classes.needs_new_head:
        _check_learnable(splits, note)
    return classes


def _check_learnable(splits: Splits, note: Callable[[str], None]) -> None:
    """A fitted head knows only the calibration images' classes, and both models would miss all others."""
    taught = {example.class_id for example in splits.calibration}
    for name, examples in (("selection", splits.selection), ("test", splits.test)):
        untaught = [str(example.class_id) for example in examples if example.class_id not in taught]
        if not untaught:
            continue
        fault = (
            f"{len(untaught)} of the {len(examples)} {name} images are of classes that have no "
            f"calibration image to fit a head to, such as {untaught[0]}."
        )
        if 2 * len(untaught) > len(examples):
            raise InputError(f"In --data, {fault} Give every split the same classes, or move that one away.")
        note(f"{fault} They count as wrong for both models.")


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
