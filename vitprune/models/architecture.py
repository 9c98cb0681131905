"""The conversion between a model and the JSON that rebuilds it."""

import itertools
import json
import math
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import timm
import torch
import torchvision
from timm.layers import to_2tuple
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.overrides import TorchFunctionMode

from vitprune.core.card import Architecture
from vitprune.core.errors import InputError, first_line
from vitprune.core.limits import MAX_PARAMETERS, check_depth
from vitprune.models import heads
from vitprune.models.arguments import check_arguments

# With every size overridden, this entry point builds any plain ViT.
PLAIN_VIT = "vit_base_patch16_224"
# The operators that timm draws its truncated normal weights with.
INITIALISERS = {getattr(torch.Tensor, each) for each in ("uniform_", "erfinv_", "mul_", "add_", "clamp_")}


def build(architecture: Architecture) -> Any:
    """The model, with fresh weights."""
    _check(architecture)
    model = create(architecture)
    for module in model.modules():
        if architecture.norm_eps is not None and isinstance(module, nn.LayerNorm):
            module.eps = architecture.norm_eps
    return model


def build_on_meta(architecture: Architecture, most_modules: int) -> Any:
    """The model on the meta device, where it takes no memory."""
    _check(architecture)
    registered = itertools.count(1)

    def count(*_: object) -> None:
        if next(registered) > most_modules:
            raise InputError(f"it has over {most_modules:,} layers")

    try:
        with register_module_module_registration_hook(count):
            return _construct_on_meta(architecture)
    # An argument of the wrong kind can fail anywhere in a model's constructor.
    except Exception as error:
        raise InputError(
            f"{architecture.library} cannot build {architecture.name}: {first_line(error)}."
        ) from error


def create(architecture: Architecture) -> Any:
    """The model with its library's epsilons. One past the limits is refused before it takes any memory."""
    name, arguments = architecture.name, architecture.arguments
    depths = arguments.get("depths") or [arguments.get("depth")]
    if isinstance(depths, list | tuple) and all(isinstance(each, int) for each in depths):
        check_depth(sum(depths), f"The model {name}")
    parameters = 0
    with suppress(Exception):
        parameters = sum(each.numel() for each in _construct_on_meta(architecture).parameters())
    if parameters > MAX_PARAMETERS:
        raise InputError(
            f"The model {name} has {parameters:,} parameters, and vitprune takes {MAX_PARAMETERS:,} at most. "
            "Check --model-kwargs."
        )
    try:
        return _construct(architecture).eval()
    # An argument of the wrong kind can fail anywhere in a model's constructor.
    except Exception as error:
        given = f" with {arguments}" if architecture.library != "transformers" else ""
        raise InputError(
            f"{architecture.library} cannot build {name}{given}: {first_line(error)}. "
            "Check --model and --model-kwargs."
        ) from error


@torch.no_grad()
def describe(model: Any, stock: Architecture | None = None, shape: tuple[int, ...] = ()) -> Architecture:
    """An architecture that is proven to rebuild `model`, which must be on the CPU and in eval mode.

    A model that is not timm's needs its `stock` architecture, and the `shape` of its images.
    """
    images = torch.randn(2, *(shape or input_size(model)), generator=torch.Generator().manual_seed(0))
    expected = model(images)

    def rebuilds(architecture: Architecture) -> bool:
        rebuilt = build(architecture)
        rebuilt.load_state_dict(model.state_dict())
        return torch.allclose(rebuilt(images), expected, atol=1e-5)

    with suppress(AttributeError):
        for architecture in [stock] if stock else _candidates(model):
            with suppress(InputError, RuntimeError):
                if rebuilds(architecture):
                    return architecture
            with suppress(InputError, RuntimeError):
                if rebuilds(with_head := replace(architecture, head=heads.describe_head(model))):
                    return with_head
    raise InputError(
        f"{stock.library if stock else 'timm'} cannot rebuild this model from JSON arguments, so it "
        "could not be loaded again after pruning. Replace none of its layers but the head, or wrap it in "
        "your own module."
    )


def input_size(model: Any) -> tuple[int, int, int]:
    """A model that takes any size gives the one that it was pretrained at."""
    config, arguments = getattr(model, "pretrained_cfg", {}), timm.models.get_model_args(model) or {}
    if size := patch_grid_size(model):
        return model.in_chans, *size
    if "input_size" not in config:
        raise InputError("This model does not show its image size. Make it with timm.create_model.")
    channels, *size = config["input_size"]
    return arguments.get("in_chans", channels), *to_2tuple(arguments.get("img_size", size))


