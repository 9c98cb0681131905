"""Load: the dense model, its images in three splits, and their evaluator."""

import copy
import hashlib
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from vitprune.artifacts.model_files import with_task
from vitprune.budget import choose_budget
from vitprune.core.card import ModelCard, ModuleCard, Preprocessing
from vitprune.core.config import DEFAULT_MODEL, Config
from vitprune.core.errors import DownloadError, InputError
from vitprune.core.plan import Plan
from vitprune.core.progress import SILENT, Progress
from vitprune.evaluator.evaluator import Evaluator
from vitprune.evaluator.label_check import check_labels
from vitprune.inputs import architecture, models
from vitprune.inputs.checking import Stream
from vitprune.inputs.checkpoints import class_count
from vitprune.inputs.classes import Classes, classes_for
from vitprune.inputs.datasets import read_dataset, read_digits
from vitprune.inputs.demo import train_small_vit
from vitprune.inputs.images import ImageSet
from vitprune.inputs.sources import list_images
from vitprune.inputs.splits import Splits
from vitprune.inputs.tensors import TensorSet, check_classifier, read_tensor
from vitprune.pruning import metrics
from vitprune.pruning.families import adapt, check_unpruned, has_family
from vitprune.pruning.layers import trace_calls
from vitprune.pruning.pruner import Pruner
from vitprune.pruning.sizes import describe_layout, fingerprint
from vitprune.run import Run
from vitprune.runtimes.base import open_runtime
from vitprune.scale.torchrun import load_on_all_ranks
from vitprune.spaces import SPACES
from vitprune.spaces.base import SearchSpace
from vitprune.workload import Objects, Workload

# The digits have 8 by 8 pixels, so more tokens would only cost time.
DEMO_IMAGE_SIZE = 56
DIGESTED_IMAGES = CHECKED_IMAGES = 16


def load(config: Config, progress: Progress = SILENT, given: Objects = Objects()) -> Workload:
    elsewhere = partial(_load, replace(config, storage=None, study_name=None), SILENT, Objects())
    return load_on_all_ranks(partial(_load, config, progress, given), elsewhere)


def open_evaluator(space: SearchSpace, workload: Workload, run: Run) -> Evaluator:
    config = run.config
    space.check_workload(workload)
    choose = partial(choose_budget, workload, config, space.levers, run.deadline)
    budget = run.settle_budget(workload.inputs_digest, choose)
    evaluator = Evaluator(workload, budget, run.log, run.journal, config.seed)
    if not config.skip_accuracy_check:
        check_labels(workload, evaluator.teacher.selection)
    if run.study:
        terms = {"recovery": evaluator.repair_name, "pixels": evaluator.images_digest}
        metric = {"metric": workload.metric_name} if workload.metric else {}
        run.study.agree({"weights and data": workload.inputs_digest, **terms, **metric})
    return evaluator


def _load(config: Config, progress: Progress, given: Objects) -> Workload:
    torch.manual_seed(config.seed)
    splits = _open_splits(config, progress) if given.dataset is None else given.dataset
    splits = splits if isinstance(splits, Splits) else read_dataset(splits)
    if given.module is None or models.is_timm(given.module) or not SPACES[config.env].takes_any_model:
        workload = _from_timm(config, splits, progress, given)
    else:
        workload = _from_module(given.module, config, splits, given)
    if not trace_calls(workload.dense, workload.batch(1)):
        raise InputError(
            "The model runs no convolution and no linear layer, so there is nothing to compress."
        )
    has_labels = config.task == "classify" and workload.test.labels[0] >= 0
    if config.metric == "top1":
        name = "similarity" if config.task == "features" else "top1" if has_labels else "agreement"
        return replace(workload, metric_name=name)
    if not has_labels:
        raise InputError("--metric needs labels and a classifier, and this run lacks them. Leave it out.")
    return replace(workload, metric=given.metric or metrics.f1, metric_name=config.metric)


def _from_timm(config: Config, splits: Splits, progress: Progress, given: Objects) -> Workload:
    runtime, as_read = open_runtime(config), splits
    name, source = _load_model(config, given.module, splits, progress)
    if config.img_size:
        source = models.resized(source, config.img_size)
    preprocessing = _override(source.preprocessing, config)
    if transform := given.transform:
        splits = splits.mapped(lambda example: example.transformed(transform, preprocessing.input_size[0]))

    dense, weights_digest = source.module, fingerprint(source.module)
    classes = _classes(config, source, splits, progress)
    if classes.needs_new_head or not classes.ids:
        dense.reset_classifier(len(classes.ids))
    card = ModelCard(
        architecture.describe(dense),
        Plan(),
        drops_dead_tokens=config.task == "classify" and has_family(dense),
        preprocessing=preprocessing,
        class_ids=classes.ids,
        labels=classes.labels,
        task=config.task,
        own_transform=bool(transform),
        is_stock=not has_family(dense),
    )
    pruner = Pruner(with_task(dense.to(config.device).requires_grad_(False), card), card.drops_dead_tokens)
    calibration, selection, test = (ImageSet(part, preprocessing, classes.ids) for part in splits.parts)
    pixels = _steady_pixels(selection) if given.dataset is not None or transform else b""
    data_digest = splits.digest + (_digest(pixels) if pixels else "")
    return Workload(
        model_name=name,
        fingerprint=weights_digest,
        inputs_digest=_digest(ascii((weights_digest, data_digest, card.class_ids)).encode()),
        pruner=pruner,
        card=card,
        runtime=runtime,
        splits=as_read,
        calibration=calibration,
        selection=selection,
        test=test,
        layout=describe_layout(pruner, card.input_shape) if pruner.blocks else None,
        needs_head=classes.needs_new_head,
        order_is_assumed=classes.order_is_assumed,
    )


