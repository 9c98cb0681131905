"""The vision transformers of the transformers library, converted to timm's, whose blocks vitprune can cut."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from timm.layers import to_2tuple
from torch import Tensor, nn

from vitprune.core.card import Architecture
from vitprune.models import heads
from vitprune.models.architecture import PLAIN_VIT, build, mlp_ratio
from vitprune.models.checkpoints import Weights, load_exactly, renamed

ACTIVATIONS = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
RENAMES = (
    (r"^embeddings\.position_embeddings?(\.weight)?$", "pos_embed"),
    (r"^embeddings\.patch_embeddings?(\.projection)?\.", "patch_embed.proj."),
    (r"^embeddings\.norm\.", "patch_embed.norm."),
    (r"^embeddings\.(cls_token|class_embedding)", "cls_token"),
    (r"^embeddings\.distillation_token", "dist_token"),
    (r"^embeddings\.register_tokens", "reg_token"),
    (r"^((encoder|model)\.)?layers?\.(\d+)\.(?!blocks|downsample|\d)", r"blocks.\3."),
    (r"^encoder\.layers\.(\d+)\.downsample", lambda stage: f"layers.{int(stage[1]) + 1}.downsample"),
    (r"^encoder\.", ""),
    (r"^head\.", "attn_pool."),
    (r"\.(attention|self_attn)\.", ".attn."),
    (r"\.(o_proj|out_proj)\.", ".proj."),
    (r"(\.attn)?\.relative_position_bias\.", ".attn."),
    (r"^shared_position_bias\.", "rel_pos_bias."),
    (r"layernorm_before|layer_norm1", "norm1"),
    (r"layernorm_after|layer_norm2", "norm2"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
    (r"\.lambda_", ".gamma_"),
    (r"mlp\.down_proj", "mlp.fc2"),
    (r"^pre_layrnorm", "norm_pre"),
    (r"^pooler\.layernorm", "fc_norm"),
    (r"(post_)?layernorm\.", "norm."),
)
UNUSED = ("embeddings.mask_token", "pooler.dense")
# These resample their positions only on request.
FIXED_SIZE_TYPES = ("vit", "deit", "clip_vision_model", "siglip_vision_model")

# From the tower's configuration, its renamed weights and whether it classifies, to a timm name and arguments.
Converter = Callable[[Any, Weights, bool], tuple[str, dict[str, Any]]]


def tower_of(model: Any) -> Any:
    """The module that holds the image embeddings and the blocks."""
    modules = getattr(model, "vision_model", model).modules()
    return next((each for each in modules if hasattr(each, "embeddings")), model)


def can_convert(config: Any) -> bool:
    return getattr(config, "vision_config", config).model_type in CONVERTERS


def source_outputs(model: Any, images: Tensor) -> Tensor:
    """The library's own logits or embeddings."""
    tower = tower_of(model)
    resamples = images.shape[2:] != to_2tuple(tower.config.image_size)
    options = (
        {"interpolate_pos_encoding": True}
        if resamples and tower.config.model_type in FIXED_SIZE_TYPES
        else {}
    )
    if _classifier(model) is not None:
        return model(images, **options).logits
    outputs = tower(images, **options)
    if tower.config.model_type in ("vit", "deit"):
        # Their own pooler is a layer that no classifier trains or reads.
        return outputs.last_hidden_state[:, : 1 + (tower.config.model_type == "deit")].mean(dim=1)
    return getattr(model, "visual_projection", nn.Identity())(outputs.pooler_output)


@torch.no_grad()
def convert(model: Any, image_size: tuple[int, int], overrides: Mapping[str, Any]) -> Any:
    """A timm model for images of this size, with the positions that the library computes for them."""
    tower, classifier = tower_of(model), _classifier(model)
    config = tower.config
    stored = {name: each for name, each in tower.state_dict().items() if not name.startswith(UNUSED)}
    weights = renamed(stored | _positions(tower, image_size), RENAMES)
    _concatenate(weights, "attn", ("q_proj", "k_proj", "v_proj"), "qkv")
    name, arguments = CONVERTERS[config.model_type](config, weights, classifier is not None)
    arguments |= {
        "img_size": list(image_size),
        "patch_size": config.patch_size,
        "in_chans": config.num_channels,
    }
    arguments |= {**overrides, "num_classes": 0}
    converted = build(Architecture(name, arguments, config.layer_norm_eps))
    load_exactly(converted, weights, f"the {type(model).__name__}")
    if (head := copy.deepcopy(classifier or getattr(model, "visual_projection", None))) is not None:
        _attach(head, converted, model)
    return converted.eval()


