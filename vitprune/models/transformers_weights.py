"""A transformers model, read by that library from a repository, a state dict or an adapter."""

import re
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from vitprune.core.errors import InputError
from vitprune.models import heads
from vitprune.models.checkpoints import Weights, load_exactly, read_checkpoint, renamed
from vitprune.models.repository import Repository
from vitprune.models.source_model import ModelRequest, Note
from vitprune.models.transformers_module import model_class
from vitprune.models.transformers_to_timm import can_convert
from vitprune.models.weight_files import read_file

ADAPTER_CONFIG = "adapter_config.json"
# No output that vitprune reads depends on these.
UNREAD = re.compile(r"pooler\.dense|mask_token|position_ids|relative_position_index|num_batches_tracked")
IMAGE_MODEL = re.compile(r".*(Model|WithProjection|ForImageClassification.*)")


def read_config(repository: Repository) -> Any:
    name, revision = repository.location
    config = transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    stated = (config.architectures or ["Model"])[0]
    classifies = type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    if not ((classifies or can_convert(config)) and IMAGE_MODEL.fullmatch(stated)):
        raise InputError(
            f"--model {repository.name} is a {stated} of type {config.model_type}. "
            "vitprune takes image classifiers and their backbones."
        )
    return config


def read_pretrained(repository: Repository) -> Any:
    config = read_config(repository)
    return _loaded(_stated_class(config), repository, config)


def read_state_dict(repository: Repository, path: Path, request: ModelRequest, note: Note) -> Any:
    """The repository's architecture with the file's weights, under the key names of any version."""
    config = read_config(repository)
    with torch.device("meta"):
        backbone = transformers.AutoModel.from_config(config)
    tower = "vision_model." * hasattr(backbone, "vision_model")
    names = [name.removeprefix(tower) for name in backbone.state_dict() if name.startswith(tower)]
    inner = f"{backbone.base_model_prefix}.", "vision_model."
    weights = read_checkpoint(path, names, request.use_ema, note, inner).weights
    kind = _class_for(weights, config)
    with torch.device("meta"):
        blank = kind(config)
    if "Classification" in kind.__name__ and _has_pooler(weights) and not _has_pooler(blank.state_dict()):
        raise InputError(
            f"{path} has a pooler layer beside its head, and a {kind.__name__} has none. "
            "Pass your module itself to vitprune.compress."
        )
    with torch.device("meta"):
        head = heads.head_for(weights, blank, request.head_activation, note)
    if head is None:
        return _loaded(kind, None, config, weights, path)
    own = {
        name.removeprefix("classifier."): weights.pop(name)
        for name in list(weights)
        if name.startswith("classifier.")
    }
    load_exactly(head.to_empty(device="cpu"), own, path)
    model = _loaded(kind, None, config, weights, path, fresh="classifier.")
    model.classifier = head
    return model


def read_adapted(base: Repository, adapter: Repository) -> Any:
    """The base model with a PEFT adapter merged in, and with the head that the adapter saved."""
    try:
        from peft import PeftModel
    except ImportError as error:
        raise InputError(f"To merge the adapter {adapter.name}, run: pip install peft") from error
    stored = read_file(adapter.require("adapter_model.safetensors", "adapter_model.bin"))
    weights = renamed(stored, ((r"^base_model\.model\.", ""),))
    config = read_config(adapter if adapter.find("config.json") else base)
    saves_head = bool(heads.class_count(weights, "classifier"))
    kind = _class_for(weights, config) if saves_head else _stated_class(config)
    model = _loaded(kind, base, config, fresh="classifier." if saves_head else None)
    name, revision = adapter.location
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*missing adapter keys")
        try:
            return PeftModel.from_pretrained(model, name, revision=revision).merge_and_unload()
        except (UserWarning, ValueError) as error:
            raise InputError(
                f"peft cannot merge the adapter {adapter.name} into {base.name}: their layers differ. "
                "Call merge_and_unload() and save_pretrained() where you trained it."
            ) from error


def _has_pooler(weights: Weights) -> bool:
    return any("pooler.dense." in name for name in weights)


def _stated_class(config: Any) -> Any:
    if config.architectures:
        return model_class(config.architectures[0])
    return transformers.MODEL_MAPPING[type(config)]


def _class_for(weights: Weights, config: Any) -> Any:
    """The class that has the weights' head. The configuration gets that head's size."""
    classes = heads.class_count(weights, "classifier") or heads.class_count(weights, "cls_classifier")
    if not classes:
        stated = _stated_class(config)
        return transformers.MODEL_MAPPING[type(config)] if "Classification" in stated.__name__ else stated
    if classes != config.num_labels:
        config.num_labels = classes
    kinds: Any = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(config)]
    if not isinstance(kinds, tuple):
        return kinds
    is_distilled = any(name.startswith(("distillation_classifier", "classifier_distill")) for name in weights)
    return next(kind for kind in kinds if kind.__name__.endswith("WithTeacher") == is_distilled)


def _loaded(
    kind: Any,
    repository: Repository | None,
    config: Any,
    weights: Weights | None = None,
    path: Path | None = None,
    fresh: str | None = None,
) -> nn.Module:
    """Loads every weight but those under the prefix `fresh`, or fails."""
    name, revision = repository.location if repository else (None, None)
    model, report = kind.from_pretrained(
        name,
        revision=revision or "main",
        config=config,
        state_dict=weights,
        dtype=torch.float32,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    faults = {
        "missing": report["missing_keys"],
        "not in the model": [] if fresh else report["unexpected_keys"],
        "of another shape": [each[0] for each in report["mismatched_keys"]],
        "not finite": [key for key, each in model.named_parameters() if not each.isfinite().all()],
    }
    for fault, keys in faults.items():
        if keys := [key for key in keys if not (UNREAD.search(key) or (fresh and key.startswith(fresh)))]:
            raise InputError(
                f"The weights in {path or name} do not fit a {kind.__name__}: {len(keys)} {fault}, such as "
                f"{min(keys)}. Check --model. With a head of your own, give its state dict as --checkpoint."
            )
    return model
