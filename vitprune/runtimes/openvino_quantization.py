"""Static int8 for OpenVINO, by NNCF's post-training quantization."""

import io
import math
from collections.abc import Collection, Sequence
from contextlib import redirect_stdout
from typing import Any

from vitprune.core.errors import InputError, first_line
from vitprune.runtimes.onnx_export import quiet
from vitprune.runtimes.openvino_imports import import_openvino

PRODUCTS = ("MatMul", "Convolution", "GroupConvolution", "Einsum")
# NNCF's default of 0.95 doubled the error on DINOv2. Below 0, SmoothQuant is off.
SMOOTHING, NO_SMOOTHING = 0.5, -1


def plain(model: Any, batches: Sequence[Any], is_transformer: bool) -> Any:
    """Quantizes with NNCF's defaults, but for the 7-bit weights that every file here has."""
    kind = import_openvino("nncf").ModelType.TRANSFORMER if is_transformer else None
    return _quantize(model, batches, {}, model_type=kind)


def of_layers(model: Any, batches: Sequence[Any], layers: Collection[str], smooths: bool) -> Any:
    """Only these layers. Attention's own products stay in float, where int8 adds error and saves no time."""
    nncf = import_openvino("nncf")
    model = _with_einsum(model) if smooths else model
    products = {
        each.get_friendly_name(): each.get_type_name()
        for each in model.get_ops()
        if each.get_type_name() in PRODUCTS
    }
    chosen = {name for name in products if name.removesuffix("/WithoutBiases") in layers}
    is_transformer = 2 * sum(products[name] == "MatMul" for name in chosen) > len(chosen)
    advanced = {
        "disable_bias_correction": is_transformer,
        "smooth_quant_alphas": nncf.AdvancedSmoothQuantParameters(
            matmul=SMOOTHING if smooths else NO_SMOOTHING
        ),
    }
    return _quantize(
        model,
        batches,
        advanced,
        model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
        ignored_scope=nncf.Scope(names=sorted(products.keys() - chosen), validate=False),
    )


def pooled_layers(model: Any) -> set[str]:
    """The linear layers that read one token or two of each image, such as the head."""
    most_rows = 2 * model.input().shape[0]
    products = (each for each in model.get_ops() if each.get_type_name() == "MatMul")
    shapes = {each.get_friendly_name(): each.output(0).get_partial_shape() for each in products}
    return {
        name
        for name, shape in shapes.items()
        if shape.is_static and math.prod(list(shape.to_shape())[:-1]) <= most_rows
    }


def _with_einsum(model: Any) -> Any:
    """A copy with `Einsum` for each product by stacked weights, where SmoothQuant would fail."""
    model = model.clone()
    for each in model.get_ops():
        if each.get_type_name() == "MatMul" and _is_stacked_constant(each.input_value(1)):
            left, right = "dn" if each.get_transpose_a() else "nd", "ed" if each.get_transpose_b() else "de"
            einsum = import_openvino().opset13.einsum(each.input_values(), f"...{left},...{right}->...ne")
            each.output(0).replace(einsum.output(0))
    return model


def _is_stacked_constant(output: Any) -> bool:
    node = output.get_node()
    while node.get_type_name() in ("Reshape", "Transpose"):
        node = node.input_value(0).get_node()
    return node.get_type_name() == "Constant" and len(output.get_shape()) == 3


def _quantize(model: Any, batches: Sequence[Any], advanced: dict[str, Any], **options: Any) -> Any:
    nncf = import_openvino("nncf")
    # Without VNNI, products of full 8-bit weights saturate. With 7 bits, one file is right on every CPU.
    options["advanced_parameters"] = nncf.AdvancedQuantizationParameters(
        overflow_fix=nncf.OverflowFix.ENABLE, **advanced
    )
    try:
        # It draws progress bars on standard output.
        with quiet(), redirect_stdout(io.StringIO()):
            return nncf.quantize(model, nncf.Dataset(batches), subset_size=len(batches), **options)
    # NNCF's errors share no narrower base class.
    except Exception as error:
        raise InputError(
            f"NNCF cannot quantize the model: {first_line(error)}. Choose another --runtime."
        ) from error
