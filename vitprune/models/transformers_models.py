"""Models of the transformers library, with their processors, labels and tasks."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from timm.layers import to_2tuple

from vitprune.core.card import Architecture, Preprocessing, TaskName
from vitprune.core.errors import DownloadError, InputError, first_line
from vitprune.core.plan import grid_side
from vitprune.core.storage import read_object
from vitprune.models import timm_models, transformers_to_timm
from vitprune.models import transformers_weights as weights
from vitprune.models.modules import plain_copy
from vitprune.models.processors import read_processor
from vitprune.models.repository import Repository, find_repository
from vitprune.models.source_model import ALL_ASSUMED, ModelRequest, Note, SourceModel
from vitprune.models.transformers_module import TransformersModule, quiet

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")
PROBLEM_TYPES: dict[str | None, TaskName] = {
    "single_label_classification": "classify",
    "multi_label_classification": "multi-label",
    "regression": "regression",
}
USUAL_SIDE = 224


def load(repository: Repository, request: ModelRequest, note: Note) -> SourceModel:
    """`--checkpoint` may be a state dict, a Trainer's checkpoint folder or an adapter."""
    checkpoint = request.checkpoint
    # The folder's configuration has the labels and the task.
    if checkpoint and (
        checkpoint.stem == "adapter_model"
        or (checkpoint.name in WEIGHTS_FILES and checkpoint.with_name("config.json").is_file())
    ):
        checkpoint = checkpoint.parent
    trained = Repository(str(checkpoint), is_local=True) if checkpoint and checkpoint.is_dir() else repository
    try:
        with quiet():
            if checkpoint and trained is repository:
                model = weights.read_state_dict(repository, checkpoint, request, note)
            elif adapter := trained.find(weights.ADAPTER_CONFIG):
                repository = _base_of(adapter) if trained is repository else repository
                model = weights.read_adapted(repository, trained)
                note(f"The adapter {trained.name} is merged into {repository.name}.")
            else:
                model = weights.read_pretrained(trained)
            return _as_source(model.eval(), [trained, *_parents(trained), repository], request, note)
    except InputError:
        raise
    # The library passes on whatever a damaged configuration or weights file raises.
    except Exception as error:
        raise InputError(f"transformers cannot read {trained.name}: {first_line(error)}.") from error


def adopt(module: Any, request: ModelRequest, note: Note) -> SourceModel:
    """A copy of the caller's model, with the processor of the repository that it was loaded from."""
    repositories = []
    with suppress(InputError):
        if module.name_or_path and (repository := find_repository(module.name_or_path)):
            repositories = [repository] if repository.exists() else []
    with quiet():
        return _as_source(plain_copy(module).cpu().float(), repositories, request, note)


def with_classes(stock: Architecture, classes: int) -> Architecture:
    """The classifier of the same backbone, with so many outputs."""
    config = transformers.CONFIG_MAPPING[stock.arguments["model_type"]]
    kinds: Any = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[config]
    kind = kinds[0] if isinstance(kinds, tuple) else kinds
    labels = {"id2label": {str(index): f"LABEL_{index}" for index in range(classes)}, "label2id": None}
    return Architecture(kind.__name__, stock.arguments | labels, library="transformers")


def _base_of(adapter: Path) -> Repository:
    name = read_object(adapter).get("base_model_name_or_path")
    with suppress(InputError):
        if name and (base := find_repository(name)):
            return base
    raise InputError(
        f"The base model of the adapter {adapter.parent}, {name}, is not here. To merge the two, "
        "give the base as --model and the adapter's folder as --checkpoint."
    )


def _parents(repository: Repository) -> list[Repository]:
    """A Trainer's output folder may hold the processor that its checkpoints lack."""
    is_checkpoint = repository.is_local and Path(repository.name).absolute().name.startswith("checkpoint-")
    return [Repository(os.path.normpath(f"{repository.name}/.."), is_local=True)] if is_checkpoint else []