def _from_module(module: nn.Module, config: Config, splits: Splits, given: Objects) -> Workload:
    for name in ("img_size", "mean", "std", "crop_pct", "class_map", "task", "recipe"):
        if getattr(config, name) != getattr(Config, name):
            raise InputError(f"{name} is for timm's models, whose images vitprune prepares. Leave it out.")
    transform = given.transform
    mapped = splits.mapped(lambda example: example.transformed(transform, 3)) if transform else splits
    shape = tuple(read_tensor(mapped.calibration[0]).shape)
    calibration, selection, test = (TensorSet(part, shape, splits.class_ids) for part in mapped.parts)
    dense = copy.deepcopy(module).to(config.device).float().eval().requires_grad_(False)
    vars(dense)["is_opaque"] = True
    pruner, example = Pruner(dense), calibration.batch(CHECKED_IMAGES).to(config.device)
    trace_calls(dense, example)
    check_classifier(dense, example, len(splits.class_ids))
    weights_digest = fingerprint(dense)
    return Workload(
        model_name=type(module).__name__,
        fingerprint=weights_digest,
        inputs_digest=_digest((weights_digest + splits.digest).encode() + _steady_pixels(selection)),
        pruner=pruner,
        card=ModuleCard(type(module).__name__, shape, Plan(), splits.class_ids),
        runtime=open_runtime(config),
        splits=splits,
        calibration=calibration,
        selection=selection,
        test=test,
    )


def read_splits(config: Config, progress: Progress) -> Splits:
    """The splits, with every test image checked, however large the data."""
    splits = _open_splits(config, progress)
    places = _check_test(splits, progress)
    return splits if places is None else replace(splits, test=[splits.test[place] for place in places])


def with_checked_test(workload: Workload, progress: Progress) -> Workload:
    """The workload without the damaged test images of a large data set, which are not read at the start."""
    indices = _check_test(workload.splits, progress)
    if indices is None or not isinstance(workload.test, ImageSet):
        return workload
    return replace(workload, test=workload.test.only(indices))


def _open_splits(config: Config, progress: Progress) -> Splits:
    splits = list_images(config.data, progress).split() if config.data else read_digits()
    _note_repeats(splits, progress)
    return splits


def _check_test(splits: Splits, progress: Progress) -> list[int] | None:
    """The places of the readable test images, or None if all were checked at the start."""
    if not isinstance(splits.test, Stream):
        return None
    places = splits.test.readable_places()
    _note_repeats(splits, progress, "Of the images read so far, ")
    return places


def _note_repeats(splits: Splits, progress: Progress, opening: str = "") -> None:
    if repeats := splits.repeats():
        progress.note(
            f"{opening}{len(repeats)} image(s) stand in two splits, such as {repeats[0][0].name} and "
            f"{repeats[0][1].name}. That inflates the measured accuracy: remove the copies."
        )


def _steady_pixels(images: ImageSet | TensorSet) -> bytes:
    """The first few images as the model gets them; none if they are augmented at random."""
    once, again = (images.batch(DIGESTED_IMAGES).detach().cpu().numpy().tobytes() for _ in range(2))
    return once if once == again else b""


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _classes(config: Config, source: models.SourceModel, splits: Splits, progress: Progress) -> Classes:
    if config.task == "features":
        return Classes((), ())
    if has_family(source.module) and not adapt(source.module).pools:
        raise InputError(
            "The model pools no tokens, so it cannot classify. Set global_pool to token or avg, "
            "or give --task features."
        )
    head_size = class_count(source.module.state_dict(), source.module)
    return classes_for(splits, head_size, source.label_names, progress.note, config.class_map)


def _load_model(
    config: Config, module: nn.Module | None, splits: Splits, progress: Progress
) -> tuple[str, models.SourceModel]:
    def check(model: nn.Module) -> None:
        check_unpruned(model)
        if not SPACES[config.env].takes_any_model:
            adapt(model).check()

    if module is not None:
        return type(module).__name__, models.adopt(module, check)
    name, is_demo = config.model or DEFAULT_MODEL, not config.names_inputs
    request = models.ModelRequest(
        name, config.checkpoint, config.model_kwargs, config.img_size, config.use_ema
    )
    try:
        source = models.load_model(request, check, progress.note)
    except DownloadError:
        if not is_demo:
            raise
        progress.note(f"{name} cannot be downloaded, so a small ViT is trained on the digits instead.")
        return "small-vit", train_small_vit(splits, progress)
    if is_demo:
        source = source if config.img_size else models.resized(source, DEMO_IMAGE_SIZE)
        source = replace(source, preprocessing=replace(source.preprocessing, crop_pct=1.0))
    return name, source


def _override(preprocessing: Preprocessing, config: Config) -> Preprocessing:
    def per_channel(given: tuple[float, ...] | None, default: tuple[float, ...]) -> tuple[float, ...]:
        return default if given is None else given * len(default) if len(given) == 1 else given

    return replace(
        preprocessing,
        crop_pct=preprocessing.crop_pct if config.crop_pct is None else config.crop_pct,
        mean=per_channel(config.mean, preprocessing.mean),
        std=per_channel(config.std, preprocessing.std),
    )
