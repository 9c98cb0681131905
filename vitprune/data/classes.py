"""Which of a model's outputs each of the data's classes is."""

import difflib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from timm.data import ImageNetInfo, infer_imagenet_subset
from timm.utils.misc import natural_key

from vitprune.core.errors import InputError
from vitprune.data.class_maps import read_class_map
from vitprune.data.labels import FLAGS, LabelFormat, check_one_spelling, paired, spelling
from vitprune.data.splits import Splits
from vitprune.data.tables import tidy

# The similarity, by difflib, of two spellings of one class.
ALIKE = 0.8
# Each is compared with all of the model's classes.
MAX_COMPARED = 40


@dataclass(frozen=True)
class Classes:
    """In the order of the logits: the folder names, and the names to show.

    `order_is_assumed` where nothing but their number ties the classes to the head.
    """

    ids: tuple[str, ...]
    labels: tuple[str, ...]
    needs_new_head: bool = False
    order_is_assumed: bool = False


def classes_for(
    splits: Splits,
    head_size: int,
    label_names: Sequence[str],
    note: Callable[[str], None],
    class_map: Path | None = None,
) -> Classes:
    """A class without images counts only if the head fits with it, for it may be a stray folder."""
    seen = {example.class_id for part in splits.parts for example in part}
    used = [name for name in splits.class_ids if name in seen]
    if head_size == 1:
        # The logit is that of class 1, so a name for it names the second class.
        others = [name for name in used if spelling(name) not in map(spelling, label_names)]
        head_size, label_names = 2, (*others, *label_names) if len(used) == 2 > len(others) else ()
    if class_map and (head_size or used):
        classes = mapped_classes(used, head_size, read_class_map(class_map), class_map)
    else:
        classes = match_classes(splits.class_ids, head_size, label_names)
        if classes.needs_new_head and (empty := [name for name in splits.class_ids if name not in seen]):
            note(f"These hold no images, and are not taken for classes: {', '.join(empty)}.")
            classes = match_classes(used, head_size, label_names)
    if classes.needs_new_head:
        _check_other_classes(classes.ids, label_names if head_size else ())
        _check_learnable(splits, note)
    return classes


def outputs_for(splits: Splits, label_format: LabelFormat) -> Classes:
    """The names of a regression's or a multi-label task's outputs: the model's, or else the data's."""
    size, names = label_format.size, label_format.names
    if not size:
        raise InputError(f"--task {label_format.task} needs a model with a trained head. Finetune it first.")
    if names and len(names) != size:
        raise InputError(f"--class-map names {len(names)} outputs, and the model has {size}. Name them all.")
    if names:
        return Classes(names, names)
    labels = {example.class_id for part in splits.parts for example in part} - {None}
    found = {item for label in labels for item in label_format.items(str(label))}
    if label_format.task == "regression" or all(
        each.lower() in FLAGS or tidy(each).isdigit() for each in found
    ):
        numbers = tuple(map(str, range(size)))
        return Classes(numbers, numbers)
    check_one_spelling(found, (), "--data")
    if len(found) != size:
        raise InputError(
            f"--data has {len(found)} labels, and the model {size} outputs. Name those with --class-map."
        )
    names = tuple(sorted(found, key=natural_key))
    return Classes(names, names, order_is_assumed=True)


def are_names(names: Sequence[str]) -> bool:
    """Whether they are more than numbers or placeholders."""
    return not all(name.removeprefix("LABEL_").isdigit() for name in names)


def _check_other_classes(data_ids: Sequence[str], label_names: Sequence[str]) -> None:
    """Refuses to replace a head whose classes are the data's but for their spelling."""
    if not are_names(label_names) or len(label_names) > 2 * len(data_ids):
        return
    known = list(map(spelling, label_names))
    compared, spellings = data_ids[:: math.ceil(len(data_ids) / MAX_COMPARED)], set(known)
    alike = [name for name in compared if difflib.get_close_matches(spelling(name), known, 1, ALIKE)]
    if 2 * len(alike) > len(compared):
        unknown = next((name for name in data_ids if spelling(name) not in spellings), data_ids[0])
        raise InputError(
            f"The model's classes ({', '.join(label_names[:5])}) are nearly those of --data, but none is "
            f"'{unknown}'. To keep its head, rename that class or give --class-map. Otherwise add --new-head."
        )