def _as_source(
    model: Any, repositories: Sequence[Repository], request: ModelRequest, note: Note
) -> SourceModel:
    config = model.config
    if hasattr(model, "timm_model"):
        return _from_timm_wrapper(model.timm_model, config)
    preprocessing, assumed = _preprocessing(
        getattr(config, "vision_config", config), repositories, request, note
    )
    preprocessing = preprocessing.at(request.image_size)
    classifies = "Classification" in type(model).__name__ or hasattr(model, "classifier")
    names = tuple(str(config.id2label[index]) for index in sorted(config.id2label)) if classifies else ()
    stock = original = None
    if transformers_to_timm.can_convert(config):
        if request.image_size:
            patch_size = transformers_to_timm.tower_of(model).config.patch_size
            grid_side(request.image_size, to_2tuple(patch_size)[0], "--img-size")
        module = transformers_to_timm.convert(model, preprocessing.input_size[1:], request.arguments)
        original = partial(transformers_to_timm.source_outputs, model)
    elif request.arguments:
        raise InputError(
            f"--model-kwargs are timm's, and a {type(model).__name__} takes none. Leave them out."
        )
    else:
        module = TransformersModule(model)
        arguments = json.loads(config.to_json_string(use_diff=False))
        arguments = {key: value for key, value in arguments.items() if not key.startswith("_")}
        stock = Architecture(type(model).__name__, arguments, library="transformers")
    return SourceModel(
        module=module,
        preprocessing=preprocessing,
        label_names=names,
        has_head=classifies or hasattr(model, "visual_projection"),
        stock=stock,
        task=_task(config, classifies),
        original=original,
        assumed=assumed,
        floors_crop=True,
    )


def _from_timm_wrapper(module: Any, config: Any) -> SourceModel:
    """Its processor follows timm's configuration too."""
    module.pretrained_cfg = module.pretrained_cfg | (getattr(config, "pretrained_cfg", None) or {})
    source = timm_models.as_source(module, assumed=frozenset())
    names = tuple(str(config.id2label[index]) for index in sorted(config.id2label))
    return replace(source, label_names=names if source.has_head else (), task=_task(config, source.has_head))


def _task(config: Any, classifies: bool) -> TaskName | None:
    if not classifies:
        return "embeddings" if config.model_type.startswith(("clip", "siglip")) else None
    task = PROBLEM_TYPES.get(config.problem_type)
    # One label that is present or absent is two classes.
    return "classify" if task == "multi-label" and config.num_labels == 1 else task


def _preprocessing(
    config: Any, repositories: Sequence[Repository], request: ModelRequest, note: Note
) -> tuple[Preprocessing, frozenset[str]]:
    """That of the first repository that has a processor, and the parts of it that are assumed."""
    channels = getattr(config, "num_channels", 3)
    size: Any = (channels, *to_2tuple(getattr(config, "image_size", None) or USUAL_SIDE))
    holder = next((each for each in repositories if any(map(each.find, PROCESSOR_FILES))), None)
    if holder is None:
        for repository in repositories if request.needs_processor else ():
            if not repository.is_known_to_lack(PROCESSOR_FILES[0]):
                raise DownloadError(
                    f"The Hugging Face Hub cannot be reached, and the cache has no {PROCESSOR_FILES[0]} of "
                    f"{repository.name}. Try again, or give --mean and --std."
                )
        note(f"{request.name} has no {PROCESSOR_FILES[0]}. Unless given, --mean and --std are 0.5.")
        halves = (0.5,) * channels
        return Preprocessing(size, halves, halves, 1.0, "squash", "bilinear"), ALL_ASSUMED
    name, revision = holder.location
    processor = transformers.AutoImageProcessor.from_pretrained(
        name, revision=revision, trust_remote_code=False
    )
    preprocessing, is_exact = read_processor(processor, size)
    if is_exact:
        return preprocessing, frozenset()
    note(f"The processor of {holder.name} is no plain resize and centre crop. The nearest is taken.")
    return preprocessing, ALL_ASSUMED - {"normalisation", "colours"}
