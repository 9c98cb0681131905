"""The arguments that a stored architecture may have. A run's folder may come from anyone."""

import inspect
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any

import timm
import torchvision

from vitprune.core.card import Architecture
from vitprune.core.errors import InputError

# These open a file or a connection, or place the weights on a device.
REFUSED = frozenset(
    {"checkpoint_path", "cache_dir", "device", "weights", "weights_backbone", "use_pretrained_backbone"}
    | {"pretrained", "pretrained_cfg", "pretrained_cfg_overlay", "pretrained_path", "backbone"}
)
# timm's builders take these out of their keyword arguments, so no signature shows them.
UNDECLARED = frozenset(
    {"img_size", "in_chans", "num_classes", "global_pool", "bn_eps", "bn_momentum", "init_weights"}
    | {"scriptable", "exportable", "no_jit", "out_indices", "pool_type"}
)
MAX_NUMBER = 1_000_000
# These are keyed by the user's class names.
LABEL_MAPS = frozenset({"label2id", "id2label"})


def check_arguments(architecture: Architecture) -> None:
    """A transformers configuration takes any key, and keeps one that it does not know as mere data."""
    name, library = architecture.name, architecture.library
    for key, value in _nested(architecture.arguments):
        numbers = value if isinstance(value, list | tuple) else [value]
        is_huge = not sum(abs(each) for each in numbers if isinstance(each, int | float)) <= MAX_NUMBER
        if (key in REFUSED and value) or is_huge:
            raise InputError(f"The model {name} cannot be built with {key}={value!r:.40}. Leave that out.")
    if library != "transformers":
        builder = timm.model_entrypoint(name) if library == "timm" else _torchvision_builder(name)
        if unknown := architecture.arguments.keys() - _declared(builder.__module__) - UNDECLARED - REFUSED:
            raise InputError(f"The model {name} has no argument {min(unknown)}. Leave that out.")


def _nested(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    yield key, value
    if isinstance(value, dict | list | tuple) and key not in LABEL_MAPS:
        for name, each in value.items() if isinstance(value, dict) else ((key, each) for each in value):
            yield from _nested(each, name)


def _torchvision_builder(name: str) -> Any:
    if name not in torchvision.models.list_models():
        raise InputError(f"torchvision {torchvision.__version__} has no model {name}. Upgrade torchvision.")
    return torchvision.models.get_model_builder(name)


@cache
def _declared(module: str) -> set[str]:
    """The parameters of a module's own functions, and of the classes that it knows."""
    found = vars(sys.modules[module]).values()
    functions = [each for each in found if inspect.isfunction(each) and each.__module__ == module]
    bases = {base for each in found if inspect.isclass(each) for base in each.__mro__}
    functions += [each.__init__ for each in bases if inspect.isfunction(each.__init__)]  # type: ignore[misc]
    return {name for each in functions for name in inspect.signature(each).parameters}
