"""Two classifiers as one ONNX graph, which runs the large one only if the small one is unsure."""

import onnx
from onnx import ModelProto, helper

# A single logit gets a 0 in front of it, for the other class.
GATE = """
    gate (float[batch, classes] small) => (float[batch, classes] logits)
    <float threshold = {{{threshold}}}, int64[4] pads = {{0, {padding}, 0, 0}}, int64[1] two = {{2}}>
    {{
        sure_logits = Flatten(small)
        padded = Pad(sure_logits, pads)
        probabilities = Softmax<axis = 1>(padded)
        greatest, places = TopK<axis = 1>(probabilities, two)
        first, second = Split<axis = 1, num_outputs = 2>(greatest)
        margins = Sub(first, second)
        is_unsure = Less(margins, threshold)
        least = ReduceMin<keepdims = 0>(margins)
        any_unsure = Less(least, threshold)
        logits = If(any_unsure) <
            then_branch = passed_on () => (float[batch, classes] mixed) {{
                large_logits = Flatten(large)
                mixed = Where(is_unsure, large_logits, sure_logits)
            }},
            else_branch = kept () => (float[batch, classes] same) {{ same = Identity(sure_logits) }}
        >
    }}"""


def with_fallback(small: ModelProto, large: ModelProto, threshold: float, outputs: int) -> ModelProto:
    """Joins two finished graphs. onnxruntime's tools would neither fuse nor quantize inside a branch."""
    first, second = (
        onnx.compose.add_prefix_graph(model.graph, prefix, rename_inputs=False)
        for model, prefix in ((small, "small/"), (large, "large/"))
    )
    gate = onnx.parser.parse_graph(GATE.format(threshold=float(threshold), padding=int(outputs == 1)))
    branch = next(each.g for each in gate.node[-1].attribute if each.name == "then_branch")
    gate.node[0].input[0], branch.node[0].input[0] = first.output[0].name, second.output[0].name
    branch.CopyFrom(
        helper.make_graph([*second.node, *branch.node], branch.name, [], branch.output, second.initializer)
    )
    nodes, weights = [*first.node, *gate.node], [*first.initializer, *gate.initializer]
    opsets = {each.domain: each for model in (small, large) for each in model.opset_import}
    return helper.make_model(
        helper.make_graph(nodes, "with_fallback", first.input, gate.output, weights),
        opset_imports=list(opsets.values()),
        ir_version=max(small.ir_version, large.ir_version),
    )
