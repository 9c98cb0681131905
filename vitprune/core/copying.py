"""Copies of modules that keep activations from their last forward pass."""

import copy
from typing import Any, TypeVar

Module = TypeVar("Module")


def copy_module(module: Module) -> Module:
    """Returns a deep copy. torch refuses to copy a tensor's history of gradients, so that is cut off."""
    detached: dict[int, Any] = {}
    model: Any = module
    values = [value for each in model.modules() for value in vars(each).values()]
    while values:
        value = values.pop()
        if isinstance(value, dict | list | tuple):
            values += value.values() if isinstance(value, dict) else value
        elif getattr(value, "grad_fn", None) is not None:
            detached[id(value)] = value.detach().clone()
    return copy.deepcopy(module, detached)
