"""How soon work starts on a large folder or set of shards, and in how much memory.

Each size runs in a fresh process: it imports vitprune, loads a small ViT and the data as a run does, and
classifies a first batch. The files were just written, so they come from the system's cache.
"""

import argparse
import io
import itertools
import multiprocessing
import resource
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES, SIDE, SHARD_IMAGES = 100, 32, 5_000


@dataclass(frozen=True)
class Start:
    """The peak memory after the imports, and after the first batch."""

    seconds: float
    imports_mb: float
    peak_mb: float


def jpegs(count: int) -> Iterator[tuple[int, bytes]]:
    rng = np.random.default_rng(0)
    for number in range(count):
        content = io.BytesIO()
        Image.fromarray(rng.integers(0, 256, (SIDE, SIDE, 3), dtype=np.uint8)).save(content, "JPEG")
        yield number, content.getvalue()


def write_folder(root: Path, count: int) -> None:
    for label in range(min(CLASSES, count)):
        (root / str(label)).mkdir()
    for number, content in jpegs(count):
        (root / str(number % CLASSES) / f"{number:08}.jpg").write_bytes(content)


def write_shards(root: Path, count: int) -> None:
    for shard, images in itertools.groupby(jpegs(count), lambda image: image[0] // SHARD_IMAGES):
        with tarfile.open(root / f"{shard:04}.tar", "w") as archive:
            for number, image in images:
                for extension, content in (("jpg", image), ("cls", b"%d" % (number % CLASSES))):
                    member = tarfile.TarInfo(f"{number:08}.{extension}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))


WRITERS = {"folder": write_folder, "shards": write_shards}


def start_work(data: Path) -> Start:
    started = time.perf_counter()
    # Imported here, for a user waits for them too.
    import timm

    import vitprune.pipeline  # noqa: F401
    from vitprune.core.config import Config
    from vitprune.core.progress import SILENT
    from vitprune.loading.load import load
    from vitprune.workload import Objects

    imports_mb = _peak_mb()
    model = timm.create_model("vit_tiny_patch16_224", img_size=SIDE, depth=2, num_classes=CLASSES)
    workload = load(Config(data=data), SILENT, Objects(model))
    workload.dense(workload.calibration.batch(8))
    return Start(time.perf_counter() - started, imports_mb, _peak_mb())


def measure(form: str, count: int) -> Start:
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        WRITERS[form](Path(folder), count)
        return process.submit(start_work, Path(folder)).result()


def _peak_mb() -> float:
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--forms", nargs="+", choices=WRITERS, default=list(WRITERS))
    flags = parser.parse_args()
    print("| Form | Images | Seconds to a batch | Peak memory | Against the first row | Beyond the imports |")
    print("|---|---|---|---|---|---|")
    for form in flags.forms:
        first = None
        for count in flags.images:
            start = measure(form, count)
            first = first or start
            print(
                f"| {form} | {count:,} | {start.seconds:.1f} | {start.peak_mb:.0f} MB | "
                f"{start.peak_mb / first.peak_mb:.2f}x | {start.peak_mb - start.imports_mb:.0f} MB |",
                flush=True,
            )


if __name__ == "__main__":
    main()
