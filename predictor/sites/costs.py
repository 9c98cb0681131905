"""The latency and size of any plan, from a table of layer costs."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from itertools import combinations, permutations

import numpy as np

from vitprune.core.errors import InputError
from vitprune.core.plan import ATTENTION_SITES, Floats, Masks, Plan, Precision
from vitprune.core.profile import LatencyTable, Layer, Layout
from vitprune.core.result import LeverShares
from vitprune.core.target import BYTES_PER_MB

# Bytes per weight, over float32's.
SIZE_SHARES: dict[Precision | None, float] = {None: 1.0, "int8": 1 / 4, "int4": 1 / 6, "float16": 1 / 2}
# A block's place relative to the last attention layer kept. From that one on, only live tokens count.
BEFORE, AT, AFTER = range(3)


class Knots:
    """The layers that have a cost of their own. At other token counts, cost follows a straight line."""

    def __init__(self, layers: Iterable[Layer]) -> None:
        self._tokens: defaultdict[Layer, list[int]] = defaultdict(list)
        for layer in sorted(set(layers), key=lambda layer: layer.tokens):
            self._tokens[replace(layer, tokens=0)].append(layer.tokens)

    def weights(self, layer: Layer) -> dict[Layer, float]:
        known = self._tokens[replace(layer, tokens=0)]
        if layer.tokens in known:
            return {layer: 1.0}
        if len(known) < 2:
            raise InputError(f"The profile's latency table lacks {layer}. Make the profile again.")
        above = min(max(bisect_left(known, layer.tokens), 1), len(known) - 1)
        low, high = known[above - 1], known[above]
        share = (layer.tokens - low) / (high - low)
        return {replace(layer, tokens=low): 1 - share, replace(layer, tokens=high): share}


class PlanCosts:
    """The latency and size of arrays of plans under one setting. Speed-ups are over the dense float model."""

    def __init__(self, layout: Layout, table: LatencyTable, setting: Plan = Plan()) -> None:
        self.depth = layout.depth
        self._ms = {cost.layer: cost.latency_ms for cost in table.costs}
        self._knots = Knots(self._ms)
        self.dense_latency_ms = self._total_ms(dense_layers(layout))
        self._stem_ms = self._total_ms([stem_layer(layout, setting)])
        self._block_ms = np.zeros((layout.depth, 3, 2, 2))
        tokens = layout.tokens_left(setting)
        for index, place, no_attention, no_gelu in np.ndindex(self._block_ms.shape):
            # No attention layer comes after the last block.
            if (index, place) != (layout.depth - 1, BEFORE):
                layers = _block_layers(layout, setting, tokens, index, place, no_attention, no_gelu)
                self._block_ms[index, place, no_attention, no_gelu] = self._total_ms(layers)
        site_bytes = np.ravel([(block.attention_bytes, block.gelu_bytes) for block in layout.blocks])
        block_bytes = site_bytes.sum() + sum(4 * block.width**2 for block in layout.blocks)
        share = SIZE_SHARES[setting.linear_precision]
        self._site_bytes, self._size_bytes = share * site_bytes, layout.size_bytes - (1 - share) * block_bytes

    def latency_ms(self, masks: Masks) -> Floats:
        removed = masks.astype(np.intp)
        block_ms = self._block_ms[
            np.arange(self.depth), _places(masks), removed[..., 0::2], removed[..., 1::2]
        ]
        return self._stem_ms + block_ms.sum(axis=-1)

    def speedup(self, masks: Masks) -> Floats:
        return self.dense_latency_ms / self.latency_ms(masks)

    @cached_property
    def greatest_speedup(self) -> float:
        return float(self.speedup(smallest_mask(self.depth)))

    def fastest_mask(self, budget: int) -> Masks:
        """The fastest with `budget` sites gone. Given the last attention layer, the savings add up."""
        sites, masks = np.arange(2 * self.depth), []
        for last in sites[ATTENTION_SITES]:
            mask = (sites > last) & (sites % 2 == 0)
            free = sites[~mask & (sites != last)]
            if mask.sum() <= budget:
                best_first = free[self.latency_ms(mask | (sites == free[:, None])).argsort()]
                masks.append(mask | np.isin(sites, best_first[: budget - mask.sum()]))
        return min(masks, key=lambda mask: float(self.latency_ms(mask)))

    def least_size_mb(self, budget: int) -> float:
        removable = np.sort(self._site_bytes[smallest_mask(self.depth)])[::-1]
        return float(self._size_bytes - removable[:budget].sum()) / BYTES_PER_MB

    def size_mb(self, masks: Masks) -> Floats:
        return (self._size_bytes - masks @ self._site_bytes) / BYTES_PER_MB

    def _total_ms(self, layers: Iterable[Layer]) -> float:
        blends = map(self._knots.weights, layers)
        return sum(max(sum(self._ms[knot] * weight for knot, weight in blend.items()), 0) for blend in blends)


def plan_speedup(layout: Layout, table: LatencyTable, plan: Plan) -> float:
    return float(PlanCosts(layout, table, plan.setting).speedup(plan.mask(layout.depth)))


def lever_shares(layout: Layout, table: LatencyTable, plan: Plan) -> LeverShares:
    """The Shapley values of the time saved, since the levers interact. Bits count as applied first."""
    depth, tokens, resolution, dead_tokens = levers = range(4)

    def latency_share(used: tuple[int, ...]) -> float:
        part = Plan(
            *((plan.attention, plan.gelu) if depth in used else ((), ())),
            image_size=plan.image_size if resolution in used else None,
            merge=plan.merge if tokens in used else None,
            merge_kind=plan.merge_kind,
            linear_precision=plan.linear_precision,
        )
        return 1 / plan_speedup(layout if dead_tokens in used else _with_all_tokens(layout), table, part)

    shares = {used: latency_share(used) for size in range(5) for used in combinations(levers, size)}
    saved = np.zeros(len(levers))
    for order in permutations(levers):
        steps = [shares[tuple(sorted(order[:count]))] for count in range(len(levers) + 1)]
        saved[list(order)] -= np.diff(steps)
    saved = np.append(saved, 1 - shares[()] if plan.linear_precision else 0)
    return LeverShares(*(saved / (saved.sum() or 1)).tolist())


def smallest_mask(depth: int) -> Masks:
    """The fastest and smallest plan whose tokens still mix: only the first attention layer stays."""
    return np.arange(2 * depth) > 0


def stem_layer(layout: Layout, setting: Plan = Plan()) -> Layer:
    return Layer(
        "stem",
        layout.tokens_left(setting)[0],
        (layout.blocks[0].width,),
        setting.linear_precision or "float32",
    )


def dense_layers(layout: Layout, precision: Precision | None = None) -> list[Layer]:
    return plan_layers(_with_all_tokens(layout), Plan(linear_precision=precision))


def plan_layers(layout: Layout, plan: Plan) -> list[Layer]:
    """The layers that the pruned model runs."""
    layers, tokens = [stem_layer(layout, plan)], layout.tokens_left(plan)
    for index, place in enumerate(_places(plan.mask(layout.depth))):
        layers += _block_layers(
            layout, plan, tokens, index, place, index in plan.attention, index in plan.gelu
        )
    return layers


def _with_all_tokens(layout: Layout) -> Layout:
    return replace(layout, live_tokens=None)


def _places(masks: Masks) -> np.ndarray:
    kept = ~masks[ATTENTION_SITES]
    blocks = np.arange(kept.shape[-1])
    last_kept = np.where(kept, blocks, -1).max(axis=-1, keepdims=True)
    return np.sign(blocks - last_kept) + AT


def _block_layers(
    layout: Layout, setting: Plan, tokens: list[int], index: int, place: int, no_attention: int, no_gelu: int
) -> list[Layer]:
    width, hidden = layout.blocks[index].width, layout.blocks[index].hidden
    entering, leaving = tokens[index], tokens[index + 1 if setting.merge else index]
    is_live_only = layout.live_tokens is not None and place != BEFORE
    layers = []
    if not no_attention:
        layers.append(Layer("class_attention" if is_live_only else "attention", entering, (width,)))
    if is_live_only and layout.live_tokens:
        leaving = layout.live_tokens
    elif setting.merge_kind and leaving < entering:
        layers.append(Layer(setting.merge_kind, entering, (width,)))
    layers.append(Layer("linear", leaving, (width,)) if no_gelu else Layer("ffn", leaving, (width, hidden)))
    return [replace(layer, precision=setting.linear_precision or "float32") for layer in layers]
