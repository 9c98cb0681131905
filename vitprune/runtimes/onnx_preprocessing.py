"""A model's preprocessing as ONNX operators, so that a file takes decoded images."""

import math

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
PIXELS, NORMALISED = "pixels", "normalised"


def with_preprocessing(model: ModelProto, settings: Preprocessing, floors_crop: bool) -> ModelProto:
    """Gives the model the input `pixels`: uint8, of shape (batch, height, width, channels), at any size."""
    before = preprocessing_graph(settings, floors_crop)
    graph = onnx.compose.merge_graphs(before, model.graph, [(NORMALISED, INPUT)], name=model.graph.name)
    model.graph.CopyFrom(graph)
    return model


def preprocessing_graph(settings: Preprocessing, floors_crop: bool) -> onnx.GraphProto:
    """Returns the steps of `predict_script.preprocess` as a graph, from `pixels` to `normalised`."""
    if settings.interpolation not in FILTERS:
        raise InputError(f"ONNX has no {settings.interpolation} filter. Leave out --with-preprocessing.")
    if settings.white_level:
        raise InputError("--with-preprocessing takes 8-bit images, and this model deeper ones. Leave it out.")
    graph = onnx.parser.parse_graph(_source(settings, floors_crop))
    used = {name for node in graph.node for name in node.input}
    # onnxruntime would warn of each constant that this preprocessing does not need.
    for unused in [each for each in graph.initializer if each.name not in used]:
        graph.initializer.remove(unused)
    return onnx.compose.add_prefix_graph(graph, "preprocessing/", rename_inputs=False, rename_outputs=False)


def _source(settings: Preprocessing, floors_crop: bool) -> str:
    """Writes the graph in ONNX's text form. A negative pad crops, and a pad of 0 is the mean colour.

    Sizes are computed in whole numbers, which a runtime in 16 bits does not round. Resize and Pad name every
    axis, since onnxruntime ignores their `axes` when it moves the transpose of an int8 convolution past them.
    """
    channels, height, width = settings.input_size
    scaled = [int(side / settings.crop_pct) for side in (height, width)]
    is_reversed = settings.bgr and channels == 3
    colours = "Gather<axis = 1>(unordered, reversed)" if is_reversed else "Identity(unordered)"
    common = math.gcd(*scaled)
    if settings.crop_mode == "squash":
        resized = "resized = Identity(scaled)"
    else:
        is_truncated = settings.crop_mode == "center" and scaled[0] == scaled[1]
        # Each side's ratio to its scaled length is a fraction over the common denominator `unit`.
        resized = f"""
            ratios = Mul(given, swapped)
            ratio = {"ReduceMax" if settings.crop_mode == "border" else "ReduceMin"}(ratios)
            stretched = Mul(given, unit)
            {"resized = Div(stretched, ratio)" if is_truncated else _rounded("resized", "stretched", "ratio")}
        """
    return f"""
        preprocessing (uint8[batch, height, width, {channels}] {PIXELS})
            => (float[batch, {channels}, {height}, {width}] {NORMALISED})
        <int64[2] scaled = {{{scaled[0]}, {scaled[1]}}}, int64[2] wanted = {{{height}, {width}}},
         int64[2] swapped = {{{scaled[1] // common}, {scaled[0] // common}}},
         int64 unit = {{{math.lcm(*scaled)}}}, int64 two = {{2}}, int64 zero = {{0}},
         int64[2] no_pads = {{0, 0}}, int64[1] planes_count = {{{channels}}},
         int64[3] reversed = {{2, 1, 0}}, float black = {{0}}, float white = {{255}},
         float[{channels}, 1, 1] mean = {{{", ".join(str(255.0 * each) for each in settings.mean)}}},
         float[{channels}, 1, 1] std = {{{", ".join(str(255.0 * each) for each in settings.std)}}}>
        {{
            given = Shape<start = 1, end = 3>({PIXELS})
            {resized}
            images_count = Shape<end = 1>({PIXELS})
            sizes = Concat<axis = 0>(images_count, planes_count, resized)
            planes = Transpose<perm = [0, 3, 1, 2]>({PIXELS})
            unordered = Cast<to = 1>(planes)
            floats = {colours}
            smaller = Resize<{FILTERS[settings.interpolation]}>(floats, , , sizes)
            rounded = Round(smaller)
            clipped = Clip(rounded, black, white)
            centred = Sub(clipped, mean)
            whole = Div(centred, std)
            excess = Sub(resized, wanted)
            long = Max(excess, zero)
            short = Sub(long, excess)
            pad = Div(short, two)
            {"crop = Div(long, two)" if floors_crop else _rounded("crop", "long", "two")}
            leading = Sub(pad, crop)
            added = Sub(wanted, resized)
            trailing = Sub(added, leading)
            pads = Concat<axis = 0>(no_pads, leading, no_pads, trailing)
            {NORMALISED} = Pad(whole, pads)
        }}"""


def _rounded(name: str, dividend: str, divisor: str) -> str:
    """Writes a division that rounds as Python does: up past a half, and at a half to the even number."""
    return f"""
        {name}_floor = Div({dividend}, {divisor})
        {name}_rest = Mod({dividend}, {divisor})
        {name}_odd = Mod({name}_floor, two)
        {name}_twice = Mul({name}_rest, two)
        {name}_nudged = Add({name}_twice, {name}_odd)
        {name}_is_up = Greater({name}_nudged, {divisor})
        {name}_up = Cast<to = 7>({name}_is_up)
        {name} = Add({name}_floor, {name}_up)"""
