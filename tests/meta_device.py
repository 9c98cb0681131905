"""torch's `meta` device with values, so that a whole run can show where it leaves each tensor.

As on CUDA, an operator refuses tensors from two devices, and NumPy refuses any that is not on the CPU.
"""

from contextlib import contextmanager
from importlib import import_module

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from vitprune.runtimes import base, onnx_export
from vitprune.runtimes.eager import TorchEngine

aten, META, CPU = torch.ops.aten, torch.device("meta"), torch.device("cpu")
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class OnMeta(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, content):
        layout = {"strides": content.stride(), "storage_offset": content.storage_offset()}
        return cls._make_wrapper_subclass(cls, content.shape, dtype=content.dtype, device=META, **layout)

    def __init__(self, content):
        self.content = content

    def __repr__(self):
        return f"OnMeta({self.content})"

    def tolist(self):
        return self.content.tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), options=None):
        return dispatch(operator, arguments, options or {})


def dispatch(operator, arguments, options):
    tensors = [each for each in tree_leaves((arguments, options)) if isinstance(each, torch.Tensor)]
    placed = {id(each.content): each for each in tensors if isinstance(each, OnMeta)}
    wanted = options.get("device") or (META if placed else CPU)
    if not placed and wanted == CPU:
        return operator(*arguments, **options)
    if operator.overloadpacket in INDEXING and isinstance(arguments[0], OnMeta):
        tensors = [each for each in arguments[2:] if isinstance(each, torch.Tensor)]
    if (
        placed
        and operator.overloadpacket is not aten.copy_
        and any(each.is_cpu and each.ndim for each in tensors)
    ):
        raise RuntimeError(f"{operator} expected all tensors to be on the same device")
    originals = placed | {id(each): each for each in tensors}
    arguments, options = tree_map_only(OnMeta, lambda each: each.content, (arguments, options))
    outputs = operator(*arguments, **options | ({"device": CPU} if "device" in options else {}))

    def place(output):
        if operator._schema.is_mutable and id(output) in originals:
            return originals[id(output)]
        return OnMeta(output) if wanted == META else output

    return tree_map_only(torch.Tensor, place, outputs)


class Operators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        return dispatch(operator, arguments, options or {})


class Constructors(TorchFunctionMode):
    """On `meta`, these would drop their values before any operator is called."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        if function in (torch.tensor, torch.as_tensor) and options.get("device") in (META, "meta"):
            return function(*arguments, **options | {"device": CPU}).to(META)
        if function is torch.Tensor.__getitem__ and isinstance(arguments[1], list) and arguments[0].is_meta:
            return arguments[0][torch.tensor(arguments[1])]
        return function(*arguments, **options)


def on_the_cpu_alone(function):
    def call(model, example):
        assert example.is_cpu
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            return function(model, example)

    return call


@contextmanager
def meta_device():
    autocast = torch.autocast
    with pytest.MonkeyPatch.context() as patch, Constructors(), Operators():
        patch.setattr(base, "check_device", lambda *_: None)
        # Inference mode hands composite operators to the dispatch modes undecomposed.
        patch.setattr(TorchEngine, "_launch", torch.no_grad()(TorchEngine._launch.__wrapped__))
        for name in ("_trace", "_capture"):
            patch.setattr(onnx_export, name, on_the_cpu_alone(getattr(onnx_export, name)))
        patch.setattr(torch.accelerator, "synchronize", lambda _: None)
        patch.setattr(torch, "is_autocast_enabled", lambda *_: False)
        patch.setattr(torch, "autocast", lambda _, *rest, **options: autocast("cpu", *rest, **options))
        patch.setattr(
            import_module("torch.optim.adam"), "_device_dtype_check_for_fused", lambda *_, **__: None
        )
        yield
