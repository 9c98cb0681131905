"""The imports of OpenVINO and NNCF, which are an extra, without their telemetry."""

import importlib
import sys
from functools import cache
from importlib.util import find_spec
from typing import Any

from vitprune.core.errors import InputError
from vitprune.runtimes.onnx_export import quiet

PACKAGES, TELEMETRY = ("openvino", "nncf"), "openvino_telemetry"


def import_openvino(package: str = "openvino") -> Any:
    if not all(map(find_spec, PACKAGES)):
        raise InputError(f"OpenVINO is not installed. Run: pip install {' '.join(PACKAGES)}")
    # Both report each import unless this package is absent, and have no switch for one process.
    modules: Any = sys.modules
    modules.setdefault(TELEMETRY, None)
    try:
        with quiet():
            return importlib.import_module(package)
    finally:
        if modules[TELEMETRY] is None:
            del modules[TELEMETRY]


@cache
def shared_core(openvino: Any) -> Any:
    """The process's one `Core`, which is never freed.

    On Linux each installs an alternate signal stack, and restores the previous one when it is freed.
    Two freed in the order of their creation leave an unmapped stack, and the next signal is a segfault.
    """
    return openvino.Core()
