"""Load: the dense model, its images in three splits, and their evaluator."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from vitprune.core.card import ModelCard
from vitprune.core.config import DEPTH_ENV, Config
from vitprune.core.errors import InputError
from vitprune.core.plan import Plan
from vitprune.core.progress import SILENT, Progress
from vitprune.data.sources import check_data
from vitprune.loading.data import open_splits, with_unlabelled
from vitprune.loading.model import open_model, with_flags
from vitprune.loading.outputs import stated_format
from vitprune.loading.student import with_student
from vitprune.loading.workloads import COMPARED_IMAGES, image_workload, tensor_workload
from vitprune.models import sources as models
from vitprune.models.source_model import check_same_outputs
from vitprune.pruning import metrics
from vitprune.pruning.families import has_family
from vitprune.pruning.layers import trace_calls
from vitprune.pruning.tasks.base import has_labels
from vitprune.report.wording import MAY_BE_SEEN
from vitprune.scale.torchrun import load_on_all_ranks
from vitprune.workload import Objects, Workload


def load(config: Config, progress: Progress = SILENT, given: Objects = Objects()) -> Workload:
    elsewhere = partial(_load, replace(config, storage=None, study_name=None), SILENT, Objects())
    return load_on_all_ranks(partial(_load, config, progress, given), elsewhere)


def _load(config: Config, progress: Progress, given: Objects) -> Workload:
    torch.manual_seed(config.seed)
    if config.data:
        check_data(config.data)
    if given.module is not None:
        given = replace(given, module=models.unwrapped(given.module))
    workload = _read(config, progress, given)
    if not trace_calls(workload.dense, workload.batch(1)):
        raise InputError(
            "The model runs no convolution and no linear layer, so there is nothing to compress."
        )
    if workload.layout:
        cause = "Its blocks are wired in a way that vitprune does not know. Choose another --model."
        check_same_outputs(
            workload.pruner.view(Plan()), workload.dense, workload.batch(COMPARED_IMAGES), cause
        )
    workload = _with_metric(workload, config, given)
    if workload.may_be_seen:
        progress.note(MAY_BE_SEEN)
    if config.fallback and (workload.card.task != "classify" or not isinstance(workload.card, ModelCard)):
        raise InputError(
            "--fallback goes by how sure a classifier of images is. Leave it out for this model."
        )
    return with_student(workload, config, progress) if config.student else workload


def _read(config: Config, progress: Progress, given: Objects) -> Workload:
    module = given.module
    # A subclass of a timm transformer is timm's own where only blocks can be cut.
    is_subclass = module is not None and has_family(module) and config.env == DEPTH_ENV
    if module is None or models.is_library_model(module) or is_subclass:
        name, source = open_model(config, module, progress)
        label_format = stated_format(config, source)
        splits = with_unlabelled(open_splits(config, progress, label_format, given.dataset), config, progress)
        return image_workload(name, source, splits, label_format, config, given, progress)
    label_format = stated_format(config, None)
    splits = with_unlabelled(open_splits(config, progress, label_format, given.dataset), config, progress)
    if given.transform or isinstance(splits.calibration[0].read(), Tensor):
        return tensor_workload(module, splits, label_format, config, given, progress)
    source = with_flags(
        models.adopt_custom(module, config.img_size, bool(config.mean and config.std)), config
    )
    return image_workload(type(module).__name__, source, splits, label_format, config, given, progress)


def _with_metric(workload: Workload, config: Config, given: Objects) -> Workload:
    task, is_labelled = workload.card.task, has_labels(workload.test.labels[0])
    if config.recipe == "paper" and task != "classify":
        raise InputError(f"--recipe paper trains a classifier. Leave it out for --task {task}.")
    if config.max_class_drop is not None and task != "classify":
        raise InputError(f"--max-class-drop limits a classifier's recall. Leave it out for --task {task}.")
    if config.metric == "top1":
        return replace(workload, metric_name=workload.task.metric_names[is_labelled])
    if not is_labelled or task != "classify":
        raise InputError("--metric needs labels and a classifier, and this run lacks them. Leave it out.")
    return replace(workload, metric=given.metric or metrics.METRICS[config.metric], metric_name=config.metric)
