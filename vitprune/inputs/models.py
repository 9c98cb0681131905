"""A dense model from whatever names it: a timm name, a Hub ID, a folder, a checkpoint or a module."""

import copy
import difflib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import timm
from timm.data import resolve_model_data_config
from timm.layers import to_2tuple
from torch import nn

from vitprune.core.card import Architecture, Preprocessing
from vitprune.core.errors import InputError
from vitprune.core.plan import grid_side
from vitprune.core.storage import read_object
from vitprune.inputs import huggingface, torchvision_vit
from vitprune.inputs.architecture import build, create, has_fixed_size, input_size, patch_grid_size
from vitprune.inputs.checkpoints import (
    Weights,
    class_count,
    load_exactly,
    read_weights,
    shows_image_size,
    trained_image_size,
)
from vitprune.inputs.repository import Repository, downloading_weights, find_repository

Check = Callable[[nn.Module], object]
Note = Callable[[str], None]


@dataclass(frozen=True)
class SourceModel:
    """A model on the CPU, in eval mode. `label_names` is empty where its source names no classes."""

    module: Any
    preprocessing: Preprocessing
    label_names: tuple[str, ...] = ()


@dataclass(frozen=True)
class ModelRequest:
    name: str
    checkpoint: Path | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    image_size: int | None = None
    use_ema: bool = False


def load_model(request: ModelRequest, check: Check, note: Note) -> SourceModel:
    """`check` refuses an unsupported timm architecture before its weights are fetched."""
    name, checkpoint = request.name, request.checkpoint
    if checkpoint is not None and not checkpoint.is_file():
        raise InputError(f"--checkpoint {checkpoint} is not a file. Check the path.")
    if name in torchvision_vit.HEADS:
        return _from_torchvision(request, note)
    repository = None if timm.is_model(name) else find_repository(name)
    if repository is None:
        _check_timm_name(name)
        return _from_timm(request, check, note)
    config = read_object(repository.require("config.json"))
    if "architecture" in config:
        return _from_timm(replace(request, name=repository.timm_name), check, note)
    huggingface.check_type(config, repository.name)
    try:
        return _from_transformers(repository, config, request, note)
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, ArithmeticError, AttributeError, RuntimeError) as error:
        raise InputError(f"--model {name} has an incomplete configuration or weights: {error!r}.") from error


def adopt(module: nn.Module, check: Check) -> SourceModel:
    """A copy of the caller's model, which stays as it is."""
    model = as_timm(module).cpu().float()
    check(model)
    if isinstance(module, torchvision_vit.Model):
        return SourceModel(model, torchvision_vit.preprocessing(input_size(model)))
    return _with_timm_config(model)


def is_timm(module: nn.Module) -> bool:
    """Or can be converted."""
    return type(module).__module__.startswith("timm.") or isinstance(module, torchvision_vit.Model)


def as_timm(module: nn.Module) -> nn.Module:
    """A copy in eval mode. A torchvision ViT is converted."""
    if not isinstance(module, torchvision_vit.Model):
        return copy.deepcopy(module).eval()
    heads = torchvision_vit.head_count(module)
    model = _loaded(
        *torchvision_vit.convert(module.state_dict(), heads, "The model"), {}, "the torchvision model"
    )
    return model.to(next(module.parameters()))


def resized(source: SourceModel, size: int) -> SourceModel:
    """A copy for square images of another size, with its position embedding resampled."""
    if input_size(source.module)[1:] == (size, size):
        return source
    if not has_fixed_size(source.module):
        return replace(source, preprocessing=source.preprocessing.at(size))
    if patch_grid_size(source.module):
        grid_side(size, source.module.patch_embed.patch_size[0], "--img-size")
    if not _can_resize(source.module):
        raise InputError(
            f"A {type(source.module).__name__} cannot be resized. Make it with img_size={size} instead."
        )
    module = copy.deepcopy(source.module)
    module.set_input_size((size, size))
    return replace(
        source, module=module, preprocessing=replace(source.preprocessing, input_size=input_size(module))
    )


def _can_resize(model: Any) -> bool:
    """A model without a position embedding would change its windows too, and so what it computes."""
    return hasattr(model, "pos_embed") and hasattr(model, "set_input_size")


