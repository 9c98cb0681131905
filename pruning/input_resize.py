"""A resize inside a model, so that one made for smaller images still takes the dense model's."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional


def resize_inputs(layer: nn.Module, size: tuple[int, ...], side: int) -> None:
    """Makes the layer resize images of `size` to a square, and leave any others as they are.

    The antialiased bicubic filter is two matrix products, which every runtime has fast kernels for.
    """
    like = next(layer.parameters())
    layer.register_buffer("resize_rows", _filter(size[0], side).mT.contiguous().to(like), persistent=False)
    layer.register_buffer("resize_columns", _filter(size[1], side).to(like), persistent=False)
    layer.register_forward_pre_hook(_resize)


def with_input_resize(model: nn.Module, size: tuple[int, ...], side: int) -> nn.Module:
    """Returns a model that shares this one's weights, and first resizes images of `size` to a square."""
    if size == (side, side):
        return model
    model = copy.copy(model)
    for name in ("_buffers", "_non_persistent_buffers_set", "_forward_pre_hooks"):
        vars(model)[name] = vars(model)[name].copy()
    resize_inputs(model, size, side)
    return model


def _filter(before: int, after: int) -> Tensor:
    """The weights from old pixels to new ones. With a leading axis, no quantizer touches them."""
    identity = torch.eye(before)[None, None]
    return functional.interpolate(identity, (before, after), mode="bicubic", antialias=True)[0]


def _resize(layer: nn.Module, inputs: tuple[Tensor]) -> Tensor | None:
    rows, columns = layer.get_buffer("resize_rows"), layer.get_buffer("resize_columns")
    if tuple(inputs[0].shape[2:]) != (rows.shape[2], columns.shape[1]):
        return None
    return rows @ (inputs[0] @ columns)
