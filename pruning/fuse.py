"""Exact algebra on linear layers."""

import torch
from torch import Tensor, nn


def linear_from(weight: Tensor, bias: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    layer.weight = nn.Parameter(weight.contiguous())
    layer.bias = nn.Parameter(bias.contiguous())
    return layer


@torch.no_grad()
def fuse_linears(first: nn.Linear, second: nn.Linear) -> nn.Linear:
    """One layer that computes `second(first(x))`."""
    # The product is taken in float64, so that fusing adds one rounding only.
    outer = second.weight.cpu().double()
    weight = outer @ first.weight.cpu().double()
    bias = outer @ _bias(first) + _bias(second)
    return linear_from(weight.to(second.weight), bias.to(second.weight))


@torch.no_grad()
def scale_outputs(layer: nn.Linear, factors: Tensor) -> None:
    layer.weight.mul_(factors[:, None])
    if layer.bias is not None:
        layer.bias.mul_(factors)


def _bias(layer: nn.Linear) -> Tensor:
    return torch.zeros(layer.out_features).double() if layer.bias is None else layer.bias.cpu().double()
