"""Times the models beside this file on this machine, and writes its latency table for vitprune.

It needs NumPy and the models' runtime, which is onnxruntime for .onnx files and OpenVINO for .xml files.
Run it while nothing else uses the machine.
"""

import argparse
import json
import os
import platform
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

# The list of the models, and the one file that holds all their weights.
MANIFEST, WEIGHTS = "bundle.json", "weights.bin"
# As in vitprune, a block is so many seconds of consecutive calls, and a round has a block of each model.
BLOCK_SECONDS, ROUNDS = 0.06, 9
# A small device has memory for only a few models beside the dense one.
OPEN_MODELS = 4

Call = Callable[[], object]


def open_onnx(path: Path, images: np.ndarray, threads: int, precision: str) -> Call:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    feed = {session.get_inputs()[0].name: images}
    return lambda: session.run(None, feed)


def open_openvino(path: Path, images: np.ndarray, threads: int, precision: str) -> Call:
    # OpenVINO reports each import to its makers, unless this package seems to be absent.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    core = openvino.Core()
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": precision,
    }
    model = core.compile_model(core.read_model(path, path.with_name(WEIGHTS)), "CPU", settings)
    request = model.create_infer_request()
    return lambda: request.infer([images], share_inputs=True)


def open_model(path: Path, shape: Sequence[int], threads: int, precision: str) -> Call:
    """Returns a function that runs a model once, on noise."""
    runtime, opener = ("openvino", open_openvino) if path.suffix == ".xml" else ("onnxruntime", open_onnx)
    try:
        return opener(path, np.random.default_rng(0).standard_normal(shape, np.float32), threads, precision)
    except ImportError:
        sys.exit(f"These models run on {runtime}. Install it with: pip install {runtime}")
    # The runtimes' errors share no narrower base class.
    except Exception as error:
        sys.exit(f"Cannot open {path}: {error}\nCopy the whole folder again, or upgrade {runtime}.")


def block_ms(call: Call) -> float:
    """Returns the median milliseconds of a block's calls."""
    times = [time.perf_counter()]
    while times[-1] - times[0] < BLOCK_SECONDS:
        call()
        times.append(time.perf_counter())
    return 1000 * float(np.median(np.diff(times)))


def time_rounds(calls: Sequence[Call]) -> np.ndarray:
    """Returns milliseconds, with a row for each round and a column for each model."""
    rng, times_ms = np.random.default_rng(0), np.zeros((ROUNDS, len(calls)))
    for row in times_ms:
        for model in rng.permutation(len(calls)):
            _warm_up, row[model] = block_ms(calls[model]), block_ms(calls[model])
    return times_ms


def measure(folder: Path, bundle: dict[str, Any], threads: int) -> dict[str, Any]:
    """Returns the bundle's table, with this machine's times in it."""
    dense, *models = bundle["models"]
    table, speedups, dense_ms = bundle["table"], [], []

    def opened(model: dict[str, Any]) -> Call:
        return open_model(folder / model["file"], model["shape"], threads, bundle["precision"])

    reference = opened(dense)
    for start in range(0, len(models), OPEN_MODELS):
        print(f"Timed {start} of {len(models)} models", file=sys.stderr, flush=True)
        times_ms = time_rounds([reference, *map(opened, models[start : start + OPEN_MODELS])])
        # A slowdown of the machine cancels in the ratios within a round.
        speedups += np.median(times_ms[:, :1] / times_ms[:, 1:], axis=0).tolist()
        dense_ms += times_ms[:, 0].tolist()
    profile, timed = table["profile"], list(zip(models, speedups, strict=True))
    profile["timings"] = [{"plan": each["plan"], "speedup": ratio} for each, ratio in timed if "plan" in each]
    table["baselines"] = {each["baseline"]: ratio for each, ratio in timed if "baseline" in each}
    # The kernels keep the shares that they had where the bundle was made. The whole models correct those.
    scale = float(np.median(dense_ms)) / profile["latency_ms"]
    for each in (profile, *(cost for layer in profile["layers"] for cost in layer["costs"])):
        each["latency_ms"] *= scale
    profile["between_ms"] *= scale
    profile["deployment"]["threads"] = threads
    return table | {"machine": f"{platform.system()} on {platform.machine()}"}


def main() -> None:
    folder = Path(__file__).parent
    try:
        bundle = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot read {folder / MANIFEST}: {error}. Copy the whole folder again.")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    parser, threads = argparse.ArgumentParser(description=__doc__), bundle["threads"] or cores
    parser.add_argument("--num-threads", type=int, default=threads, help="as served (default: %(default)s)")
    parser.add_argument("--out", type=Path, default=Path("latency.json"), help="(default: %(default)s)")
    flags = parser.parse_args()
    if flags.num_threads < 1:
        parser.error("--num-threads is at least 1")
    if flags.out.is_dir() or not os.access(flags.out.parent, os.W_OK):
        parser.error(f"--out {flags.out} cannot be written. Name a file in a writable folder")
    table = measure(folder, bundle, flags.num_threads)
    flags.out.write_text(json.dumps(table), encoding="utf-8")
    print(f"Measured: the dense model takes {table['profile']['latency_ms']:.2f} ms.")
    print(f"Copy {flags.out} back, and give it to vitprune as --latency-table.")


if __name__ == "__main__":
    main()
