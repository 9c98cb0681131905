"""Heads that are not their library's own: a `Sequential`, or one that reads more than the class token."""

import re
from collections import OrderedDict
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from vitprune.core.card import Head, HeadLayer
from vitprune.core.errors import InputError
from vitprune.models.source_model import Note

# The layers that a stored head may have, with the attributes that are their arguments.
ARGUMENTS: dict[str, tuple[str, ...]] = {
    "Linear": ("in_features", "out_features", "bias"),
    "LayerNorm": ("normalized_shape", "eps", "elementwise_affine"),
    "BatchNorm1d": ("num_features", "eps", "affine"),
    "Dropout": ("p",),
    "Flatten": ("start_dim", "end_dim"),
    "GELU": ("approximate",),
    "LeakyReLU": ("negative_slope",),
    "LogSoftmax": ("dim",),
    **dict.fromkeys(("Identity", "ReLU", "SiLU", "Tanh", "Hardswish", "Mish", "Sigmoid", "Softplus"), ()),
}
ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "silu": nn.SiLU, "tanh": nn.Tanh, "none": nn.Identity}


class TokenAndMeanPool(nn.Module):
    """The pooling of transformers' DINOv2 classifier: the class token beside the mean patch token."""

    def __init__(self, prefix_tokens: int) -> None:
        super().__init__()
        self.prefix_tokens = prefix_tokens

    def forward(self, tokens: Tensor) -> Tensor:
        return torch.cat([tokens[:, 0], tokens[:, self.prefix_tokens :].mean(dim=1)], dim=1)


def pool_token_and_mean(vit: Any) -> None:
    """It takes the place of timm's attention pooling, which is given every token."""
    vit.attn_pool = TokenAndMeanPool(vit.num_prefix_tokens)
    vit.global_pool = "map"
    vit.pool_include_prefix = True


def pools_token_and_mean(model: nn.Module) -> bool:
    return isinstance(getattr(model, "attn_pool", None), TokenAndMeanPool)


def classifier_name(model: Any) -> str:
    """The name of the submodule that a user replaces to finetune the model."""
    names = {module: name for name, module in model.named_modules()}
    if hasattr(model, "get_classifier"):
        classifier = model.get_classifier()
        return names.get(classifier[0] if isinstance(classifier, tuple) else classifier, "head")
    usual = ("model.classifier", "classifier", "fc", "head")
    return next((name for name in usual if name in names.values()), "head")


def describe_head(model: nn.Module) -> Head:
    name = classifier_name(model)
    head = model.get_submodule(name)
    layers = dict(head.named_children()) if type(head) is nn.Sequential else {"": head}
    return Head(name, {key: _describe(layer) for key, layer in layers.items()})


def build_head(head: Head) -> nn.Module:
    layers = OrderedDict()
    for name, layer in head.layers.items():
        if layer.kind not in ARGUMENTS or not set(layer.arguments) <= set(ARGUMENTS[layer.kind]):
            raise InputError(f"A stored head cannot have a {layer.kind} with {', '.join(layer.arguments)}.")
        layers[name] = getattr(nn, layer.kind)(**layer.arguments)
    return layers[""] if "" in layers else nn.Sequential(layers)


def class_count(weights: Mapping[str, Tensor], name: str) -> int:
    """The outputs of the last layer in the head `name`; 0 if the weights have none."""
    matrices = [each for _, each in sorted(_layers(weights, name).items()) if each.ndim > 1]
    # A head may also be a module of named layers, as LeViT's is.
    matrices = matrices or [
        each for key, each in weights.items() if key.startswith(f"{name}.") and each.ndim > 1
    ]
    return len(matrices[-1]) if matrices else 0


def head_for(
    weights: Mapping[str, Tensor], model: nn.Module, activation: str | None, note: Note
) -> nn.Module | None:
    """A head for the weights to be loaded into, or None if they are of the model's own.

    A state dict shows a `Sequential`'s layers by their indices, and nothing of those that have no weights.
    """
    name = classifier_name(model)
    stored, own = _layers(weights, name), _layers(model.state_dict(), name)
    shapes = [{index: each.shape for index, each in layers.items()} for layers in (stored, own)]
    is_own = shapes[0] == shapes[1] and not (activation and len(stored) > 1)
    if not stored or is_own or max(each.ndim for each in stored.values()) != 2:
        return None
    if -1 in stored:
        return None if -1 in own else _layer(weights, name)
    layers = [
        _layer(weights, f"{name}.{index}") if index in stored else nn.Identity()
        for index in range(max(stored) + 1)
    ]
    linears = [index for index in sorted(stored) if stored[index].ndim == 2]
    for before, after in pairwise(linears):
        if gaps := [index for index in range(before, after) if index not in stored]:
            if activation is None:
                raise InputError(
                    f"The checkpoint's {name} is a Sequential of {len(linears)} linear layers, and a state "
                    f"dict does not show what stands between them. Give --head-activation: "
                    f"{', '.join(ACTIVATIONS)}."
                )
            layers[gaps[0]] = ACTIVATIONS[activation]()
    kinds = ", ".join(type(each).__name__ for each in layers if not isinstance(each, nn.Identity))
    note(
        f"The checkpoint's {name} is taken to be {kinds}. If it has an activation before or after those, "
        "which a state dict cannot show, pass the module itself to vitprune.compress."
    )
    return nn.Sequential(*layers).eval()


def _describe(layer: nn.Module) -> HeadLayer:
    kind = type(layer).__name__
    if kind not in ARGUMENTS:
        raise InputError(f"The head has a {kind}, which cannot be stored.")
    arguments = {name: getattr(layer, name) for name in ARGUMENTS[kind]}
    return HeadLayer(kind, arguments | ({"bias": layer.bias is not None} if kind == "Linear" else {}))


def _layers(weights: Mapping[str, Tensor], name: str) -> dict[int, Tensor]:
    """The weight of each layer by its index in the head. A head that is one layer has the index -1."""
    matches = (re.fullmatch(rf"{re.escape(name)}(?:\.(\d{{1,2}}))?\.weight", key) for key in weights)
    return {int(match[1] or -1): weights[match[0]] for match in matches if match}


def _layer(weights: Mapping[str, Tensor], name: str) -> nn.Module:
    weight = weights[f"{name}.weight"]
    if weight.ndim == 2:
        return nn.Linear(weight.shape[1], len(weight), bias=f"{name}.bias" in weights)
    return (nn.BatchNorm1d if f"{name}.running_mean" in weights else nn.LayerNorm)(len(weight))
