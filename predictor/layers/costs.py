"""Latency and size: the measured kernels, and what whole timed models show of the work between them."""

import numpy as np
from scipy.optimize import nnls

from vitprune.core.joint import LayerFacts
from vitprune.core.plan import INT4_BLOCK, PRECISIONS, Floats
from vitprune.predictor.layers.actions import LayerActions, Shapes

# Those of 4 bits include a scale and a zero point for each block of weights.
BYTES_PER_WEIGHT = np.array([4, 1, 0.5 + 4.5 / INT4_BLOCK, 2])
INT8 = PRECISIONS.index("int8")
# The weight of each term's prior, against the relative error of one timed model.
PRIOR_WEIGHT = 0.04


class Costs:
    """The cost model. All latencies are shares of the dense model's.

    The terms are the kernels at each precision; the activations that float and int8 layers write, and those
    that change precision; attention's own products; and a constant.
    """

    def __init__(self, actions: LayerActions) -> None:
        self._actions, profile = actions, actions.profile
        layers = profile.layers
        self._kernels = np.array([_bilinear(layer) for layer in layers]) / profile.latency_ms
        self._weights = np.array([layer.weights for layer in layers], dtype=float)
        rows = np.array([layer.rows for layer in layers], dtype=float)
        written = rows * [layer.outputs for layer in layers]
        self._written = written / written.sum()
        self._is_convolution = np.array([layer.is_convolution for layer in layers])
        heads = [group.name for group in profile.groups if group.kind == "heads"]
        attended = np.isin([layer.name for layer in layers], heads) * written * rows
        self._attended = attended / max(attended.sum(), 1)
        self._factors = self._fit()

    def latency_share(self, shapes: Shapes) -> Floats:
        return self._terms(shapes) @ self._factors

    def params_share(self, shapes: Shapes) -> Floats:
        return 1 - (self._weights - self._kept_weights(shapes)).sum(axis=-1) / self._actions.profile.params

    def size_bytes(self, shapes: Shapes) -> Floats:
        kept_bytes = BYTES_PER_WEIGHT[shapes.precisions] * self._kept_weights(shapes)
        saved = BYTES_PER_WEIGHT[0] * self._weights - kept_bytes
        return self._actions.profile.size_bytes - saved.sum(axis=-1)

    def _kept_weights(self, shapes: Shapes) -> Floats:
        return self._weights * shapes.inputs * shapes.outputs

    def _terms(self, shapes: Shapes) -> Floats:
        inputs, outputs, precisions, runs = shapes
        a, b, c, d = np.moveaxis(self._kernels[np.arange(len(self._actions)), precisions], -1, 0)
        kernels = runs * np.maximum(a + b * inputs + (c + d * inputs) * outputs, 0)
        written, is_int8 = runs * outputs * self._written, precisions == INT8
        # Only convolutions pass int8 activations on, and only to each other.
        stays_int8 = is_int8 & self._is_convolution
        converted = (stays_int8[..., 1:] != stays_int8[..., :-1]) * written[..., :-1]
        parts = [kernels * (precisions == index) for index in range(len(PRECISIONS))]
        parts += [written * ~is_int8, written * is_int8, converted, runs * outputs * self._attended]
        return np.stack([*(part.sum(axis=-1) for part in parts), np.ones(inputs.shape[:-1])], axis=-1)

    def _fit(self) -> Floats:
        actions = self._actions
        between = actions.profile.between_ms / actions.profile.latency_ms / (1 + self._attended.sum())
        prior = np.array([1.0] * len(PRECISIONS) + [between] * 4 + [0.0])
        rows = [
            self._terms(actions.shapes(actions.choices(each.plan))) * each.speedup
            for each in actions.profile.trials
            if each.speedup and each.plan.setting == actions.profile.setting
        ]
        matrix = np.vstack([*rows, PRIOR_WEIGHT * np.eye(len(prior))])
        return nnls(matrix, np.concatenate([np.ones(len(rows)), PRIOR_WEIGHT * prior]))[0]


def _bilinear(layer: LayerFacts) -> Floats:
    """For each precision, the terms for 1, inputs, outputs and both, fitted in relative error."""
    terms = np.zeros((len(PRECISIONS), 4))
    for index, precision in enumerate(PRECISIONS):
        timed = [
            (c.input_share, c.output_share, c.latency_ms) for c in layer.costs if c.precision == precision
        ]
        if timed:
            inputs, outputs, latency_ms = np.array(timed).T
            design = np.stack([np.ones_like(inputs), inputs, outputs, inputs * outputs], axis=1)
            terms[index] = np.linalg.lstsq(design / latency_ms[:, None], np.ones(len(timed)))[0]
    return terms
