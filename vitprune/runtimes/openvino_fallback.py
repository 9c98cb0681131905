"""Two classifiers as one OpenVINO model, which runs the large one only if the small one is unsure."""

from typing import Any

import numpy as np

from vitprune.runtimes.openvino_imports import import_openvino


def with_fallback(small: Any, large: Any, threshold: float) -> Any:
    """Joins two finished models, which take one image at a time."""
    openvino, small, large = import_openvino(), small.clone(), large.clone()
    ops = openvino.opset13
    sure, passed = (
        ops.reshape(each.get_results()[0].input_value(0), [1, -1], special_zero=False)
        for each in (small, large)
    )
    # A single logit gets a 0 in front of it, for the other class.
    padded = ops.pad(sure, [0, int(sure.shape[1] == 1)], [0, 0], "constant")
    greatest = ops.topk(ops.softmax(padded, 1), 2, 1, "max", "value").output(0)
    margin = ops.reduce_sum(ops.multiply(greatest, np.array([1, -1], np.float32)), [0, 1])
    branch = ops.if_op(ops.less(margin, np.float32(threshold)).output(0))
    kept = ops.parameter(sure.shape, np.float32)
    results = ops.result(passed), ops.result(kept)
    branch.set_then_body(openvino.Model([results[0]], large.get_parameters()))
    branch.set_else_body(openvino.Model([results[1]], [kept]))
    branch.set_input(small.get_parameters()[0].output(0), large.get_parameters()[0], None)
    branch.set_input(sure.output(0), None, kept)
    return openvino.Model([branch.set_output(*results)], small.get_parameters(), "with_fallback")
