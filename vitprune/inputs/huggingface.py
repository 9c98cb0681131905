"""ViT, DeiT and DINOv2 in the `transformers` layout, converted to timm models."""

from collections.abc import Callable
from typing import Any

import torch
from timm.layers import resample_abs_pos_embed

from vitprune.core.card import INTERPOLATIONS, Architecture, Preprocessing
from vitprune.core.errors import InputError
from vitprune.inputs.architecture import PLAIN_VIT, mlp_ratio
from vitprune.inputs.checkpoints import Weights, renamed

MODEL_TYPES = ("vit", "deit", "dinov2", "dinov2_with_registers")
ACTIVATIONS = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}

RENAMES = (
    (r"^(vit|deit|dinov2\w*)\.", ""),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^embeddings\.", ""),
    (r"^encoder\.layer\.", "blocks."),
    (r"attention\.attention\.", "attn."),
    (r"attention\.output\.dense", "attn.proj"),
    (r"intermediate\.dense|mlp\.weights_in", "mlp.fc1"),
    (r"output\.dense|mlp\.weights_out", "mlp.fc2"),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
    (r"^layernorm\.", "norm."),
    (r"^(cls_)?classifier\.", "head."),
    (r"^distillation_classifier\.", "head_dist."),
    (r"^distillation_token", "dist_token"),
    (r"^register_tokens", "reg_token"),
)
UNUSED = ("mask_token", "pooler.")


def convert_weights(stored: Weights, note: Callable[[str], None]) -> Weights:
    weights = {
        name: each.float() for name, each in renamed(stored, RENAMES).items() if not name.startswith(UNUSED)
    }
    for query in [name for name in weights if ".attn.query." in name]:
        parts = [weights.pop(query.replace("query", part)) for part in ("query", "key", "value")]
        weights[query.replace("query", "qkv")] = torch.cat(parts)
    if "head.weight" in weights and weights["head.weight"].shape[1] != weights["cls_token"].shape[-1]:
        note("This DINOv2 head also reads the mean patch token, which timm's cannot. It is left out.")
        del weights["head.weight"], weights["head.bias"]
    if "dist_token" in weights and "head.weight" in weights and "head_dist.weight" not in weights:
        # timm averages two heads, where this model has one.
        for part in ("weight", "bias"):
            weights[f"head_dist.{part}"] = torch.zeros_like(weights[f"head.{part}"])
            weights[f"head.{part}"] = 2 * weights[f"head.{part}"]
    return weights


def convert_config(config: dict[str, Any], image_size: tuple[int, int], classes: int) -> Architecture:
    width = config["hidden_size"]
    is_dinov2, arguments = config["model_type"].startswith("dinov2"), {}
    name = "deit_base_distilled_patch16_224" if config["model_type"] == "deit" else PLAIN_VIT
    hidden = int(width * config["mlp_ratio"]) if is_dinov2 else config["intermediate_size"]
    if config.get("use_swiglu_ffn"):
        # timm counts the gate and the value as one layer of twice the width.
        name, hidden = "vit_giant_patch14_dinov2", 2 * ((int(hidden * 2 / 3) + 7) // 8 * 8)
    else:
        activation = config.get("hidden_act", "gelu")
        arguments["act_layer"] = ACTIVATIONS.get(activation, activation)
    if is_dinov2:
        arguments["init_values"] = 1.0
    if registers := config.get("num_register_tokens"):
        arguments |= {"reg_tokens": registers, "no_embed_class": True}
    arguments |= {
        "img_size": list(image_size),
        "patch_size": config["patch_size"],
        "in_chans": config.get("num_channels", 3),
        "num_classes": classes,
        "embed_dim": width,
        "depth": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "mlp_ratio": mlp_ratio(hidden, width),
        "qkv_bias": config.get("qkv_bias", True),
    }
    return Architecture(name, arguments, config["layer_norm_eps"])


def convert_preprocessing(config: dict[str, Any], processor: dict[str, Any]) -> Preprocessing:
    channels = config.get("num_channels", 3)
    size = processor.get("size") or config["image_size"]
    crops = processor.get("do_center_crop") and "crop_size" in processor
    resized = _height_and_width(size)
    final = _height_and_width(processor["crop_size"]) if crops else resized
    normalises = processor.get("do_normalize", True)
    return Preprocessing(
        input_size=(channels, *final),
        mean=tuple(processor.get("image_mean", [0.5] * channels) if normalises else [0.0] * channels),
        std=tuple(processor.get("image_std", [0.5] * channels) if normalises else [1.0] * channels),
        crop_pct=final[0] / resized[0],
        crop_mode="center" if isinstance(size, dict) and "shortest_edge" in size else "squash",
        interpolation=INTERPOLATIONS[processor.get("resample", 2)],
    )


def fit_positions(weights: Weights, grid: tuple[int, int]) -> None:
    """Resizes the position embedding as `transformers` does on each call: antialiased only with registers."""
    prefix, has_registers = 1 + ("dist_token" in weights), "reg_token" in weights
    if weights["pos_embed"].shape[1] != grid[0] * grid[1] + prefix:
        weights["pos_embed"] = resample_abs_pos_embed(
            weights["pos_embed"], list(grid), num_prefix_tokens=prefix, antialias=has_registers
        )
    if has_registers:
        # Registers have no position, so timm gives none to any of the leading tokens.
        weights["cls_token"] = weights["cls_token"] + weights["pos_embed"][:, :1]
        weights["pos_embed"] = weights["pos_embed"][:, 1:]


def label_names(config: dict[str, Any], classes: int) -> tuple[str, ...]:
    names = config.get("id2label") or {}
    return tuple(names[str(index)] for index in range(classes)) if len(names) == classes else ()


def check_type(config: dict[str, Any], source: str) -> None:
    if config.get("model_type") not in MODEL_TYPES:
        raise InputError(
            f"--model {source} is of type {config.get('model_type')}. Of the transformers library's types, "
            f"vitprune reads {', '.join(MODEL_TYPES)}. "
            "For BEiT, Swin, CLIP or SigLIP, name timm's copy of the model."
        )


def _height_and_width(size: Any) -> tuple[int, int]:
    if isinstance(size, dict):
        return (size["shortest_edge"],) * 2 if "shortest_edge" in size else (size["height"], size["width"])
    return (size, size) if isinstance(size, int) else (size[0], size[1])
