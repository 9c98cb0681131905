"""Rewrites of a float ONNX graph that move constant factors into the weights of linear layers.

The graph computes the same function afterwards, with fewer passes over its activations.
"""

from collections import defaultdict

import numpy as np
from onnx import ModelProto, NodeProto, numpy_helper
from onnxruntime.quantization.onnx_model import ONNXModel

# A linear layer: its `MatMul`, and the `Add` of its bias.
Linear = tuple[NodeProto, NodeProto]


def fold_layer_scales(model: ModelProto) -> None:
    """Folds each constant factor that follows a linear layer, such as LayerScale, into that layer."""
    graph = _Graph(model)
    for product, add in filter(None, map(graph.linear, list(model.graph.node))):
        scaling = graph.only_reader(add, "Mul")
        weight, bias = graph.constant(product), graph.constant(add)
        if scaling and graph.constant_shape(scaling) == bias.shape:
            factors = graph.constant(scaling)
            graph.set_constant(product, weight * factors)
            graph.set_constant(add, bias * factors)
            add.output[0] = scaling.output[0]
            model.graph.node.remove(scaling)
    ONNXModel(model).clean_initializers()


def fold_norms(model: ModelProto) -> None:
    """Folds the scale and the shift of each LayerNorm into the linear layer that reads it."""
    graph = _Graph(model)
    for norm in model.graph.node:
        if norm.op_type != "LayerNormalization" or graph.constant_shape(norm) is None:
            continue
        product = graph.only_reader(norm, "MatMul")
        linear = product and graph.linear(product)
        affine = [numpy_helper.to_array(graph.stored[each]) for each in norm.input if each in graph.stored]
        if not (linear and len(affine) == len(norm.input) - 1 and affine[0].ndim == 1):
            continue
        (product, add), (scale, *shift) = linear, affine
        weight = graph.constant(product)
        if shift:
            graph.set_constant(add, graph.constant(add) + shift[0] @ weight)
        graph.set_constant(product, scale[:, None] * weight)
        # The operator needs a scale. Runtimes skip one that is all ones.
        del norm.input[2:]
        graph.set_constant(norm, np.ones_like(scale))
    ONNXModel(model).clean_initializers()


class _Graph:
    """Finds a graph's neighbouring nodes, and reads and replaces their constant inputs."""

    def __init__(self, model: ModelProto) -> None:
        self._graph = model.graph
        self.stored = {each.name: each for each in model.graph.initializer}
        self._outputs = {each.name for each in model.graph.output}
        self._readers = defaultdict(list)
        for node in model.graph.node:
            for name in node.input:
                self._readers[name].append(node)

    def only_reader(self, node: NodeProto, operator: str) -> NodeProto | None:
        """Returns the node that reads this one's output, if nothing else does and it has that operator."""
        readers = self._readers[node.output[0]]
        is_alone = len(readers) == 1 and node.output[0] not in self._outputs
        return readers[0] if is_alone and readers[0].op_type == operator else None

    def linear(self, node: NodeProto) -> Linear | None:
        """Returns the linear layer that begins at this node, if there is one and it has a bias."""
        if node.op_type != "MatMul" or node.input[1] not in self.stored:
            return None
        add, shape = self.only_reader(node, "Add"), tuple(self.stored[node.input[1]].dims)
        return (node, add) if add and len(shape) == 2 and self.constant_shape(add) == shape[1:] else None

    def constant_shape(self, node: NodeProto) -> tuple[int, ...] | None:
        return next((tuple(self.stored[each].dims) for each in node.input if each in self.stored), None)

    def constant(self, node: NodeProto) -> np.ndarray:
        return numpy_helper.to_array(self.stored[node.input[self._place(node)]])

    def set_constant(self, node: NodeProto, values: np.ndarray) -> None:
        """Gives the node a constant of its own, since other nodes may share the old one."""
        place, name = self._place(node), f"{node.output[0]}/folded{len(self.stored)}"
        self._graph.initializer.append(numpy_helper.from_array(values, name))
        self.stored[name], node.input[place] = self._graph.initializer[-1], name

    def _place(self, node: NodeProto) -> int:
        return next(place for place, name in enumerate(node.input) if name in self.stored)
