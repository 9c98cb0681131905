"""Undoes what training leaves on a user's module, in a copy of it."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import prune
from torch.overrides import TorchFunctionMode

from vitprune.core.copying import copy_module
from vitprune.core.errors import InputError


def plain_copy(module: nn.Module) -> Any:
    """Returns a copy in eval mode, with any pruning masks made permanent and its class's own `forward`."""
    if "_original_forward" in vars(module):
        # accelerate has wrapped it for mixed precision.
        module = copy.copy(module)
        del vars(module)["forward"], vars(module)["_original_forward"]
    model = copy_module(module)
    for layer in model.modules():
        for hook in list(layer._forward_pre_hooks.values()):
            if isinstance(hook, prune.BasePruningMethod):
                prune.remove(layer, hook._tensor_name)
    # A user's own `train` may return nothing, and `eval` passes that on.
    model.eval()
    return model


@torch.no_grad()
def keep_batch_axis(model: nn.Module, input_shape: tuple[int, ...]) -> None:
    """Mends a model whose bare `squeeze()` takes away the batch axis of a single input."""
    pair = next(model.parameters(), torch.zeros(())).new_zeros(2, *input_shape)

    def keeps_it() -> bool:
        try:
            return model(pair[:1]).shape == (1, *expected.shape[1:])
        # Without that axis, a later layer can fail in any way.
        except Exception:
            return False

    try:
        expected = model(pair)
    # Later checks name the layer that fails.
    except Exception:
        return
    if not isinstance(expected, Tensor) or keeps_it():
        return
    mode = _SparesBatchAxis()
    model.register_forward_pre_hook(partial(_switch, mode, True))
    model.register_forward_hook(partial(_switch, mode, False), always_call=True)
    if not keeps_it():
        raise InputError(
            "The model runs on two inputs, but not on one. Make it keep the batch axis of a single input."
        )


class _SparesBatchAxis(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.squeeze, Tensor.squeeze) and len(args) == 1 and not kwargs:
            return args[0].squeeze(tuple(range(1, args[0].ndim)))
        return function(*args, **kwargs or {})


def _switch(mode: TorchFunctionMode, is_on: bool, *_: Any) -> None:
    mode.__enter__() if is_on else mode.__exit__(None, None, None)
