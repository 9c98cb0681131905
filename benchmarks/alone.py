"""Prints the median milliseconds of one model file, called back to back in a process of its own.

It shares no code with vitprune, since it is the check of vitprune's timing.
"""

import os
import statistics
import sys
import timeit
from collections.abc import Callable
from functools import partial

import numpy as np

WARM_UP_CALLS = 100


def opened(file: str, threads: int, precision: str) -> Callable[[], object]:
    """Returns one call of the model, on a random image."""
    if file.endswith(".xml"):
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
        import openvino

        settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision}
        model = openvino.compile_model(file, "CPU", settings)
        return partial(model, np.random.default_rng(0).standard_normal(model.input().shape, np.float32))
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file, options)
    image = np.random.default_rng(0).standard_normal((1, *session.get_inputs()[0].shape[1:]), np.float32)
    return partial(session.run, None, {"images": image})


def main(file: str, threads: str, precision: str, seconds: str) -> None:
    call = opened(file, int(threads), precision)
    calls = round(float(seconds) * WARM_UP_CALLS / timeit.timeit(call, number=WARM_UP_CALLS))
    print(f"Median: {1000 * statistics.median(timeit.repeat(call, number=1, repeat=calls))} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