def patch_grid_size(model: Any) -> tuple[int, int] | None:
    return getattr(getattr(model, "patch_embed", None), "img_size", None)


def has_fixed_size(model: Any) -> bool:
    return bool(patch_grid_size(model) or getattr(model, "pretrained_cfg", {}).get("fixed_input_size"))


def mlp_ratio(hidden: int, width: int) -> float:
    """timm rounds `width * ratio` down, so a quotient that is one ulp too small would lose a channel."""
    ratio = hidden / width
    return ratio if int(width * ratio) == hidden else math.nextafter(ratio, math.inf)


def _check(architecture: Architecture) -> None:
    if architecture.library == "timm" and not timm.is_model(architecture.name):
        raise InputError(f"timm {timm.__version__} has no model {architecture.name}. Upgrade timm.")
    check_arguments(architecture)


class _RangesOnCpu(TorchFunctionMode):
    """torchvision's RegNet reads its widths from a range, and a tensor on the meta device has no values."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        placed = {"device": "cpu"} if function in (torch.arange, torch.tensor) else {}
        return function(*args, **(kwargs or {}) | placed)


class _NoInitialisation(TorchFunctionMode):
    """Skips the drawing of weights, which on the meta device takes longer than it does for real."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_skipped = function in INITIALISERS and args[0].is_meta
        return args[0] if is_skipped else function(*args, **(kwargs or {}))


def _construct_on_meta(architecture: Architecture) -> Any:
    is_regnet = architecture.library == "torchvision" and architecture.name.startswith("regnet")
    with torch.device("meta"), _NoInitialisation(), _RangesOnCpu() if is_regnet else nullcontext():
        return _construct(architecture)


def _construct(architecture: Architecture) -> Any:
    name, arguments = architecture.name, architecture.arguments
    if architecture.library == "transformers":
        from vitprune.models.transformers_module import TransformersModule

        model: Any = TransformersModule.from_config(name, arguments)
    elif architecture.library == "torchvision":
        model = torchvision.models.get_model(name, weights=None, **arguments)
    else:
        model = timm.create_model(name, pretrained=False, **arguments)
    if architecture.pooling:
        heads.pool_token_and_mean(model)
    if architecture.head:
        model.set_submodule(architecture.head.name, heads.build_head(architecture.head))
    return model


def _candidates(model: Any) -> Iterator[Architecture]:
    norms = [module.eps for module in model.modules() if isinstance(module, nn.LayerNorm)]
    norm_eps = norms[0] if len(set(norms)) == 1 else None
    sizes: dict[str, Any] = {"img_size": list(size)} if (size := patch_grid_size(model)) else {}
    sizes["num_classes"] = heads.class_count(model.state_dict(), heads.classifier_name(model))
    pooling: Any = "token+avg" if heads.pools_token_and_mean(model) else None
    if name := getattr(model, "pretrained_cfg", {}).get("architecture"):
        yield Architecture(
            name, _json_only(timm.models.get_model_args(model)) | sizes, norm_eps, pooling=pooling
        )
    yield Architecture(PLAIN_VIT, _read_arguments(model) | sizes, norm_eps)


def _read_arguments(model: Any) -> dict[str, Any]:
    """For a model that was made by calling its class, and so has no record of its arguments."""
    block = model.blocks[0]
    return {
        "patch_size": list(model.patch_embed.patch_size),
        "in_chans": model.in_chans,
        "global_pool": model.global_pool,
        "embed_dim": model.embed_dim,
        "depth": len(model.blocks),
        "num_heads": block.attn.num_heads,
        "mlp_ratio": mlp_ratio(block.mlp.fc1.out_features, model.embed_dim),
        "qkv_bias": block.attn.qkv.bias is not None,
        "qk_norm": not isinstance(block.attn.q_norm, nn.Identity),
        "proj_bias": block.attn.proj.bias is not None,
        "init_values": 0 if isinstance(block.ls1, nn.Identity) else 1.0,
        "class_token": model.has_class_token,
        "no_embed_class": model.no_embed_class,
        "reg_tokens": model.num_reg_tokens,
        "pre_norm": not isinstance(model.norm_pre, nn.Identity),
        "fc_norm": not isinstance(model.fc_norm, nn.Identity),
    }


def _json_only(arguments: dict[str, Any]) -> dict[str, Any]:
    kept = {}
    for name, argument in arguments.items():
        with suppress(TypeError):
            kept[name] = json.loads(json.dumps(argument))
    return kept
