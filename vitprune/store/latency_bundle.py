"""The folder of `vitprune latency --bundle`: models to time, and a script that needs no torch to do so."""

import hashlib
import json
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import onnx
from onnx.external_data_helper import set_external_data

from vitprune.core import measure_script
from vitprune.core.card import ONNX, OPENVINO
from vitprune.core.deployment import PRECISION_HINTS
from vitprune.core.measure_script import MANIFEST, WEIGHTS
from vitprune.core.plan import Plan
from vitprune.core.profile import LatencyTable
from vitprune.core.scratch import scratch_folder
from vitprune.core.storage import FORMAT_VERSION, as_fields, staged_folder, to_json
from vitprune.runtimes.base import Engine

SCRIPT = "measure.py"
# onnxruntime needs a small tensor, such as a shape, inside the graph. Its kernels want aligned weights.
MIN_SHARED_BYTES, ALIGNMENT = 1_024, 64


class Bundled(NamedTuple):
    """A model to time, the shape of its batch, and the plan or the baseline that it stands for."""

    engine: Engine
    shape: tuple[int, ...]
    subject: Plan | str


def write_bundle(out: Path, table: LatencyTable, models: Iterable[Bundled], threads: int | None) -> None:
    """Writes the bundle of a table that has no timings yet. The first of the models is the dense one."""
    deployment, listed = table.profile.deployment, list[dict[str, Any]]()
    file, share = (OPENVINO, _shared_xml) if deployment.runtime == "openvino" else (ONNX, _shared_onnx)
    with staged_folder(out) as folder, (folder / WEIGHTS).open("wb") as opened:
        weights = _SharedWeights(opened)
        for number, (engine, shape, subject) in enumerate(models):
            with scratch_folder() as scratch:
                engine.save(path := Path(scratch, file), {})
                (folder / (name := f"{number}{path.suffix}")).write_bytes(share(path, weights))
            named = {"plan": as_fields(subject)} if isinstance(subject, Plan) else {"baseline": subject}
            listed.append({"file": name, "shape": shape, **named})
        manifest = {
            "format_version": FORMAT_VERSION,
            "threads": threads,
            "precision": PRECISION_HINTS[deployment.dtype],
            "models": listed,
            "table": json.loads(to_json(table)),
        }
        (folder / MANIFEST).write_text(json.dumps(manifest), encoding="utf-8")
        shutil.copyfile(measure_script.__file__, folder / SCRIPT)


class _SharedWeights:
    """A file that holds each distinct tensor once. Most of the models differ in few of their weights."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._offsets = file, dict[bytes, int]()

    def offset_of(self, content: bytes) -> int:
        if (key := hashlib.sha256(content).digest()) not in self._offsets:
            self._offsets[key] = self._file.tell()
            self._file.write(content + bytes(-len(content) % ALIGNMENT))
        return self._offsets[key]


def _shared_onnx(path: Path, weights: _SharedWeights) -> bytes:
    graph = onnx.load(path)
    for tensor in graph.graph.initializer:
        if len(content := tensor.raw_data) >= MIN_SHARED_BYTES:
            set_external_data(tensor, WEIGHTS, weights.offset_of(content), len(content))
            tensor.ClearField("raw_data")
    return graph.SerializeToString()


def _shared_xml(path: Path, weights: _SharedWeights) -> bytes:
    content = path.with_suffix(".bin").read_bytes()

    def moved(match: re.Match[bytes]) -> bytes:
        offset, size = map(int, match.groups())
        return b'offset="%d" size="%d"' % (weights.offset_of(content[offset : offset + size]), size)

    return re.sub(rb'offset="(\d+)" size="(\d+)"', moved, path.read_bytes())
