"""A dense model from whatever names it: a timm name, a Hub ID, a folder, a checkpoint or a module."""

import copy
import difflib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import timm
from timm.data import resolve_model_data_config
from timm.layers import to_2tuple
from torch import nn

from vitprune.core.card import Preprocessing
from vitprune.core.errors import DownloadError, InputError, first_line
from vitprune.core.plan import grid_side
from vitprune.core.storage import read_object
from vitprune.inputs import huggingface
from vitprune.inputs.architecture import build, input_size
from vitprune.inputs.checkpoints import class_count, load_exactly, read_weights, trained_image_size
from vitprune.inputs.repository import Repository, find_repository


@dataclass(frozen=True)
class SourceModel:
    """A model on the CPU, in eval mode. `label_names` is empty where its source names no classes."""

    module: Any
    preprocessing: Preprocessing
    label_names: tuple[str, ...] = ()


def load_model(
    name: str,
    checkpoint: Path | None,
    arguments: Mapping[str, Any],
    check: Callable[[nn.Module], object],
    note: Callable[[str], None],
) -> SourceModel:
    """`check` refuses an unsupported timm architecture before its weights are fetched."""
    if checkpoint is not None and not checkpoint.is_file():
        raise InputError(f"--checkpoint {checkpoint} is not a file. Check the path.")
    repository = None if timm.is_model(name) else find_repository(name)
    if repository is None:
        _check_timm_name(name)
        return _from_timm(name, checkpoint, dict(arguments), check)
    config = read_object(repository.require("config.json"))
    if "architecture" in config:
        return _from_timm(repository.timm_name, checkpoint, dict(arguments), check)
    huggingface.check_type(config, repository.name)
    try:
        return _from_transformers(repository, config, checkpoint, arguments, note)
    except (KeyError, TypeError, IndexError) as error:
        raise InputError(f"--model {name} has an incomplete configuration or weights: {error!r}.") from error


def adopt(module: nn.Module) -> SourceModel:
    """A copy of the caller's model, which stays as it is."""
    return _with_timm_config(copy.deepcopy(module).cpu().float().eval())


def resized(source: SourceModel, size: int) -> SourceModel:
    """A copy for square images of another size, with its position embedding resampled."""
    grid_side(size, source.module.patch_embed.patch_size[0], "--img-size")
    module = copy.deepcopy(source.module)
    module.set_input_size((size, size))
    return replace(
        source, module=module, preprocessing=replace(source.preprocessing, input_size=input_size(module))
    )


def _check_timm_name(name: str) -> None:
    if not timm.is_model(name):
        close = difflib.get_close_matches(name, timm.list_models(), n=3)
        hint = (
            f"Did you mean {', '.join(close)}?"
            if close
            else "Give a timm name, hf-hub:OWNER/NAME or a folder."
        )
        raise InputError(f"--model {name} is unknown. {hint}")


def _from_timm(
    name: str, checkpoint: Path | None, arguments: dict[str, Any], check: Callable[[nn.Module], object]
) -> SourceModel:
    model = _create(name, arguments)
    check(model)
    if checkpoint is None:
        return _with_timm_config(_download(name, arguments, model))
    weights = read_weights(checkpoint)
    arguments["num_classes"] = class_count(weights)
    if "img_size" not in arguments and (size := trained_image_size(model, weights)):
        arguments["img_size"] = size
    model = _create(name, arguments)
    load_exactly(model, weights, checkpoint)
    return _with_timm_config(model)


def _create(name: str, arguments: dict[str, Any]) -> Any:
    try:
        return timm.create_model(name, pretrained=False, **arguments).eval()
    except (TypeError, ValueError, AssertionError, RuntimeError, KeyError) as error:
        raise InputError(
            f"timm cannot build --model {name}: {first_line(error)}. Check it and --model-kwargs."
        ) from error


def _download(name: str, arguments: dict[str, Any], blank: Any) -> Any:
    # Asked for another class count, timm would put a random head in place of the trained one.
    if arguments.get("num_classes") not in (None, 0, blank.pretrained_cfg.get("num_classes")):
        arguments = arguments | {"num_classes": 0}
    try:
        return timm.create_model(name, pretrained=True, **arguments).eval()
    # timm passes on whatever the Hub client or the loader raised.
    except Exception as error:
        raise DownloadError(
            f"The pretrained weights of --model {name} cannot be loaded ({first_line(error)}). "
            "Check the connection and --model-kwargs, or give the weights as --checkpoint."
        ) from error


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
    repository: Repository,
    config: dict[str, Any],
    checkpoint: Path | None,
    arguments: Mapping[str, Any],
    note: Callable[[str], None],
) -> SourceModel:
    path = checkpoint or repository.require("model.safetensors", "pytorch_model.bin")
    weights = huggingface.convert_weights(read_weights(path), note)
    processor = repository.find("preprocessor_config.json")
    if processor is None:
        note(f"{repository.name} has no preprocessor_config.json. Unless given, --mean and --std are 0.5.")
    preprocessing = huggingface.convert_preprocessing(config, read_object(processor) if processor else {})
    (_, height, width), patch = preprocessing.input_size, to_2tuple(config["patch_size"])
    huggingface.fit_positions(weights, (height // patch[0], width // patch[1]))
    architecture = huggingface.convert_config(config, (height, width), class_count(weights))
    model = build(replace(architecture, arguments=architecture.arguments | dict(arguments)))
    load_exactly(model, weights, checkpoint or repository.name)
    return SourceModel(model, preprocessing, huggingface.label_names(config, class_count(weights)))
