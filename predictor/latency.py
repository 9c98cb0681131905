"""The latency and the size of any plan, from each layer's kernel times and a few whole timed models.

A kernel alone runs from a warm cache and is fused with nothing. So the latency is a sum of *terms*, each
with a factor that non-negative least squares fits to the whole models.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
from scipy.optimize import nnls

from vitprune.core.layout import KernelCost
from vitprune.core.plan import INT4_BLOCK, PRECISIONS, Floats, Plan
from vitprune.predictor.units import INT8, Shapes, Units

# At each precision. Those of 4 bits include a scale and a zero point for each block of weights.
BYTES_PER_WEIGHT = np.array([4, 1, 0.5 + 4.5 / INT4_BLOCK, 2])
# The weight of each factor's prior, against the relative error of one timed model.
PRIOR_WEIGHT = 0.04
# The weight of a model that was timed under another setting than the profile's.
OTHER_SETTING_WEIGHT = 0.3
# The priors of an attention layer's time for the class token alone, as a share of its kernels' time for
# all tokens, and of the time that merging in every block takes, as a share of the model's.
CLASS_ATTENTION_SHARE, MERGES_SHARE = 0.2, 0.1


class LatencyModel:
    """Predicts a plan's latency, as a share of the dense float model's, and its size.

    A layer's time is bilinear in the shares of its inputs and outputs. It has one such formula for each
    precision, and another once its tokens are *dead*: the head reads only the class token, and no later
    attention layer reads the others.
    """

    def __init__(self, units: Units) -> None:
        self._units, self._profile = units, (profile := units.profile)
        layers, self._live = profile.layers, profile.layout and profile.layout.live_tokens
        fits = [_kernel_fits(layer.costs) for layer in layers]
        self._kernels = np.array([formulas for formulas, _ in fits]) / profile.latency_ms
        self._row_curves = [curves for _, curves in fits]
        self._weights = np.array([layer.weights for layer in layers], dtype=float)
        self._rows = np.array([layer.rows for layer in layers], dtype=float)
        written = self._rows * [layer.outputs for layer in layers]
        self._written = written / written.sum()
        self._is_convolution = np.array([layer.is_convolution for layer in layers])
        self._sites = np.array([-2 if layer.site is None else layer.site for layer in layers])
        self._terms = {profile.setting: self._terms_under(profile.setting)}
        self._set_factors(self._fit())

    def latency_share(self, shapes: Shapes) -> Floats:
        converted, constant = self.factors[-2:]
        return self._sum(self._formulas, shapes) + converted * self._converted(shapes) + constant

    def speedup(self, plan: Plan, drops_dead_tokens: bool = True) -> float:
        """Returns the speed-up of any plan, under its own setting."""
        return float(1 / (self._columns([plan], drops_dead_tokens)[0] @ self.factors))

    def params_share(self, shapes: Shapes) -> Floats:
        return 1 - (1 - shapes.inputs * shapes.outputs) @ self._weights / self._profile.params

    def size_share(self, shapes: Shapes) -> Floats:
        saved = BYTES_PER_WEIGHT[0] - BYTES_PER_WEIGHT[shapes.precisions] * shapes.inputs * shapes.outputs
        return 1 - saved @ self._weights / self._profile.size_bytes

    def scaled(self, ratios: Floats) -> "LatencyModel":
        """Returns a model whose factors are so many times these, and in which the uncut model is as fast."""
        other, uncut = copy.copy(self), self._units.shapes(self._units.dense)
        other._set_factors(self.factors * ratios)
        other._set_factors(other.factors * self.latency_share(uncut) / other.latency_share(uncut))
        return other

    def _set_factors(self, factors: Floats) -> None:
        self.factors = factors
        self._formulas = np.tensordot(factors[:-2], self._terms[self._profile.setting], 1)

    def _fit(self) -> Floats:
        profile, has_attention = self._profile, (self._sites % 2 == 0)[self._sites >= 0].any()
        between = profile.between_ms / profile.latency_ms / (1 + has_attention)
        merges = MERGES_SHARE * (self._kernels[:, 0].sum() + between)
        prior = np.array(
            [*[1] * len(PRECISIONS), *[between] * 3, CLASS_ATTENTION_SHARE, merges, 0, between, 0]
        )
        if not profile.timings:
            return prior
        plans = [each.plan for each in profile.timings]
        is_own = np.array([plan.in_float.setting == profile.setting for plan in plans])
        weights = np.where(is_own, 1, OTHER_SETTING_WEIGHT)
        rows = self._columns(plans) * (weights * [each.speedup for each in profile.timings])[:, None]
        matrix = np.vstack([rows, PRIOR_WEIGHT * np.eye(len(prior))])
        return nnls(matrix, np.concatenate([weights, PRIOR_WEIGHT * prior]))[0]

    def _columns(self, plans: Sequence[Plan], drops_dead_tokens: bool = True) -> Floats:
        """Returns each term of each plan, before its factor."""
        rows = []
        for plan in plans:
            if (setting := plan.in_float.setting) not in self._terms:
                self._terms[setting] = self._terms_under(setting)
            shapes = self._units.shapes_of([plan])
            shapes = shapes if drops_dead_tokens else shapes._replace(last_attention=np.array([np.inf]))
            rows.append([*self._sum(self._terms[setting], shapes)[:, 0], self._converted(shapes)[0], 1])
        return np.array(rows)

    def _sum(self, formulas: Floats, shapes: Shapes) -> Floats:
        """Adds up the layers' times. `formulas` ends in the axes: coefficient, dead, layer, precision."""
        is_dead = self._sites // 2 >= shapes.last_attention[..., None]
        layers = is_dead * len(self._sites) + np.arange(len(self._sites))
        places = layers * len(PRECISIONS) + shapes.precisions
        flat = formulas.reshape(*formulas.shape[:-3], -1)
        a, b, c, d = (flat[..., each, :].take(places, axis=-1) for each in range(4))
        times = a + b * shapes.inputs + (c + d * shapes.inputs) * shapes.outputs
        return (np.maximum(times, 0) * shapes.runs).sum(axis=-1)

    def _converted(self, shapes: Shapes) -> Floats:
        """The activations that change their precision. Only convolutions pass int8 on, to each other."""
        stays_int8 = (shapes.precisions == INT8) & self._is_convolution
        changes = (stays_int8[..., 1:] != stays_int8[..., :-1]) * self._written[:-1]
        return ((shapes.runs * shapes.outputs)[..., :-1] * changes).sum(axis=-1)

    def _terms_under(self, setting: Plan) -> Floats:
        """Returns the formulas of all terms but the last two, which belong to no layer.

        They are the kernels at each precision, the activations that float and int8 layers write,
        attention's own products, attention for the class token alone, merges, and an overhead for each layer.
        """
        alive, merges = self._row_shares(setting)
        shares = np.stack([alive, np.minimum(alive, (self._live or np.inf) / self._rows)])
        terms = np.zeros((len(PRECISIONS) + 6, 4, 2, len(alive), len(PRECISIONS)))
        *kernels, in_float, in_int8, products, class_attention, merging, overhead = terms
        for layer, curves in enumerate(self._row_curves):
            for precision, curve in curves.items():
                scale = np.interp(shares[:, layer], *curve)
                kernels[precision][:, :, layer, precision] = self._kernels[layer, precision, :, None] * scale
        in_float[2], in_int8[2, ..., INT8] = (self._written * shares)[..., None], self._written * shares
        in_float[2, ..., INT8] = 0
        is_attention = (self._sites >= 0) & (self._sites % 2 == 0)
        is_first = np.diff(self._sites, prepend=-2) != 0
        attended = is_attention * is_first * self._written * self._rows
        products[2] = (attended * shares**2 / max(attended.sum(), 1e-12))[..., None]
        all_tokens = is_attention * alive * self._kernels[:, 0].sum(-1)
        class_attention[0, 1] = bool(self._live) * all_tokens[:, None]
        merging[0, : 1 if self._live else 2] = (is_first * merges)[:, None]
        overhead[0] = 1 / len(alive)
        return terms

    def _row_shares(self, setting: Plan) -> tuple[Floats, Floats]:
        """Returns the share of each layer's rows that a setting leaves, and the work of a merge before it."""
        profile, layout, merges = self._profile, self._profile.layout, np.zeros(len(self._rows))
        dense_side = min(profile.input_shape[1:], default=1)
        side, timed_side = (each or dense_side for each in (setting.image_size, profile.image_size))
        shares = np.full(len(merges), (side / timed_side) ** 2)
        if layout and (setting.merge or side != timed_side):
            tokens = np.array(
                layout.tokens_left(setting if side == timed_side else replace(setting, image_size=side))
            )
            block, is_ffn = np.divmod(self._sites.clip(min=0), 2)
            entering, own = tokens[block], tokens[block + is_ffn]
            shares = np.where(self._sites >= 0, own / layout.blocks[0].tokens, shares)
            # Half of a merge's time is taken to follow its tokens.
            merges = (own < entering) * (1 + entering / tokens[0]) / 2 / layout.depth
        return np.where(self._rows > (self._live or 1), shares, 1), merges


@lru_cache(4_096)
def _kernel_fits(costs: tuple[KernelCost, ...]) -> tuple[Floats, dict[int, Floats]]:
    """Returns a layer's bilinear formula at each precision, and its time's share at each share of the rows.

    Without a timing at fewer rows, the time follows the rows. It does so too beyond all the rows.
    """
    formulas, curves = np.zeros((len(PRECISIONS), 4)), {}
    for index, precision in enumerate(PRECISIONS):
        own = [each for each in costs if each.precision == precision]
        if whole := [
            (each.input_share, each.output_share, each.latency_ms) for each in own if each.row_share == 1
        ]:
            inputs, outputs, latency_ms = np.array(whole).T
            design = np.stack([np.ones_like(inputs), inputs, outputs, inputs * outputs], axis=1)
            formulas[index] = np.linalg.lstsq(design / latency_ms[:, None], np.ones(len(whole)))[0]
            fewer = [
                (each.row_share, each.latency_ms / formulas[index].sum())
                for each in own
                if each.row_share < 1
            ]
            curves[index] = np.array([*(sorted(fewer) or [(0, 0)]), (1, 1), (1e6, 1e6)]).T
    return formulas, curves
