"""A model's preprocessing in front of an OpenVINO model, so that its file takes decoded images."""

from typing import Any

from onnx import helper

from vitprune.core.card import Preprocessing
from vitprune.runtimes.onnx_export import IR_VERSION, OPSET
from vitprune.runtimes.onnx_preprocessing import preprocessing_graph
from vitprune.runtimes.openvino_imports import import_openvino, shared_core


def with_preprocessing(model: Any, settings: Preprocessing, floors_crop: bool) -> Any:
    """Returns a copy with the input `pixels`: uint8 images of any size, at the model's own batch size."""
    openvino, model = import_openvino(), model.clone()
    graph = helper.make_model(
        preprocessing_graph(settings, floors_crop),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
    )
    before = shared_core(openvino).read_model(graph.SerializeToString())
    shape = list(model.input().shape)
    before.reshape([shape[0], -1, -1, shape[1]])
    for node in before.get_ops():
        # OpenVINO's reader of ONNX drops the antialiasing, but the runtime has Pillow's own filters.
        if node.get_type_name() == "Interpolate" and settings.interpolation != "nearest":
            sides = openvino.opset13.gather(node.input_value(1), [2, 3], 0)
            resized = openvino.opset13.interpolate(
                node.input_value(0),
                sides,
                mode=f"{settings.interpolation}_pillow",
                shape_calculation_mode="sizes",
                cube_coeff=-0.5,
                axes=[2, 3],
            )
            node.output(0).replace(resized.output(0))
    # A fixed shape from here on keeps the kernels that the model was timed with.
    images = openvino.opset13.reshape(before.get_results()[0].input_value(0), shape, special_zero=False)
    for reader in model.input().get_target_inputs():
        reader.replace_source_output(images.output(0))
    return openvino.Model(model.get_results(), before.get_parameters(), model.get_friendly_name())
