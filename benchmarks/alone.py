"""Prints the mean milliseconds that a model's file takes for an image, in a process of its own.

It shares no code with vitprune, since it is the check of vitprune's timing. Its arguments are the file, the
number of threads, OpenVINO's precision hint, and a .npy file of preprocessed images.
"""

import itertools
import os
import sys
import time
from collections.abc import Callable

import numpy as np

WARM_UP_SECONDS = 1


def opened(file: str, threads: int, precision: str) -> Callable[[np.ndarray], object]:
    """Returns the model as a function of a batch."""
    if file.endswith(".xml"):
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
        import openvino

        settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision}
        return openvino.compile_model(file, "CPU", settings)
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file, options)
    return lambda batch: session.run(None, {"images": batch})


def main(file: str, threads: str, precision: str, images: str) -> None:
    model, batches = opened(file, int(threads), precision), np.load(images)[:, None]
    warm = time.perf_counter() + WARM_UP_SECONDS
    for batch in itertools.cycle(batches):
        model(batch)
        if time.perf_counter() > warm:
            break
    start = time.perf_counter()
    for batch in batches:
        model(batch)
    print(1000 * (time.perf_counter() - start) / len(batches))


if __name__ == "__main__":
    main(*sys.argv[1:])
