"""What a safetensors or PyTorch file holds. No code in it is ever run."""

from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from vitprune.core.errors import InputError
from vitprune.core.scratch import utf8_path

CONVERT = "torch.save(torch.load('{path}', weights_only=False).state_dict(), 'weights.pt')"
# A file of PyTorch's older format does not tell what it names.
USUAL_CLASSES = ("argparse.Namespace",)


class Skipped(list[Any]):
    """Stands in for any class or function that a checkpoint names beside its weights, and does nothing.

    It keeps the plain values of an object such as an `argparse.Namespace` as its `fields`.
    """

    fields: Any = None

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    def __setstate__(self, state: Any) -> None:
        self.fields = state


def _plain_dict(*_: Any) -> OrderedDict[Any, Any]:
    return OrderedDict()


class SkippedDict:
    """PyTorch's restricted reader sets items on the built-in dictionaries only."""

    __new__ = _plain_dict  # type: ignore[assignment]


def read_file(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"The weights file {path} does not exist. Check the path.")
    try:
        with utf8_path(path) as opened:
            return load_file(opened) if _is_safetensors(path) else _read_pytorch(path)
    # A damaged file makes the readers raise nearly anything.
    except Exception as error:
        raise InputError(
            f"{path} is damaged, or is in a form that cannot be read safely. If it holds a dictionary, "
            f"save that again with torch.save's defaults. {how_to_convert(path)}"
        ) from error


def how_to_convert(path: Path) -> str:
    return f"If it is a whole model, and you trust it, run: {CONVERT.format(path=path.as_posix())}"


def _is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(10)[8:] == b'{"'


def _read_pytorch(path: Path) -> Any:
    names = set(USUAL_CLASSES)
    with suppress(ValueError):
        names.update(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    stand_ins: list[Any] = [
        (SkippedDict if name.lower().endswith(("dict", "cfgnode")) else Skipped, name) for name in names
    ]
    with torch.serialization.safe_globals(stand_ins), path.open("rb") as file:
        return torch.load(file, "cpu", weights_only=True)
