"""ViT and DINOv2 in the `transformers` layout, converted to timm models."""

import re
from collections.abc import Callable
from typing import Any

import torch
from timm.layers import resample_abs_pos_embed

from vitprune.core.card import Architecture, Preprocessing
from vitprune.core.errors import InputError
from vitprune.inputs.architecture import PLAIN_VIT, mlp_ratio
from vitprune.inputs.checkpoints import Weights

MODEL_TYPES = ("vit", "dinov2")
ACTIVATIONS = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
PILLOW_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")

RENAMES = (
    (r"^(vit|dinov2)\.", ""),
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
    (r"^classifier\.", "head."),
)
UNUSED = ("mask_token", "pooler.")


def convert_weights(stored: Weights, note: Callable[[str], None]) -> Weights:
    weights = {}
    for name, tensor in stored.items():
        for pattern, replacement in RENAMES:
            name = re.sub(pattern, replacement, name)
        if not name.startswith(UNUSED):
            weights[name] = tensor.float()
    for query in [name for name in weights if ".attn.query." in name]:
        parts = [weights.pop(query.replace("query", part)) for part in ("query", "key", "value")]
        weights[query.replace("query", "qkv")] = torch.cat(parts)
    if "head.weight" in weights and weights["head.weight"].shape[1] != weights["cls_token"].shape[-1]:
        note("This DINOv2 head also reads the mean patch token, which timm's cannot. It is left out.")
        del weights["head.weight"], weights["head.bias"]
    return weights


def convert_config(config: dict[str, Any], image_size: tuple[int, int], classes: int) -> Architecture:
    width = config["hidden_size"]
    name, arguments = PLAIN_VIT, {}
    hidden = (
        config["intermediate_size"] if config["model_type"] == "vit" else int(width * config["mlp_ratio"])
    )
    if config.get("use_swiglu_ffn"):
        # timm counts the gate and the value as one layer of twice the width.
        name, hidden = "vit_giant_patch14_dinov2", 2 * ((int(hidden * 2 / 3) + 7) // 8 * 8)
    else:
        activation = config.get("hidden_act", "gelu")
        arguments["act_layer"] = ACTIVATIONS.get(activation, activation)
    if config["model_type"] == "dinov2":
        arguments["init_values"] = 1.0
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
        interpolation=PILLOW_FILTERS[processor.get("resample", 2)],
    )


def fit_positions(weights: Weights, grid: tuple[int, int]) -> None:
    """Resizes the position embedding as `transformers` does on every call, which is without antialiasing."""
    if weights["pos_embed"].shape[1] != grid[0] * grid[1] + 1:
        weights["pos_embed"] = resample_abs_pos_embed(weights["pos_embed"], list(grid), antialias=False)


def label_names(config: dict[str, Any], classes: int) -> tuple[str, ...]:
    names = config.get("id2label") or {}
    return tuple(names[str(index)] for index in range(classes)) if len(names) == classes else ()


def check_type(config: dict[str, Any], source: str) -> None:
    if config.get("model_type") not in MODEL_TYPES:
        raise InputError(
            f"--model {source} is of type {config.get('model_type')}. Of the transformers library's types, "
            f"vitprune reads {' and '.join(MODEL_TYPES)}. Choose one of those, or a timm VisionTransformer."
        )


def _height_and_width(size: Any) -> tuple[int, int]:
    if isinstance(size, dict):
        return (size["shortest_edge"],) * 2 if "shortest_edge" in size else (size["height"], size["width"])
    return (size, size) if isinstance(size, int) else (size[0], size[1])
