"""The hashes of a run's delivered files, and the check that the files are still those that were measured."""

import hashlib
import json
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import onnx
from safetensors import safe_open

from vitprune.core.card import CARD, FALLBACK, ONNX, OPENVINO, WEIGHTS
from vitprune.core.errors import InputError
from vitprune.core.result import Result, Step
from vitprune.core.scratch import utf8_path
from vitprune.core.storage import read_document, read_json
from vitprune.store.run_folder import RESULT, STEPS

# Each model file, with those that it cannot be opened without.
PARTS = {CARD: (), WEIGHTS: (), ONNX: (f"{ONNX}.data",), OPENVINO: ("model.bin",)}


def hash_files(run: Path, steps: Iterable[Step] = ()) -> dict[str, str]:
    folders = ["", f"{FALLBACK}/", *(step_prefix(each.number) for each in steps)]
    names = (folder + each for folder in folders for name in PARTS for each in (name, *PARTS[name]))
    return {name: _hash(run / name) for name in names if (run / name).is_file()}


def step_prefix(number: int) -> str:
    return f"{STEPS}/{number}/"


def faults(run: Path, result: Result, names: Collection[str] = PARTS, prefix: str = "") -> dict[str, str]:
    """The fault of each of these delivered files that has one. A run of release 1 has no hashes."""
    if not result.verified_file:
        return {}
    delivered = result.files or dict.fromkeys((CARD, WEIGHTS, ONNX), "")
    found = {}
    for name in names:
        for part in (prefix + each for each in (name, *PARTS[name])):
            if part in delivered and (fault := _fault(run / part, delivered[part])):
                found[name] = f"{part} {fault}"
    return found


def check_files(run: Path, names: Sequence[str], prefix: str = "") -> None:
    """Refuses a file that is not the delivered one. A model's files also serve without their run's result."""
    result = None
    with suppress(InputError):
        result = read_json(run / RESULT, Result)
    if result and (found := faults(run, result, names, prefix)):
        raise InputError(
            f"In {run}, {' and '.join(found.values())}. {advice(found if not prefix else PARTS)}"
        )


def advice(damaged: Collection[str]) -> str:
    if WEIGHTS in damaged:
        return "Copy the run again, or make a new one."
    return "Copy the run again, or repeat its command with --resume, which rebuilds that."


def _fault(path: Path, expected: str) -> str | None:
    if not path.is_file():
        return "is missing"
    try:
        if expected:
            return None if _hash(path) == expected else "has changed since it was measured"
        with utf8_path(path) as opened:
            if path.name == ONNX:
                onnx.load(opened, load_external_data=False).graph.output[0]
            elif path.name == WEIGHTS:
                safe_open(opened, "numpy")
            else:
                read_document(path)
    # The readers share no narrower base class.
    except Exception:
        return "is damaged"
    return None


def _hash(path: Path) -> str:
    """JSON is hashed by its content, since Git and editors change its line ends."""
    if path.suffix == ".json":
        return hashlib.sha256(json.dumps(read_document(path), sort_keys=True).encode()).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
