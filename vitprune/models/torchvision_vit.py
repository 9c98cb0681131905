"""torchvision's ViT, converted to a timm model."""

import copy
import math
import re
from typing import Any

from torch import nn
from torchvision.models import VisionTransformer

from vitprune.core.card import Architecture
from vitprune.core.errors import InputError
from vitprune.models import heads
from vitprune.models.architecture import PLAIN_VIT, build, mlp_ratio
from vitprune.models.checkpoints import Weights, load_exactly, renamed
from vitprune.models.source_model import ModelRequest, Note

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
    (r"^heads\.(head\.)?", "head."),
)


def from_weights(stored: Weights, attention_heads: int, request: ModelRequest, note: Note) -> Any:
    source = request.checkpoint or request.name
    weights = renamed(stored, RENAMES)
    try:
        width, channels, patch, _ = weights["patch_embed.proj.weight"].shape
        arguments = {
            "img_size": math.isqrt(weights["pos_embed"].shape[1] - 1) * patch,
            "patch_size": patch,
            "in_chans": channels,
            "num_classes": heads.class_count(weights, "head"),
            "embed_dim": width,
            "depth": sum(bool(re.fullmatch(r"blocks\.\d+\.norm1\.weight", name)) for name in weights),
            "num_heads": attention_heads,
            "mlp_ratio": mlp_ratio(len(weights["blocks.0.mlp.fc1.weight"]), width),
        }
    except (KeyError, ValueError, IndexError) as error:
        raise InputError(
            f"{source} does not hold the weights of a torchvision ViT. Check --model."
        ) from error
    model = build(Architecture(PLAIN_VIT, arguments | dict(request.arguments), NORM_EPS))
    if head := heads.head_for(weights, model, request.head_activation, note):
        model.head = head
    load_exactly(model, weights, source)
    return model


def from_module(module: Any) -> Any:
    body = {name: each for name, each in module.state_dict().items() if not name.startswith("heads.")}
    model = from_weights(body, module.encoder.layers[0].num_heads, ModelRequest("The model"), lambda _: None)
    head = copy.deepcopy(module.heads).eval()
    model.head = head[0] if isinstance(head, nn.Sequential) and len(head) == 1 else head
    return model.to(next(module.parameters()))
