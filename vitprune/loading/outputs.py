"""The meaning of a run's outputs: the task, and the class or the name of each."""

import torch

from vitprune.core.card import TaskName
from vitprune.core.config import Config
from vitprune.core.errors import InputError
from vitprune.core.progress import Progress
from vitprune.data.class_maps import read_class_map
from vitprune.data.classes import Classes, are_names, classes_for, outputs_for
from vitprune.data.images import ImageSet
from vitprune.data.labels import LabelFormat, paired
from vitprune.data.splits import Splits
from vitprune.models.repository import find_repository
from vitprune.models.source_model import SourceModel
from vitprune.models.task_choice import infer_task
from vitprune.models.timm_models import has_projection
from vitprune.pruning.families import adapt, has_family

TRIAL_IMAGES, MIN_TRIAL_ACCURACY = 32, 0.7


def stated_format(config: Config, source: SourceModel | None) -> LabelFormat:
    """The labels that the flags and the model call for, before the data is read."""
    task = _stated_task(config, source) or "classify"
    size, names = (source.output_size(), source.label_names) if source else (0, ())
    if config.class_map:
        return LabelFormat(task, size, read_class_map(config.class_map))
    return LabelFormat(task, size, names if len(names) == size and are_names(names) else ())


def choose_task(config: Config, source: SourceModel, size: int, splits: Splits) -> tuple[TaskName, str]:
    """The task, and where it comes from."""
    if task := _stated_task(config, source):
        return task, "given" if config.task != "auto" or config.new_head else "from the model's configuration"
    return infer_task(size, has_projection(source.module), splits), "assumed"


def name_outputs(
    config: Config, source: SourceModel, label_format: LabelFormat, splits: Splits, progress: Progress
) -> Classes:
    task, size = label_format.task, label_format.size
    if config.new_head and task != "classify":
        raise InputError(f"--new-head fits a classifier. Leave it out for --task {task}.")
    if task == "features":
        return Classes((), ())
    if not source.stock and has_family(source.module) and not adapt(source.module).pools:
        raise InputError(
            "The model pools no tokens, so it cannot classify. Set global_pool to token or avg, "
            "or give --task features."
        )
    if task == "embeddings":
        return Classes((), ())
    if label_format.has_vectors:
        return outputs_for(splits, label_format)
    is_projection = source.task == "embeddings" or has_projection(source.module)
    head_size = 0 if config.new_head or is_projection else size
    names = source.label_names if len(source.label_names) == head_size else ()
    if not config.class_map and (indexed := _by_index(source, head_size, names, splits)):
        return indexed
    classes = classes_for(splits, head_size, names, progress.note, config.class_map)
    if classes.needs_new_head and head_size == 1:
        raise InputError(
            f"The model has one logit, which tells two classes apart, and --data has {len(classes.ids)}. "
            "Give --task regression, or --new-head."
        )
    if classes.needs_new_head and source.stock and source.stock.library == "custom":
        raise InputError(
            f"No head for the data's {len(classes.ids)} classes can be fitted to a {source.stock.name} in "
            "memory. Name its classes with class_map, or give a model's name and a checkpoint."
        )
    if classes.needs_new_head:
        if not size:
            cause = "The model is a backbone with no head"
        elif is_projection:
            cause = "The model's head is a projection, which --task embeddings would keep"
        elif config.new_head:
            cause = "--new-head drops the model's head"
        else:
            cause = f"The model's head is for {size} other classes"
        note = f'{cause}, so a head for these {len(classes.ids)} classes is fitted. "Dense" has that head.'
        if _has_published_weights(config) and not config.new_head:
            note += f" If you finetuned {config.model}, give your weights with --checkpoint."
        progress.note(note)
    return classes


def _has_published_weights(config: Config) -> bool:
    if config.checkpoint or not config.model:
        return False
    repository = find_repository(config.model)
    return not (repository and repository.is_local)


def task_note(task: TaskName, origin: str, classes: Classes, size: int, is_ordered: bool) -> str:
    if task != "classify":
        count = f", {size} output(s)" if classes.ids else ""
    else:
        count = f", {len(classes.ids)} classes" + f" with one logit, for {classes.labels[-1]}" * (size == 1)
    order = " in the data's order" if is_ordered else " in natural order (assumed)"
    return f"Task: {task} ({origin}){count}{order * classes.order_is_assumed}."


@torch.no_grad()
def _by_index(source: SourceModel, size: int, names: tuple[str, ...], splits: Splits) -> Classes | None:
    """The head's classes, if the labels are their indices. Of only some, the model must predict them."""
    indices, ids = tuple(map(str, range(size))), splits.class_ids
    spelled = {index: name for name, index in paired(ids, indices).items()}
    # Digits in an order that the data states are names, as are those that the model has for names.
    may_be_names = not splits.has_indices and (
        any(map(str.isdigit, names)) or (splits.is_ordered and len(ids) == size)
    )
    if size < 2 or not ids or len(spelled) < len(ids) or may_be_names:
        return None
    own = tuple(spelled.get(index, index) for index in indices)
    if len(ids) < size:
        images = ImageSet(splits.calibration[:TRIAL_IMAGES], source.preprocessing, own)
        picks = source.module(images.batch(len(images))).argmax(dim=1)
        if (picks == torch.tensor(images.labels)).double().mean() < MIN_TRIAL_ACCURACY:
            return None
    is_named = names and not names[0].startswith("LABEL_")
    return Classes(own, names if is_named else own, order_is_assumed=len(ids) == size)


def _stated_task(config: Config, source: SourceModel | None) -> TaskName | None:
    if config.task != "auto":
        return config.task
    return "classify" if config.new_head else source.task if source else None