def _check_learnable(splits: Splits, note: Callable[[str], None]) -> None:
    """A fitted head knows only the calibration images' classes, and both models would miss all others."""
    seen = {example.class_id for example in splits.calibration}
    for name, examples in (("validation", splits.selection), ("test", splits.test)):
        unseen = [str(example.class_id) for example in examples if example.class_id not in seen]
        if not unseen:
            continue
        fault = (
            f"{len(unseen)} of the {len(examples)} {name} images are of classes that have no "
            f"training image to fit a head to, such as {unseen[0]}."
        )
        if 2 * len(unseen) > len(examples):
            raise InputError(f"In --data, {fault} Give every split the same classes, or move that one away.")
        note(f"{fault} They count as wrong for both models.")


def match_classes(data_ids: Sequence[str], head_size: int, label_names: Sequence[str]) -> Classes:
    """Keeps the head if its classes are the data's: by name, by WordNet ID, or failing those by count."""
    data_ids, label_names = tuple(data_ids), tuple(label_names)
    if not data_ids and not head_size:
        raise InputError(
            "The model has no head, and --data has no classes to fit one. Put each class in a subfolder, "
            "or give --task embeddings or --task features."
        )
    if label_names and (ids := _in_order_of(label_names, data_ids)):
        return Classes(ids, label_names)
    if subset := infer_imagenet_subset({"num_classes": head_size}):
        imagenet = ImageNetInfo(subset)
        wordnet_ids = tuple(imagenet.label_names())
        if set(data_ids) <= set(wordnet_ids):
            return Classes(wordnet_ids, tuple(map(imagenet.label_name_to_description, wordnet_ids)))
    if not data_ids:
        numbers = tuple(map(str, range(head_size)))
        return Classes(numbers, numbers)
    if len(data_ids) == head_size and not _both_named(data_ids, label_names):
        return Classes(data_ids, data_ids, order_is_assumed=True)
    if len(data_ids) < 2:
        raise InputError(
            f"--data has the one class {data_ids[0]}, and a head needs two. "
            "For images without labels, give the folder that holds them directly."
        )
    return Classes(data_ids, data_ids, needs_new_head=True)


def mapped_classes(data_ids: Sequence[str], head_size: int, names: tuple[str, ...], path: Path) -> Classes:
    """The data names its classes as the map does, or else gives their indices."""
    if head_size and head_size != len(names):
        raise InputError(
            f"--class-map {path} names {len(names)} classes, and the model's head has {head_size}. "
            "Name them all, or leave the map out to have a new head fitted."
        )
    indices = tuple(map(str, range(len(names))))
    if ids := _in_order_of(names, data_ids):
        return Classes(ids, names, needs_new_head=not head_size)
    if not set(names) & set(indices) and (ids := _in_order_of(indices, data_ids)):
        return Classes(ids, names, needs_new_head=not head_size)
    unknown = min(set(data_ids) - paired(data_ids, names).keys())
    raise InputError(f"--data has the class '{unknown}', which --class-map {path} does not name. Add it.")


def _in_order_of(names: Sequence[str], data_ids: Sequence[str]) -> tuple[str, ...]:
    """Returns the names as the data spells them, or nothing if the data has a class that they lack."""
    spelled = {name: data_id for data_id, name in paired(data_ids, names).items()}
    return tuple(spelled.get(name, name) for name in names) if len(spelled) == len(data_ids) else ()


def _both_named(data_ids: tuple[str, ...], label_names: tuple[str, ...]) -> bool:
    return are_names(data_ids) and are_names(label_names)