def _check_timm_name(name: str) -> None:
    if not timm.is_model(name):
        close = difflib.get_close_matches(name, timm.list_models(), n=3)
        hint = (
            f"Did you mean {', '.join(close)}?"
            if close
            else "Give a timm name, hf-hub:OWNER/NAME or a folder."
        )
        raise InputError(f"--model {name} is unknown. {hint}")


def _from_timm(request: ModelRequest, check: Check, note: Note) -> SourceModel:
    name, arguments = request.name, dict(request.arguments)
    model = create(name, arguments)
    check(model)
    if request.image_size and has_fixed_size(model) and not _can_resize(model):
        arguments["img_size"] = request.image_size
    if request.checkpoint is None:
        return _with_timm_config(_download(name, arguments, model))
    weights = read_weights(request.checkpoint, request.use_ema, note, model)
    arguments["num_classes"] = class_count(weights, model)
    if "img_size" not in arguments and (size := trained_image_size(model, weights)):
        arguments["img_size"] = size
    model = create(name, arguments)
    load_exactly(model, weights, request.checkpoint)
    if not (request.image_size or "img_size" in arguments or shows_image_size(weights)):
        note(
            f"{request.checkpoint} does not show its image size, so {input_size(model)[-1]} is assumed. "
            "If it was trained at another, give --img-size."
        )
    return _with_timm_config(model)


def _from_torchvision(request: ModelRequest, note: Note) -> SourceModel:
    name, checkpoint = request.name, request.checkpoint
    stored = read_weights(checkpoint, request.use_ema, note) if checkpoint else torchvision_vit.download(name)
    architecture, weights = torchvision_vit.convert(stored, torchvision_vit.HEADS[name], checkpoint or name)
    model = _loaded(architecture, weights, request.arguments, checkpoint or name)
    return SourceModel(model, torchvision_vit.preprocessing(input_size(model), name))


def _loaded(
    architecture: Architecture, weights: Weights, arguments: Mapping[str, Any], source: object
) -> Any:
    model = build(replace(architecture, arguments=architecture.arguments | dict(arguments)))
    load_exactly(model, weights, source)
    return model


def _download(name: str, arguments: dict[str, Any], blank: Any) -> Any:
    # Asked for another class count, timm would put a random head in place of the trained one.
    if arguments.get("num_classes") not in (None, 0, blank.pretrained_cfg.get("num_classes")):
        arguments = arguments | {"num_classes": 0}
    with downloading_weights(name, "the connection and --model-kwargs"):
        return timm.create_model(name, pretrained=True, **arguments).eval()


def _with_timm_config(model: Any) -> SourceModel:
    config = resolve_model_data_config(model)
    # timm's data config knows neither an overridden image size nor an overridden channel count.
    size = input_size(model)
    mean, std = (tuple(config[key])[: size[0]] for key in ("mean", "std"))
    preprocessing = Preprocessing(
        size, mean, std, config["crop_pct"], config["crop_mode"], config["interpolation"]
    )
    names = getattr(model, "pretrained_cfg", {}).get("label_names") or ()
    return SourceModel(model, preprocessing, tuple(names) if len(names) == model.num_classes else ())


def _from_transformers(
    repository: Repository, config: dict[str, Any], request: ModelRequest, note: Note
) -> SourceModel:
    path = request.checkpoint or repository.require("model.safetensors", "pytorch_model.bin")
    weights = huggingface.convert_weights(read_weights(path, request.use_ema, note), note)
    processor = repository.find("preprocessor_config.json")
    if processor is None:
        note(f"{repository.name} has no preprocessor_config.json. Unless given, --mean and --std are 0.5.")
    preprocessing = huggingface.convert_preprocessing(config, read_object(processor) if processor else {})
    (_, height, width), patch = preprocessing.input_size, to_2tuple(config["patch_size"])
    huggingface.fit_positions(weights, (height // patch[0], width // patch[1]))
    architecture = huggingface.convert_config(config, (height, width), class_count(weights))
    model = _loaded(architecture, weights, request.arguments, request.checkpoint or repository.name)
    return SourceModel(model, preprocessing, huggingface.label_names(config, class_count(weights)))
