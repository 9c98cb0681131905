"""Between a timm model and the JSON that rebuilds it."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import timm
import torch
from timm.layers import to_2tuple
from torch import nn

from vitprune.core.card import Architecture
from vitprune.core.errors import InputError, first_line
from vitprune.core.limits import MAX_PARAMETERS, check_depth
from vitprune.inputs.checkpoints import class_count

# With every size overridden, this entry point builds any plain ViT.
PLAIN_VIT = "vit_base_patch16_224"


def build(architecture: Architecture) -> Any:
    """The model, with fresh weights."""
    if not timm.is_model(architecture.name):
        raise InputError(f"timm {timm.__version__} has no model {architecture.name}. Upgrade timm.")
    model = create(architecture.name, architecture.arguments)
    for module in model.modules():
        if architecture.norm_eps is not None and isinstance(module, nn.LayerNorm):
            module.eps = architecture.norm_eps
    return model.eval()


def create(name: str, arguments: Mapping[str, Any]) -> Any:
    """With fresh weights. A model past the limits is refused before it takes any memory."""
    depths = arguments.get("depths", [arguments.get("depth")])
    if isinstance(depths, list | tuple) and all(isinstance(each, int) for each in depths):
        check_depth(sum(depths), f"The model {name}")
    parameters = 0
    with suppress(Exception), torch.device("meta"):
        parameters = sum(
            each.numel() for each in timm.create_model(name, pretrained=False, **arguments).parameters()
        )
    if parameters > MAX_PARAMETERS:
        raise InputError(
            f"The model {name} has {parameters:,} parameters, and vitprune takes {MAX_PARAMETERS:,} at most. "
            "Check --model-kwargs."
        )
    try:
        return timm.create_model(name, pretrained=False, **arguments).eval()
    # An argument of the wrong kind can fail anywhere in a model's constructor.
    except Exception as error:
        raise InputError(
            f"timm cannot build {name} with {dict(arguments)}: {first_line(error)}. "
            "Check --model and --model-kwargs."
        ) from error


@torch.no_grad()
def describe(model: Any) -> Architecture:
    """An architecture that is proven to rebuild `model`, which must be on the CPU and in eval mode."""
    images = torch.randn(1, *input_size(model), generator=torch.Generator().manual_seed(0))
    expected = model(images)
    with suppress(AttributeError):
        for architecture in _candidates(model):
            with suppress(InputError, RuntimeError):
                rebuilt = build(architecture)
                rebuilt.load_state_dict(model.state_dict())
                if torch.allclose(rebuilt(images), expected, atol=1e-5):
                    return architecture
    raise InputError(
        "timm cannot rebuild this model from JSON arguments, so it could not be loaded again after pruning. "
        "Make it with timm.create_model, and replace none of its layers."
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
    """timm rounds `width * ratio` down, so a quotient that falls a hair short would lose a channel."""
    ratio = hidden / width
    return ratio if int(width * ratio) == hidden else math.nextafter(ratio, math.inf)


def _candidates(model: Any) -> Iterator[Architecture]:
    norms = [module.eps for module in model.modules() if isinstance(module, nn.LayerNorm)]
    norm_eps = norms[0] if len(set(norms)) == 1 else None
    sizes: dict[str, Any] = {"img_size": list(size)} if (size := patch_grid_size(model)) else {}
    sizes["num_classes"] = class_count(model.state_dict(), model)
    if name := getattr(model, "pretrained_cfg", {}).get("architecture"):
        yield Architecture(name, _json_only(timm.models.get_model_args(model)) | sizes, norm_eps)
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
