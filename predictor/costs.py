"""The latency and size of any plan, from a table of layer costs; and the fit that makes the table."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import nnls

from vitprune.core.errors import InputError
from vitprune.core.plan import ATTENTION_SITES, Floats, Masks, Plan
from vitprune.core.profile import BlockShape, Cost, LatencyTable, Layer, Layout
from vitprune.core.target import BYTES_PER_MB

# A block's place relative to the last attention layer kept. From that one on, only live tokens count.
BEFORE, AT, AFTER = range(3)


class PlanCosts:
    """Predicts latency and size for arrays of plans. Speed-ups are over the stock dense model."""

    def __init__(self, layout: Layout, table: LatencyTable) -> None:
        self.layout = layout
        self.depth = layout.depth
        self._ms = {cost.layer: cost.latency_ms for cost in table.costs}
        self.dense_latency_ms = self._total_ms(dense_layers(layout))
        self._stem_ms = self._total_ms([stem_layer(layout)])
        self._block_ms = np.zeros((layout.depth, 3, 2, 2))
        for index, place, no_attention, no_gelu in np.ndindex(self._block_ms.shape):
            layers = _block_layers(layout.blocks[index], layout.live_tokens, place, no_attention, no_gelu)
            self._block_ms[index, place, no_attention, no_gelu] = self._total_ms(layers)
        self._site_bytes = np.ravel([(block.attention_bytes, block.gelu_bytes) for block in layout.blocks])

    def latency_ms(self, masks: Masks) -> Floats:
        removed = masks.astype(np.intp)
        block_ms = self._block_ms[
            np.arange(self.depth), _places(masks), removed[..., 0::2], removed[..., 1::2]
        ]
        return self._stem_ms + block_ms.sum(axis=-1)

    def speedup(self, masks: Masks) -> Floats:
        return self.dense_latency_ms / self.latency_ms(masks)

    @property
    def greatest_speedup(self) -> float:
        return float(self.speedup(leanest_mask(self.depth)))

    def size_mb(self, masks: Masks) -> Floats:
        return (self.layout.size_bytes - masks @ self._site_bytes) / BYTES_PER_MB

    def _total_ms(self, layers: Iterable[Layer]) -> float:
        try:
            return sum(self._ms[layer] for layer in layers)
        except KeyError as error:
            raise InputError(f"The profile's latency table lacks {error}. Make the profile again.") from None


def leanest_mask(depth: int) -> Masks:
    """The fastest and smallest plan that still sees the image: only the first attention layer stays."""
    return np.arange(2 * depth) > 0


def stem_layer(layout: Layout) -> Layer:
    return Layer("stem", layout.blocks[0].tokens, (layout.blocks[0].width,))


def dense_layers(layout: Layout) -> list[Layer]:
    return plan_layers(replace(layout, live_tokens=None), Plan())


def plan_layers(layout: Layout, plan: Plan) -> list[Layer]:
    """The layers that the pruned model runs."""
    layers = [stem_layer(layout)]
    for index, place in enumerate(_places(plan.mask(layout.depth))):
        block = layout.blocks[index]
        layers += _block_layers(block, layout.live_tokens, place, index in plan.attention, index in plan.gelu)
    return layers


def probe_plans(depth: int) -> list[Plan]:
    """Whole models that between them tell every kind of layer's cost from the others'."""
    blocks = tuple(range(depth))
    attention_choices = ((), blocks[:-1], blocks[1:])
    return list(
        dict.fromkeys(Plan(attention, gelu) for attention in attention_choices for gelu in ((), blocks))
    )


def random_plans(depth: int, count: int, rng: np.random.Generator) -> list[Plan]:
    """Plans of the density that searches end on, each with an attention layer left."""
    masks = rng.random((count, 2 * depth)) < rng.uniform(0.15, 0.6, (count, 1))
    masks[masks[ATTENTION_SITES].all(axis=-1), 0] = False
    return [Plan.from_mask(mask) for mask in masks]


def fit_costs(models: Sequence[Sequence[Layer]], latencies_ms: Sequence[float]) -> tuple[Cost, ...]:
    """The costs, none below 0, whose sums best match the timings of whole models.

    A layer timed alone runs from a warm cache, and no runtime fuses it with its neighbours.
    """
    counts = [Counter(layers) for layers in models]
    layers = list(dict.fromkeys(layer for count in counts for layer in count))
    design = np.array([[count[layer] for layer in layers] for count in counts], dtype=float)
    # Timing noise grows with the time, so it is relative errors that are minimised.
    solution = nnls(design / np.array(latencies_ms)[:, None], np.ones(len(counts)))[0]
    return tuple(Cost(layer, float(ms)) for layer, ms in zip(layers, solution, strict=True))


def _places(masks: Masks) -> np.ndarray:
    kept = ~masks[ATTENTION_SITES]
    blocks = np.arange(kept.shape[-1])
    last_kept = np.where(kept, blocks, -1).max(axis=-1, keepdims=True)
    return np.sign(blocks - last_kept) + AT


def _block_layers(
    block: BlockShape, live_tokens: int | None, place: int, no_attention: int, no_gelu: int
) -> list[Layer]:
    narrowed = live_tokens is not None and place != BEFORE
    tokens = live_tokens if narrowed and live_tokens else block.tokens
    attention = Layer("class_attention" if narrowed else "attention", block.tokens, (block.width,))
    ffn = (
        Layer("linear", tokens, (block.width,))
        if no_gelu
        else Layer("ffn", tokens, (block.width, block.hidden))
    )
    return [ffn] if no_attention else [attention, ffn]
