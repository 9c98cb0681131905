"""The two kinds of workload: a model whose images vitprune prepares, and a module that takes tensors."""

from dataclasses import replace
from itertools import chain

from torch import Tensor, nn

from vitprune.core.card import Architecture, ModelCard, ModuleCard
from vitprune.core.config import PREPROCESSING, Config
from vitprune.core.digest import digest
from vitprune.core.errors import InputError
from vitprune.core.plan import Plan
from vitprune.core.progress import Progress
from vitprune.data.classes import Classes, outputs_for
from vitprune.data.images import ImageSet, check_deep_range, evaluation_transform
from vitprune.data.labels import LabelFormat
from vitprune.data.splits import Splits
from vitprune.data.tables import as_number
from vitprune.data.tensors import TensorSet, check_module, read_tensor
from vitprune.loading.data import steady_pixels
from vitprune.loading.model import check_prunable, preprocessing_note
from vitprune.loading.outputs import choose_task, name_outputs, task_note
from vitprune.models import architecture
from vitprune.models import sources as models
from vitprune.models.dataset_preprocessing import proven_preprocessing, transform_of
from vitprune.models.modules import keep_batch_axis
from vitprune.models.source_model import SourceModel, check_same_outputs
from vitprune.pruning.families import has_family, mark_custom
from vitprune.pruning.layers import trace_calls
from vitprune.pruning.pruner import Pruner
from vitprune.pruning.sizes import describe_layout, fingerprint
from vitprune.pruning.tasks import TASKS
from vitprune.runtimes.base import open_runtime
from vitprune.runtimes.devices import training_device
from vitprune.store.model_files import with_task
from vitprune.workload import Objects, Workload

COMPARED_IMAGES, CHECKED_IMAGES = 4, 16


def image_workload(
    name: str,
    source: SourceModel,
    splits: Splits,
    label_format: LabelFormat,
    config: Config,
    given: Objects,
    progress: Progress,
) -> Workload:
    as_read, size = splits, source.output_size()
    source, splits = _with_proven_preprocessing(source, splits, given)
    preprocessing, own_transform = source.preprocessing, not source.preprocessing.mean
    examples = ImageSet(splits.calibration[:CHECKED_IMAGES], preprocessing, ())
    if source.original:
        cause = (
            f"This {name} has a setting or a layer that timm's form of it lacks. Wrap it in your own module."
        )
        check_same_outputs(source.module, source.original, examples.batch(COMPARED_IMAGES), cause)
    weights_digest = fingerprint(source.module)
    task, origin = choose_task(config, source, size, splits)
    classes = name_outputs(config, source, replace(label_format, task=task, size=size), splits, progress)
    replaces_head = classes.needs_new_head or task == "features"
    if replaces_head:
        source = models.with_new_head(source, size := len(classes.ids))
    dense, described = source.module, _describe(source, given, replaces_head)
    if described.library == "custom" or described.head:
        check_module(dense, examples.batch(CHECKED_IMAGES), task)
    if described.library == "custom" and source.stock:
        keep_batch_axis(dense, preprocessing.input_size)
        mark_custom(dense, preprocessing.input_size)
        check_prunable(dense, name, config)
    card = ModelCard(
        described,
        Plan(),
        drops_dead_tokens=task != "features" and has_family(dense),
        preprocessing=preprocessing,
        class_ids=classes.ids,
        labels=classes.labels,
        task=task,
        own_transform=own_transform,
        is_stock=not has_family(dense),
        floors_crop=source.floors_crop,
        # A CNN's architecture states no image size, so only its card can remember the dense one.
        resizes_inside=config.optimize or not has_family(dense),
    )
    progress.note(
        f"{preprocessing_note(card, source.assumed)} "
        f"{task_note(task, origin, classes, size, splits.is_ordered)}"
    )
    dense = with_task(
        dense.to(training_device(config.train_device, config.device)).requires_grad_(False), card
    )
    pruner = Pruner(dense, card.drops_dead_tokens, TASKS[task], card.input_shape)
    calibration, selection, test = (ImageSet.of(part, card) for part in splits.parts)
    pixels = steady_pixels(selection) if given.dataset is not None or given.transform else b""
    data_digest = splits.digest + (digest(pixels) if pixels else "")
    return Workload(
        model_name=name,
        fingerprint=weights_digest,
        inputs_digest=digest(
            ascii((weights_digest, data_digest, tuple(map(as_number, card.class_ids)))).encode()
        ),
        pruner=pruner,
        card=card,
        runtime=open_runtime(config).proxy,
        splits=as_read,
        calibration=calibration,
        selection=selection,
        test=test,
        layout=describe_layout(pruner, card.input_shape) if pruner.blocks else None,
        needs_head=classes.needs_new_head,
        assumed=source.assumed,
        order_is_assumed=classes.order_is_assumed,
        unlabelled=ImageSet.of(splits.unlabelled, card) if splits.unlabelled else None,
    )


