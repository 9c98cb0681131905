"""The functions that `import vitprune` offers."""

import copy
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from vitprune.core.config import Config, split_names
from vitprune.core.errors import InputError, first_line
from vitprune.core.plan import Plan
from vitprune.core.progress import SILENT, Progress
from vitprune.core.result import Result
from vitprune.inputs.images import Transform, resize
from vitprune.inputs.models import as_timm
from vitprune.pruning.cut import Surgeon
from vitprune.pruning.families import adapt, supported
from vitprune.pruning.metrics import Metric
from vitprune.pruning.repair import fit_stand_ins, repair_plan
from vitprune.pruning.unfused import fuse_pairs, unfuse
from vitprune.stages.saved import read_model

PathLike = str | os.PathLike[str]
NAME_LISTS = ("levers", "compare")


def compress(
    model: nn.Module | PathLike,
    data: Dataset[Any] | PathLike,
    *,
    transform: Transform | None = None,
    metric: str | Metric = "top1",
    progress: Progress = SILENT,
    **options: Any,
) -> Result:
    """Searches, prunes, finetunes and verifies, and writes a run folder, which `result.folder` names.

    `model` is a timm or torchvision model, which is left as it is, or anything that `--model` takes.
    `data` is a folder, a manifest, or a Dataset of (image, class index) whose images are PIL images or
    preprocessed tensors. `transform` takes the place of the model's preprocessing, from an RGB image to a
    tensor. `options` are the flags of `vitprune run`, such as `speedup=1.5` or `batch_size=1`.

    With `env="JointCompress-v0"`, `model` may be any traceable module that gives logits, with a Dataset of
    float tensors. `metric` may then be "f1", or a function from the labels and the probabilities of all
    classes, as NumPy arrays, to a number from 0 to 1.

    Bad input raises `InputError`. A missed target does not raise: check `result.target_met`.
    """
    from vitprune import pipeline

    options |= {name: split_names(options[name]) for name in NAME_LISTS if isinstance(options.get(name), str)}
    module = dataset = None
    if isinstance(model, str | os.PathLike):
        options["model"] = os.fspath(model)
    elif isinstance(model, nn.Module):
        module, options["in_memory_model"] = model, True
    else:
        raise InputError(f"The model must be a name, a path or an nn.Module, not a {type(model).__name__}.")
    if transform is not None and not callable(transform):
        raise InputError(f"transform must be a function from an image to a tensor, not {transform!r}.")
    options["in_memory_transform"] = transform is not None
    if isinstance(data, str | os.PathLike):
        options["data"] = data
    elif data is None:
        raise InputError("The data must be a path or a Dataset, not None.")
    else:
        dataset, options["in_memory_data"] = data, True
    if not (callable(metric) or metric in ("top1", "f1")):
        raise InputError(f'metric must be "top1", "f1" or a function, not {metric!r}.')
    given = pipeline.Objects(module, dataset, transform, metric if callable(metric) else None)
    return pipeline.run(
        Config.of(options | {"metric": "custom" if given.metric else metric}), progress, given
    )


def load(run: PathLike, dense: nn.Module | None = None) -> nn.Module:
    """The model that a run delivered, on the CPU, in float32 and in eval mode.

    A model that is not timm's needs `dense`: one like the original, with any weights, which is left as it is.
    """
    return read_model(Path(run), dense)


@torch.no_grad()
def apply(dense: nn.Module, plan: Plan, images: Tensor | None = None, *, fuse: bool = True) -> nn.Module:
    """A copy of a timm or torchvision model with the plan cut and fused, in eval mode. No token is dropped.

    Given `images`, a few hundred preprocessed for the dense model, the copy is repaired in closed form.
    Without them the identity replaces each removed GELU, and the model needs finetuning to be of use.
    With `fuse=False`, such an FFN keeps both its layers, until `vitprune.fuse` joins them.
    """
    if not isinstance(plan, Plan):
        raise InputError(
            f"plan must be a vitprune.Plan, such as Plan(gelu=(2,)), not a {type(plan).__name__}."
        )
    if not isinstance(dense, nn.Module):
        raise InputError(f"The model must be an nn.Module, not a {type(dense).__name__}.")
    model = supported(as_timm(dense))
    if plan == Plan():
        return model
    surgeon = Surgeon(model)
    pruned = (
        surgeon.cut(plan, surgeon.identity_stand_ins())
        if images is None
        else _repaired(surgeon, plan, images)
    )
    if not fuse:
        unfuse(pruned, surgeon, plan)
    return pruned.eval()


def fuse(model: nn.Module) -> nn.Module:
    """A copy of a model from `apply(..., fuse=False)`, or of one that holds it, with the same outputs.

    Each FFN without a GELU becomes one linear layer, which is where its time is saved.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be an nn.Module, not a {type(model).__name__}.")
    fused = copy.deepcopy(model)
    fuse_pairs(fused)
    return fused.eval()


def _repaired(surgeon: Surgeon, plan: Plan, images: Tensor) -> nn.Module:
    plan.check_fits(len(surgeon.blocks))
    tokens = _embed(surgeon.dense, images)
    pruned = surgeon.cut(plan, fit_stand_ins(surgeon, tokens))
    resized = _embed(pruned, resize(images, [plan.image_size] * 2)) if plan.image_size else None
    repair_plan(pruned, surgeon, plan, tokens, resized)
    return pruned


def _embed(model: nn.Module, images: Tensor) -> Tensor:
    if not (torch.is_tensor(images) and images.ndim == 4 and images.is_floating_point() and len(images)):
        raise InputError("images must be a float tensor of shape (images, channels, height, width).")
    try:
        return adapt(model).embed(images.to(next(model.parameters())))
    except (AssertionError, RuntimeError) as error:
        raise InputError(
            f"The model does not take images of shape {tuple(images.shape)}: {first_line(error)}."
        ) from error
