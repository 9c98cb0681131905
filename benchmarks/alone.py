"""Prints the median milliseconds of one model file, called back to back in a process of its own.

It shares no code with vitprune, since it is the check of vitprune's timing. A model with a fallback takes a
time that depends on the image. Give it a .npy file of preprocessed images, and it gets the mean over those.
"""

import os
import statistics
import sys
import timeit
from collections.abc import Callable
from functools import partial

import numpy as np

WARM_UP_CALLS = 100


def opened(file: str, threads: int, precision: str) -> tuple[Callable[[np.ndarray], object], list[int]]:
    """Returns the model as a function of a batch, and the shape of its images."""
    if file.endswith(".xml"):
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
        import openvino

        settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision}
        model = openvino.compile_model(file, "CPU", settings)
        return model, list(model.input().shape)[1:]
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file, options)
    return lambda batch: session.run(None, {"images": batch}), session.get_inputs()[0].shape[1:]


def main(file: str, threads: str, precision: str, seconds: str, images: str | None = None) -> None:
    model, shape = opened(file, int(threads), precision)
    call = partial(model, np.random.default_rng(0).standard_normal((1, *shape), np.float32))
    calls = round(float(seconds) * WARM_UP_CALLS / timeit.timeit(call, number=WARM_UP_CALLS))
    if images:
        times = [timeit.timeit(partial(model, each[None]), number=1) for each in np.load(images)]
        print(f"Mean: {1000 * statistics.mean(times)} ms")
    else:
        print(f"Median: {1000 * statistics.median(timeit.repeat(call, number=1, repeat=calls))} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
