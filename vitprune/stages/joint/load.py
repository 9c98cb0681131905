"""Load: a timm model with its images, or any module with its tensors."""

import copy
import hashlib
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from vitprune.core.card import Card, ModuleCard
from vitprune.core.config import Config
from vitprune.core.errors import InputError
from vitprune.core.plan import Plan
from vitprune.core.profile import Deployment
from vitprune.core.progress import Progress
from vitprune.core.result import ImageCounts
from vitprune.inputs.images import ImageSet
from vitprune.inputs.models import is_timm
from vitprune.inputs.tensors import TensorSet, read_tensor
from vitprune.pruning import metrics
from vitprune.pruning.cut import NO_SETTINGS
from vitprune.pruning.families import check_unpruned
from vitprune.pruning.families.widths import is_plain_vit
from vitprune.pruning.sizes import fingerprint
from vitprune.pruning.width.layers import mark_layers, trace_calls
from vitprune.stages.load import Inputs, Objects, given_splits, read_inputs

DIGESTED_INPUTS = CHECKED_INPUTS = 16


@dataclass(frozen=True)
class JointWorkload:
    """`images` is None for a model that is not timm's. Without a `metric`, the measure is top-1."""

    model_name: str
    data_name: str
    fingerprint: str
    inputs_digest: str
    dense: nn.Module
    card: Card
    deployment: Deployment
    calibration: ImageSet | TensorSet
    selection: ImageSet | TensorSet
    test: ImageSet | TensorSet
    counts: ImageCounts
    images: Inputs | None = None
    metric: metrics.Metric | None = None
    metric_name: str = "top1"

    @property
    def device(self) -> torch.device:
        return torch.device(self.deployment.device)

    @property
    def is_vit(self) -> bool:
        return self.images is not None and is_plain_vit(self.dense)

    def batch(self, count: int, plan: Plan = Plan()) -> Tensor:
        """Of calibration inputs, none of them twice."""
        inputs = self.calibration.at(plan.image_size)
        return inputs.batch(min(count, len(inputs))).to(self.device)


def load(
    config: Config, deployment: Deployment, progress: Progress, given: Objects = Objects()
) -> JointWorkload:
    if given.module is None or is_timm(given.module):
        workload = _from_timm(config, deployment, progress, given)
    else:
        workload = _from_module(given.module, config, deployment, progress, given)
    if config.varies_setting and not workload.is_vit:
        raise InputError(f"{NO_SETTINGS} Leave tokens and resolution out of --levers.")
    mark_layers(workload.dense)
    if not trace_calls(workload.dense, workload.batch(1)):
        raise InputError(
            "The model runs no convolution and no linear layer, so there is nothing to compress."
        )
    if config.metric == "top1":
        return replace(workload, metric_name="top1" if workload.test[0][1] >= 0 else "agreement")
    if workload.test[0][1] < 0:
        raise InputError("--metric needs labels, and the data has none. Leave it out.")
    return replace(workload, metric=given.metric or metrics.f1, metric_name=config.metric)


def _from_timm(config: Config, deployment: Deployment, progress: Progress, given: Objects) -> JointWorkload:
    inputs = read_inputs(config, deployment, progress, given, check_unpruned)
    is_vit = is_plain_vit(inputs.dense)
    return JointWorkload(
        inputs.model_name,
        inputs.data_name,
        inputs.fingerprint,
        inputs.inputs_digest,
        inputs.dense,
        replace(inputs.card, drops_dead_tokens=is_vit, is_stock=not is_vit),
        deployment,
        inputs.calibration,
        inputs.selection,
        inputs.test,
        inputs.counts,
        inputs,
    )


def _from_module(
    module: nn.Module, config: Config, deployment: Deployment, progress: Progress, given: Objects
) -> JointWorkload:
    if config.img_size or config.mean or config.std or config.crop_pct or config.class_map:
        raise InputError("img_size, mean, std, crop_pct and class_map are for timm's models. Leave them out.")
    splits = given_splits(config, progress, given)
    if transform := given.transform:
        splits = splits.mapped(lambda example: example.transformed(transform, 3))
    shape = tuple(read_tensor(splits.calibration[0]).shape)
    calibration, selection, test = (TensorSet(part, shape, splits.class_ids) for part in splits.parts)
    dense = copy.deepcopy(module).to(deployment.device).float().eval().requires_grad_(False)
    _check_untied(dense)
    _check_outputs(dense, calibration.batch(CHECKED_INPUTS).to(deployment.device), len(splits.class_ids))
    weights_id = fingerprint(dense)
    once, again = (selection.batch(DIGESTED_INPUTS).numpy().tobytes() for _ in range(2))
    digest = hashlib.sha256((weights_id + splits.digest).encode() + (once if once == again else b""))
    return JointWorkload(
        type(module).__name__,
        splits.name,
        weights_id,
        digest.hexdigest()[:16],
        dense,
        ModuleCard(type(module).__name__, shape, Plan(), splits.class_ids),
        deployment,
        calibration,
        selection,
        test,
        ImageCounts(len(calibration), len(selection), len(test), len(splits.skipped)),
    )


def _check_untied(model: nn.Module) -> None:
    names: dict[nn.Parameter, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if (first := names.setdefault(parameter, name)) != name:
            raise InputError(f"{first} and {name} are one tensor. Give each layer weights of its own.")


@torch.no_grad()
def _check_outputs(model: nn.Module, example: Tensor, classes: int) -> None:
    trace_calls(model, example)
    outputs = model(example)
    if not isinstance(outputs, Tensor) or outputs.ndim not in (1, 2) or len(outputs) != len(example):
        raise InputError("The model must return one tensor of logits, shaped (inputs, classes).")
    rows = outputs.reshape(len(outputs), -1)
    if 0 <= rows.min() <= rows.max() <= 1 and (
        rows.shape[1] == 1 or (rows.sum(dim=1) - 1).abs().max() < 1e-4
    ):
        raise InputError("The model seems to return probabilities. Leave out its last Sigmoid or Softmax.")
    if classes > max(outputs[0].numel(), 2):
        raise InputError(f"The data has {classes} classes, and the model gives {outputs[0].numel()} logits.")
