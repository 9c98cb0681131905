"""torchvision's ViT, converted to a timm model."""

import math
import re
from typing import Any

from torchvision.models import VisionTransformer, get_model_weights

from vitprune.core.card import Architecture, Preprocessing
from vitprune.core.errors import InputError
from vitprune.inputs.architecture import PLAIN_VIT, mlp_ratio
from vitprune.inputs.checkpoints import Weights, class_count, renamed
from vitprune.inputs.repository import downloading_weights

Model = VisionTransformer

# The one size that the weights do not show.
HEADS = {"vit_b_16": 12, "vit_b_32": 12, "vit_l_16": 16, "vit_l_32": 16, "vit_h_14": 16}
NORM_EPS = 1e-6
RENAMES = (
    (r"^class_token", "cls_token"),
    (r"^conv_proj", "patch_embed.proj"),
    (r"^encoder\.pos_embedding", "pos_embed"),
    (r"^encoder\.layers\.encoder_layer_", "blocks."),
    (r"\.ln_", ".norm"),
    (r"self_attention\.in_proj_", "attn.qkv."),
    (r"self_attention\.out_proj", "attn.proj"),
    (r"mlp\.(0|linear_1)", "mlp.fc1"),
    (r"mlp\.(3|linear_2)", "mlp.fc2"),
    (r"^encoder\.ln", "norm"),
    (r"^heads\.((head|0)\.)?(?=weight|bias)", "head."),
)


def convert(stored: Weights, heads: int, source: object) -> tuple[Architecture, Weights]:
    weights = renamed(stored, RENAMES)
    try:
        width, channels, patch, _ = weights["patch_embed.proj.weight"].shape
        arguments = {
            "img_size": math.isqrt(weights["pos_embed"].shape[1] - 1) * patch,
            "patch_size": patch,
            "in_chans": channels,
            "num_classes": class_count(weights),
            "embed_dim": width,
            "depth": sum(bool(re.fullmatch(r"blocks\.\d+\.norm1\.weight", name)) for name in weights),
            "num_heads": heads,
            "mlp_ratio": mlp_ratio(len(weights["blocks.0.mlp.fc1.weight"]), width),
        }
    except (KeyError, ValueError, IndexError) as error:
        raise InputError(
            f"{source} does not hold the weights of a torchvision ViT. Check --model."
        ) from error
    return Architecture(PLAIN_VIT, arguments, NORM_EPS), weights


def head_count(model: Any) -> int:
    return model.encoder.layers[0].num_heads


def preprocessing(input_size: tuple[int, int, int], name: str = "vit_b_16") -> Preprocessing:
    """That of the named model's default weights."""
    preset, channels = _default_weights(name).transforms(), input_size[0]
    mean, std = tuple(preset.mean)[:channels], tuple(preset.std)[:channels]
    crop = preset.crop_size[0] / preset.resize_size[0]
    return Preprocessing(input_size, mean, std, crop, "center", preset.interpolation.value)


def download(name: str) -> Weights:
    with downloading_weights(name):
        return dict(_default_weights(name).get_state_dict(progress=False, weights_only=True))


def _default_weights(name: str) -> Any:
    return get_model_weights(name).DEFAULT
