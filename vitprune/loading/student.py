"""The pretrained model of `--student`, made to take the user's inputs and to give the user's outputs."""

from contextlib import suppress
from dataclasses import replace

import torch
from huggingface_hub import metadata_load
from torch import nn

from vitprune.core.card import Architecture, ModelCard, Preprocessing, StudentSource
from vitprune.core.config import Config
from vitprune.core.digest import digest
from vitprune.core.errors import InputError
from vitprune.core.plan import Plan
from vitprune.core.progress import Progress
from vitprune.loading.model import check_prunable
from vitprune.models import architecture
from vitprune.models import sources as models
from vitprune.models.repository import find_repository
from vitprune.models.source_model import ModelRequest, SourceModel
from vitprune.models.timm_models import resized
from vitprune.pruning.families import has_family
from vitprune.pruning.layers import mark_layers, marked, trace_calls
from vitprune.pruning.pruner import Pruner
from vitprune.pruning.sizes import describe_layout, fingerprint
from vitprune.workload import Workload


def with_student(teacher: Workload, config: Config, progress: Progress) -> Workload:
    """Returns the workload whose plans change the student. Its head is yet to be fitted to the teacher."""
    name, shape = config.student or "", teacher.card.input_shape
    if teacher.is_backbone or len(shape) != 3:
        raise InputError("--student is for a model from images to one row of outputs each. Leave it out.")
    try:
        source = _load(name, teacher, replace(config, student=None), progress)
        card = _card(teacher, architecture.describe(source.module, source.stock, shape), name, source)
    except InputError as error:
        raise type(error)(f"--student {name}: " + str(error).replace("--model", "--student")) from error
    _fold_normalisation(source, card.preprocessing)
    weights = fingerprint(source.module).encode()
    model = source.module.to(teacher.pruner.device).requires_grad_(False)
    pruner = Pruner(model, card.drops_dead_tokens, teacher.task, shape)
    student = replace(
        teacher,
        model_name=f"{name}, distilled from {teacher.model_name}",
        fingerprint=digest(teacher.fingerprint.encode() + weights),
        pruner=pruner,
        card=card,
        layout=describe_layout(pruner, shape) if pruner.blocks else None,
        teacher=teacher,
    )
    if not (student.takes_size(min(shape[1:])) and isinstance(student.heads[0], nn.Linear)):
        raise InputError(
            f"--student {name} must be of the ViT family, or a CNN with global pooling and a linear head."
        )
    return student


def _load(name: str, teacher: Workload, config: Config, progress: Progress) -> SourceModel:
    channels, *sides = teacher.card.input_shape
    request = ModelRequest(name, arguments={} if channels == 3 else {"in_chans": channels})
    source = models.load_model(request, lambda model: check_prunable(model, name, config), progress.note)
    check_prunable(source.module, name, config)
    # A new head's weights are random, and a resumed run must get the same ones.
    torch.manual_seed(config.seed)
    source = models.with_new_head(resized(source, min(sides)), teacher.dense(teacher.batch(1)).numel())
    # This shows that it runs on the user's own shape.
    replace(source, preprocessing=replace(source.preprocessing, input_size=(channels, *sides))).output_size()  # type: ignore[arg-type]
    return source


def _card(teacher: Workload, described: Architecture, name: str, source: SourceModel) -> ModelCard:
    """Returns the user's card with the student's architecture. Ready tensors become a transform of theirs."""
    given, is_transformer = teacher.card, has_family(source.module)
    if not isinstance(given, ModelCard):
        size = Preprocessing(given.input_shape, (), ())  # type: ignore[arg-type]
        given = ModelCard(described, Plan(), False, size, given.class_ids, given.class_ids, given.task, True)
    return replace(
        given,
        architecture=described,
        drops_dead_tokens=is_transformer,
        is_stock=not is_transformer,
        resizes_inside=True,
        student=StudentSource(name, _licence(name, source)),
    )


def _licence(name: str, source: SourceModel) -> str | None:
    stated = getattr(source.module, "pretrained_cfg", {}).get("license")
    if not stated and (repository := find_repository(name)) and (readme := repository.find("README.md")):
        # The file is free text, with or without a header that parses.
        with suppress(Exception):
            stated = (metadata_load(readme) or {})["license"]
    return str(stated) if stated else None


@torch.no_grad()
def _fold_normalisation(source: SourceModel, given: Preprocessing) -> None:
    """Rewrites the student's first layer for images that are normalised as the user's model takes them.

    A layer without a bias loses the shift, which a BatchNorm's new statistics or the finetuning make up for.
    """
    if not given.mean:
        return
    mark_layers(source.module)
    first = marked(source.module)[next(iter(trace_calls(source.module, torch.zeros(1, *given.input_size))))]
    own = source.preprocessing
    order = list(range(len(given.mean)))[:: 1 if bool(given.bgr) == bool(own.bgr) else -1]
    mean, std, own_mean, own_std = (
        torch.tensor(each)[:, None, None] for each in (given.mean, given.std, own.mean, own.std)
    )
    weight = (first.weight / own_std)[:, order]
    if first.bias is not None:
        first.bias += (weight * (mean - own_mean[order])).sum(dim=(1, 2, 3))
    first.weight.copy_(weight * std)
