"""The errors that vitprune raises on purpose."""

from traceback import walk_tb
from typing import Any


class VitpruneError(Exception):
    """A failure whose message names the cause and the fix, so that it needs no traceback."""


class InputError(VitpruneError, ValueError):
    """A file, flag or argument cannot be used."""


class DownloadError(InputError):
    """Pretrained weights could not be fetched."""


def first_line(error: BaseException) -> str:
    """A library's message, cut short enough to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".:") if lines else type(error).__name__


def failing_layer(error: BaseException, model: Any) -> str:
    """Names the innermost of a model's modules that was running when `error`, or its cause, was raised."""
    modules, culprit = {id(module): (name, module) for name, module in model.named_modules()}, ("", model)
    cause: BaseException | None = error
    while cause:
        for frame, _ in walk_tb(cause.__traceback__):
            culprit = modules.get(id(frame.f_locals.get("self")), culprit)
        cause = cause.__cause__
    name, module = culprit
    return f"the layer {name} ({type(module).__name__})" if name else f"{type(module).__name__}.forward"
