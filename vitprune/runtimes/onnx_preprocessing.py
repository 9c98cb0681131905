"""A model's preprocessing as ONNX operators, so that the file takes decoded images."""

import onnx
from onnx import ModelProto

from vitprune.core.card import Preprocessing
from vitprune.core.errors import InputError
from vitprune.runtimes.onnx_export import INPUT

# Pillow's filters: antialiased, with no weight outside the image, and with Keys' coefficient of -0.5.
FILTERS = {
    "bicubic": 'mode = "cubic", cubic_coeff_a = -0.5, antialias = 1, exclude_outside = 1',
    "bilinear": 'mode = "linear", antialias = 1, exclude_outside = 1',
    "nearest": 'mode = "nearest", nearest_mode = "round_prefer_ceil"',
}
PIXELS = "pixels"


def with_preprocessing(model: ModelProto, settings: Preprocessing, floors_crop: bool) -> ModelProto:
    """The model with the input `pixels`: uint8, of shape (batch, height, width, channels), at any size."""
    if settings.interpolation not in FILTERS:
        raise InputError(f"ONNX has no {settings.interpolation} filter. Leave out --with-preprocessing.")
    before = onnx.parser.parse_graph(_source(settings, floors_crop))
    before = onnx.compose.add_prefix_graph(
        before, "preprocessing/", rename_inputs=False, rename_outputs=False
    )
    graph = onnx.compose.merge_graphs(before, model.graph, [("normalised", INPUT)], name=model.graph.name)
    model.graph.CopyFrom(graph)
    return model


def _source(settings: Preprocessing, floors_crop: bool) -> str:
    """The steps of `predict_script.preprocess`. A negative pad crops, and a pad of 0 is the mean colour.

    Resize and Pad name every axis. onnxruntime ignores their `axes` when it moves the transpose of an
    int8 convolution through them.
    """
    channels, height, width = settings.input_size
    scaled = [int(side / settings.crop_pct) for side in (height, width)]
    if settings.crop_mode == "squash":
        resized = "resized = Identity(scaled)"
    else:
        is_truncated = settings.crop_mode == "center" and scaled[0] == scaled[1]
        resized = f"""
            ratios = Div(given, scaled)
            ratio = {"ReduceMax" if settings.crop_mode == "border" else "ReduceMin"}(ratios)
            exact = Div(given, ratio)
            epsilon = Constant<value = double {{1e-9}}>()
            nudged = Add(exact, epsilon)
            resized = {"Floor(nudged)" if is_truncated else "Round(exact)"}"""
    return f"""
        preprocessing (uint8[batch, height, width, {channels}] {PIXELS})
            => (float[batch, {channels}, {height}, {width}] normalised)
        <double[2] scaled = {{{scaled[0]}, {scaled[1]}}}, double[2] wanted = {{{height}, {width}}},
         double two = {{2}}, double zero = {{0}}, double[2] no_pads = {{0, 0}},
         int64[1] planes_count = {{{channels}}}, float black = {{0}}, float white = {{255}},
         float[{channels}, 1, 1] mean = {{{", ".join(str(255.0 * each) for each in settings.mean)}}},
         float[{channels}, 1, 1] std = {{{", ".join(str(255.0 * each) for each in settings.std)}}}>
        {{
            size = Shape<start = 1, end = 3>({PIXELS})
            given = Cast<to = 11>(size)
            {resized}
            images_count = Shape<end = 1>({PIXELS})
            sides = Cast<to = 7>(resized)
            sizes = Concat<axis = 0>(images_count, planes_count, sides)
            planes = Transpose<perm = [0, 3, 1, 2]>({PIXELS})
            floats = Cast<to = 1>(planes)
            smaller = Resize<{FILTERS[settings.interpolation]}>(floats, , , sizes)
            rounded = Round(smaller)
            clipped = Clip(rounded, black, white)
            centred = Sub(clipped, mean)
            whole = Div(centred, std)
            excess = Sub(resized, wanted)
            half = Div(excess, two)
            crop = {"Floor" if floors_crop else "Round"}(half)
            pad = Ceil(half)
            is_short = Less(excess, zero)
            first = Where(is_short, pad, crop)
            leading = Neg(first)
            trailing = Sub(first, excess)
            amounts = Concat<axis = 0>(no_pads, leading, no_pads, trailing)
            pads = Cast<to = 7>(amounts)
            normalised = Pad(whole, pads)
        }}"""