def _classifier(model: Any) -> nn.Module | None:
    return getattr(model, "classifier", getattr(model, "cls_classifier", None))


def _attach(head: nn.Module, converted: Any, model: Any) -> None:
    linears = [layer for layer in head.modules() if isinstance(layer, nn.Linear)]
    converted.set_submodule(heads.classifier_name(converted), head)
    if model.config.model_type.startswith("dinov2"):
        heads.pool_token_and_mean(converted)
    if not linears:
        return
    last = linears[-1]
    converted.num_classes = last.out_features
    if last.bias is None:
        last.bias = nn.Parameter(last.weight.new_zeros(last.out_features))
    if hasattr(model, "distillation_classifier"):
        converted.head_dist = copy.deepcopy(model.distillation_classifier)
    elif hasattr(converted, "head_dist"):
        # timm averages two heads, where this model has one.
        converted.head_dist = nn.Linear(converted.embed_dim, last.out_features)
        for own, other in zip(last.parameters(), converted.head_dist.parameters(), strict=True):
            own.mul_(2)
            other.zero_()


def _positions(tower: Any, size: tuple[int, int]) -> Weights:
    """The position embedding and BEiT's bias tables, each resampled once by the library itself."""
    config, found = tower.config, {}
    if size == tuple(to_2tuple(config.image_size)) or config.model_type == "swin":
        return {}
    grid = tuple(side // patch for side, patch in zip(size, to_2tuple(config.patch_size), strict=True))
    for name in tower.state_dict():
        if name.startswith("embeddings.position_embedding"):
            # The library reads only the tokens' shape, and resamples for any count but its own.
            found[name] = tower.embeddings.interpolate_pos_encoding(
                torch.empty(1, 0, config.hidden_size), *size
            )
        elif name.endswith("relative_position_bias_table"):
            table = tower.get_submodule(name.rpartition(".")[0])
            index = table.generate_relative_position_index(grid).flatten()
            biases = table(grid)[0].flatten(1).T
            found[name] = biases.new_zeros(int(index.max()) + 1, biases.shape[1]).index_put((index,), biases)
    return found


def _concatenate(weights: Weights, module: str, parts: tuple[str, ...], whole: str) -> None:
    """Joins parallel linear layers into one. A part without a bias gets zeros, if another has one."""
    suffix = f"{module}.{parts[0]}.weight"
    for stem in [name.removesuffix(f"{parts[0]}.weight") for name in weights if name.endswith(suffix)]:
        matrices = [weights.pop(f"{stem}{part}.weight") for part in parts]
        biases = [weights.pop(f"{stem}{part}.bias", None) for part in parts]
        weights[f"{stem}{whole}.weight"] = torch.cat(matrices)
        if any(bias is not None for bias in biases):
            zeros = torch.zeros(len(matrices[0]))
            weights[f"{stem}{whole}.bias"] = torch.cat([zeros if bias is None else bias for bias in biases])


def _split_biases(weights: Weights) -> None:
    """timm's BEiT and EVA store no key bias."""
    for name in [name for name in weights if name.endswith("qkv.bias")]:
        query, _, value = weights.pop(name).chunk(3)
        weights |= {name.replace("qkv.", "q_"): query, name.replace("qkv.", "v_"): value}


def _sizes(config: Any, weights: Weights) -> dict[str, Any]:
    first = next(each for name, each in weights.items() if name.startswith("blocks.0.mlp.fc1"))
    return {
        "embed_dim": config.hidden_size,
        "depth": config.num_hidden_layers,
        "num_heads": config.num_attention_heads,
        "mlp_ratio": mlp_ratio(len(first), config.hidden_size),
        "qkv_bias": "blocks.0.attn.qkv.bias" in weights,
    }


def _activation(config: Any) -> dict[str, Any]:
    return {"act_layer": ACTIVATIONS.get(config.hidden_act, config.hidden_act)}


def _vit(config: Any, weights: Weights, _: bool) -> tuple[str, dict[str, Any]]:
    name = "deit_base_distilled_patch16_224" if config.model_type == "deit" else PLAIN_VIT
    return name, _sizes(config, weights) | _activation(config)


def _dinov2(config: Any, weights: Weights, _: bool) -> tuple[str, dict[str, Any]]:
    _concatenate(weights, "mlp", ("gate_proj", "up_proj"), "fc1")
    arguments = _sizes(config, weights) | {"init_values": 1.0}
    if registers := getattr(config, "num_register_tokens", 0):
        # Registers have no position, so timm gives none to any of the leading tokens.
        weights["cls_token"] = weights["cls_token"] + weights["pos_embed"][:, :1]
        weights["pos_embed"] = weights["pos_embed"][:, 1:]
        arguments |= {"reg_tokens": registers, "no_embed_class": True}
    else:
        weights.pop("reg_token", None)
    if config.use_swiglu_ffn:
        return "vit_giant_patch14_dinov2", arguments
    return PLAIN_VIT, arguments | _activation(config)


def _dinov3(config: Any, weights: Weights, _: bool) -> tuple[str, dict[str, Any]]:
    up = "fc1_x" if config.use_gated_mlp else "fc1"
    names = ((r"ls(\d)\.gamma", r"gamma_\1"), ("gate_proj", "fc1_g"), ("up_proj", up))
    converted = renamed(weights, names)
    weights.clear()
    weights |= {name: each for name, each in converted.items() if each.numel()}
    arguments = _sizes(config, weights) | {
        "num_reg_tokens": config.num_register_tokens,
        "rope_temperature": config.rope_theta,
        "swiglu_mlp": config.use_gated_mlp,
        "swiglu_align_to": 1,
        "global_pool": "token",
    }
    _split_biases(weights)
    return "vit_small_patch16_dinov3_qkvb", arguments


def _beit(config: Any, weights: Weights, _: bool) -> tuple[str, dict[str, Any]]:
    arguments = _sizes(config, weights) | {
        "use_abs_pos_emb": config.use_absolute_position_embeddings,
        "use_rel_pos_bias": config.use_relative_position_bias,
        "use_shared_rel_pos_bias": config.use_shared_relative_position_bias,
        "init_values": config.layer_scale_init_value or 0,
        "global_pool": "avg" if config.use_mean_pooling else "token",
    }
    _split_biases(weights)
    return "beit_base_patch16_224", arguments


def _swin(config: Any, weights: Weights, _: bool) -> tuple[str, dict[str, Any]]:
    sizes = ("embed_dim", "depths", "num_heads", "window_size", "mlp_ratio", "qkv_bias")
    return "swin_tiny_patch4_window7_224", {name: getattr(config, name) for name in sizes}


def _clip(config: Any, weights: Weights, classifies: bool) -> tuple[str, dict[str, Any]]:
    arguments = _sizes(config, weights) | _activation(config) | {"pre_norm": True}
    for name in ("cls_token", "pos_embed"):
        weights[name] = weights[name].reshape(1, -1, config.hidden_size)
    if classifies:
        # The classifier reads the mean patch token from before the last norm.
        del weights["norm.weight"], weights["norm.bias"]
        arguments |= {"global_pool": "avg", "final_norm": False}
    return PLAIN_VIT, arguments


def _siglip(config: Any, weights: Weights, classifies: bool) -> tuple[str, dict[str, Any]]:
    width = config.hidden_size
    arguments = _sizes(config, weights) | _activation(config) | {"class_token": False, "fc_norm": False}
    weights["pos_embed"] = weights["pos_embed"].reshape(1, -1, width)
    pooling = {name: weights.pop(name) for name in list(weights) if name.startswith("attn_pool.")}
    if classifies:
        return PLAIN_VIT, arguments | {"global_pool": "avg"}
    for kind in ("weight", "bias"):
        query, keys_and_values = pooling.pop(f"attn_pool.attn.in_proj_{kind}").split([width, 2 * width])
        pooling |= {f"attn_pool.q.{kind}": query, f"attn_pool.kv.{kind}": keys_and_values}
    weights |= renamed(pooling, (("probe", "latent"), (r"\.attn\.", ".")))
    return PLAIN_VIT, arguments | {"global_pool": "map"}


CONVERTERS: dict[str, Converter] = {
    "vit": _vit,
    "deit": _vit,
    "dinov2": _dinov2,
    "dinov2_with_registers": _dinov2,
    "dinov3_vit": _dinov3,
    "beit": _beit,
    "swin": _swin,
    "clip_vision_model": _clip,
    "siglip_vision_model": _siglip,
}