def _with_proven_preprocessing(
    source: SourceModel, splits: Splits, given: Objects
) -> tuple[SourceModel, Splits]:
    """Returns the model with the preprocessing to store: only a size, if the user's code does the rest."""
    usual, channels = source.preprocessing, source.preprocessing.input_size[0]
    gives_tensors = given.dataset is not None and isinstance(splits.calibration[0].read(), Tensor)
    if given.transform:
        transform, proven = given.transform, None
    elif gives_tensors or transform_of(given.dataset):
        proven = proven_preprocessing(given.dataset, usual, source.floors_crop)
        transform = _unchanged if gives_tensors else evaluation_transform(usual, source.floors_crop)
    elif channels in (1, 3):
        check_deep_range(chain(*splits.parts), usual.white_level)
        return source, splits
    else:
        raise InputError(
            f"The model takes {channels} channels, and vitprune prepares grey and RGB images only. "
            "Give vitprune.compress a transform, or a Dataset of float tensors."
        )
    splits = splits.mapped(lambda example: example.transformed(transform, channels))
    return replace(source, preprocessing=proven or usual.size_only, assumed=frozenset()), splits


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


def tensor_workload(
    module: nn.Module,
    splits: Splits,
    label_format: LabelFormat,
    config: Config,
    given: Objects,
    progress: Progress,
) -> Workload:
    unusable = ["img_size", *PREPROCESSING, "recipe", "new_head"]
    unusable += ["class_map"] * (not label_format.has_vectors) + ["task"] * (config.task == "features")
    for name in unusable + ["unlabelled"] * (not given.transform):
        if getattr(config, name) != getattr(Config, name):
            raise InputError(f"{name} is for models whose images vitprune prepares. Leave it out.")
    transform, task, class_name = given.transform, label_format.task, type(module).__name__
    mapped = splits.mapped(lambda example: example.transformed(transform, 3)) if transform else splits
    shape = tuple(read_tensor(mapped.calibration[0]).shape)
    device = training_device(config.train_device, config.device)
    dense = models.unfrozen_copy(module).to(device).float().requires_grad_(False)
    example = TensorSet(mapped.calibration, shape, LabelFormat()).batch(CHECKED_IMAGES).to(device)
    keep_batch_axis(dense, shape)
    trace_calls(dense, example)
    size = check_module(dense, example, task)
    if label_format.has_vectors:
        classes = outputs_for(splits, replace(label_format, size=size))
    else:
        ids = splits.class_ids if task == "classify" else ()
        classes = Classes(ids, ids)
    if len(classes.ids) > max(size, 2):
        raise InputError(f"The data has {len(classes.ids)} classes, and the model gives {size} logits.")
    mark_custom(dense, shape)
    check_prunable(dense, class_name, config)
    origin = "assumed" if config.task == "auto" else "given"
    progress.note(
        f"Preprocessing: yours, to tensors of shape {shape}. Task: {task} ({origin}), {size} output(s)."
    )
    pruner, weights_digest = Pruner(dense, task=TASKS[task], input_shape=shape), fingerprint(dense)
    label_format = LabelFormat(task, len(classes.ids), classes.ids)
    calibration, selection, test = (TensorSet(part, shape, label_format) for part in mapped.parts)
    return Workload(
        model_name=class_name,
        fingerprint=weights_digest,
        inputs_digest=digest((weights_digest + splits.digest).encode() + steady_pixels(selection)),
        pruner=pruner,
        card=ModuleCard(class_name, shape, Plan(), classes.ids, task, is_stock=not pruner.blocks),
        runtime=open_runtime(config).proxy,
        splits=splits,
        calibration=calibration,
        selection=selection,
        test=test,
        layout=describe_layout(pruner, shape) if pruner.blocks else None,
        unlabelled=TensorSet(mapped.unlabelled, shape, label_format) if mapped.unlabelled else None,
    )


def _describe(source: SourceModel, given: Objects, replaces_head: bool) -> Architecture:
    """A timm model whose layers the user replaced is loaded again from their own copy, as a custom one is."""
    if source.stock and source.stock.library == "custom":
        return source.stock
    try:
        return architecture.describe(source.module, source.stock, source.preprocessing.input_size)
    except InputError:
        if replaces_head or not type(given.module).__module__.startswith("timm."):
            raise
        return Architecture(type(given.module).__name__, {}, library="custom")
