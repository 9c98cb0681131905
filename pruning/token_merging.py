"""Token merging: by ToMe's bipartite matching, by propagation after GTP-ViT, or by Ward's criterion.

A merge is one matrix product, which keeps shapes static, carries gradients and exports to ONNX.
Sizes pass through `int`, or a traced graph would compute them at every call.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from vitprune.core.plan import MergeKind
from vitprune.pruning.autocast import without_autocast

# Beyond the range of a cosine and of a probability.
NEVER, ALWAYS = -2.0, 2.0
NEIGHBOURS = 2
# An unattended token is mostly background, and at full weight would dominate its neighbours.
PROPAGATED_SHARE = 0.2
# Of a token's weight in Ward's criterion, this much is the attention that it gets, and the rest its size.
ATTENTION_SHARE = 0.7


class Projections(NamedTuple):
    """An attention layer's queries and keys before any norm, shaped (images, tokens, all heads' channels)."""

    queries: Tensor
    keys: Tensor
    heads: int

    def attention(self, bias: Tensor | None, has_class_token: bool) -> Tensor:
        """The attention that each token gets from the class token, or else from the mean token."""
        query = self.queries[:, :1] if has_class_token else self.queries.mean(dim=1, keepdim=True)
        scale = (int(self.keys.shape[2]) / self.heads) ** -0.5
        scores = _by_head(self.keys * (scale * query), self.heads).sum(dim=3).transpose(1, 2)
        return (scores if bias is None else scores + bias[:, 0]).softmax(dim=2).mean(dim=1)

    @property
    def mean_keys(self) -> Tensor:
        return _by_head(self.keys, self.heads).mean(dim=2)


def attend_with_projections(
    attention: Any, inputs: Tensor, bias: Tensor | None
) -> tuple[Tensor, Projections]:
    """The output of timm's `Attention`. A second projection of the keys would cost what merging saves.

    While it is exported, the layer may have a `fused_kernel`, from its projection to its heads' outputs.
    """
    projected, heads = attention.qkv(inputs), attention.num_heads
    parts = projected.split(int(projected.shape[2]) // 3, dim=2)
    projections = Projections(parts[0], parts[1], heads)
    if kernel := getattr(attention, "fused_kernel", None):
        return attention.proj(kernel(projected, bias)), projections
    queries, keys, values = (_by_head(each, heads).transpose(1, 2) for each in parts)
    dropout = attention.attn_drop.p if attention.training else 0.0
    mixed = functional.scaled_dot_product_attention(
        attention.q_norm(queries), attention.k_norm(keys), values, bias, dropout
    )
    mixed = attention.norm(mixed.transpose(1, 2).flatten(2))
    if attention.gate is not None:
        mixed = mixed * attention.gate(inputs).sigmoid()
    return attention.proj_drop(attention.proj(mixed)), projections


class Stream(NamedTuple):
    """The residual stream. After a merge, `sources` is the share of each original token in every token."""

    tokens: Tensor
    sources: Tensor | None = None

    def plus(self, update: Tensor) -> "Stream":
        return Stream(self.tokens + update, self.sources)

    @property
    def sizes(self) -> Tensor:
        return torch.ones_like(self.tokens[..., 0]) if self.sources is None else self.sources.sum(dim=2)

    def attention_bias(self) -> Tensor | None:
        """ToMe's proportional attention: a token draws as much as its parts did together."""
        return None if self.sources is None else self.sizes.log()[:, None, None]

    def merged_alike(self, original: Tensor) -> Tensor:
        """Another model's unmerged tokens, merged as these were."""
        if self.sources is None:
            return original[:, : self.tokens.shape[1]]
        with without_autocast(original):
            return _spherical_mean(self.sources / self.sizes[..., None], original)

    def restored(self) -> Tensor:
        """A token for every original one, so that pooling weighs all patches alike."""
        if self.sources is None:
            return self.tokens
        with without_autocast(self.tokens):
            return _transposed(self.sources / self.sources.sum(dim=1, keepdim=True)) @ self.tokens


class TokenMerge(nn.Module):
    """A layer without weights that removes `count` patch tokens, and leaves the prefix tokens alone."""

    def __init__(self, kind: MergeKind, count: int, prefix_tokens: int) -> None:
        super().__init__()
        self.kind, self.count, self.prefix_tokens = kind, count, prefix_tokens

    def extra_repr(self) -> str:
        return f"{self.kind}, count={self.count}"

    def forward(self, stream: Stream, projections: Projections | None) -> Stream:
        with without_autocast(stream.tokens):
            with torch.no_grad():
                moves = self._choose_moves(stream, projections).to(stream.tokens.dtype)
                sources = moves if stream.sources is None else moves @ stream.sources
                masses = moves * stream.sizes[:, None]
                shares = masses / masses.sum(dim=2, keepdim=True)
            mean = _spherical_mean if self.kind == "ward" else torch.matmul
            return Stream(mean(shares, stream.tokens), sources)

    def _choose_moves(self, stream: Stream, projections: Projections | None) -> Tensor:
        """Without an attention layer, tokens are compared by their own content."""
        if projections is None:
            similarity = _cosines(stream.tokens)
            return self._cluster(similarity, stream.sizes) if self.kind == "ward" else self._match(similarity)
        queries, keys = (each.to(stream.tokens.dtype) for each in (projections.queries, projections.keys))
        projections = Projections(queries, keys, projections.heads)
        if self.kind == "tome":
            return self._match(_cosines(projections.mean_keys))
        attended = projections.attention(stream.attention_bias(), self.prefix_tokens > 0)
        if self.kind == "gtp":
            return self._propagate(_cosines(projections.mean_keys), attended)
        weights = torch.lerp(self._patch_shares(stream.sizes), self._patch_shares(attended), ATTENTION_SHARE)
        return self._cluster(_cosines(keys), weights)

    def _patch_shares(self, amounts: Tensor) -> Tensor:
        return amounts / amounts[:, self.prefix_tokens :].sum(dim=1, keepdim=True).clamp(min=1e-6)

    def _cluster(self, similarity: Tensor, weights: Tensor) -> Tensor:
        """The patches that are cheapest to join to a heavier one go, each into its cheapest kept one.

        Ward's cost of a pair is small if the two are alike, or if either weighs little.
        """
        positions = _positions(similarity)
        is_patch, own, other = positions >= self.prefix_tokens, weights[..., None], weights[:, None]
        costs = torch.where(is_patch[:, None] & is_patch, (1 - similarity) / (1 / own + 1 / other), math.inf)
        # Of two that are each other's cheapest, only one may go.
        is_heavier = (other > own) | ((other == own) & (positions > positions[:, None]))
        kept = self._keep(torch.where(is_heavier, costs, math.inf).amin(dim=2))
        stays = kept == positions
        partners = torch.where(stays.any(dim=1, keepdim=True), costs, math.inf).argmin(dim=2)
        return _moves(stays, kept == partners[:, None])

    def _match(self, similarity: Tensor) -> Tensor:
        """Every other patch picks its most similar among the rest, and the closest pairs merge."""
        positions = _positions(similarity)
        is_patch, is_odd = positions >= self.prefix_tokens, (positions - self.prefix_tokens) % 2 == 1
        allowed = (is_patch & ~is_odd)[:, None] & (is_patch & is_odd)
        closeness, partners = torch.where(allowed, similarity, NEVER).max(dim=2)
        kept = self._keep(-closeness)
        return _moves(kept == positions, kept == partners[:, None])

    def _propagate(self, similarity: Tensor, attended: Tensor) -> Tensor:
        """Drops the least attended patches, and adds each to its most similar kept patches."""
        positions = _positions(similarity)
        kept = self._keep(torch.where(positions < self.prefix_tokens, ALWAYS, attended))
        stays = kept == positions
        edges = torch.where(kept < self.prefix_tokens, NEVER, stays.to(similarity.dtype) @ similarity)
        neighbours = min(NEIGHBOURS, int(kept.shape[1]) - self.prefix_tokens)
        graph = edges >= edges.topk(neighbours, dim=1).values[:, -1:]
        return _moves(stays, graph * (PROPAGATED_SHARE / neighbours))

    def _keep(self, scores: Tensor) -> Tensor:
        """The positions of the tokens with the greatest scores, in order, as a column."""
        count = int(scores.shape[1]) - self.count
        return scores.topk(count, dim=1).indices.topk(count, dim=1, largest=False).values[..., None]


def _moves(stays: Tensor, spread: Tensor) -> Tensor:
    """Entry (i, j) is the share of old token j that goes into new token i."""
    own = stays.float()
    return own + (1 - own.sum(dim=1, keepdim=True)) * spread.float()


def _positions(tokens: Tensor) -> Tensor:
    return torch.arange(int(tokens.shape[1]), device=tokens.device)


def _by_head(vectors: Tensor, heads: int) -> Tensor:
    return vectors.reshape(-1, int(vectors.shape[1]), heads, int(vectors.shape[2]) // heads)


def _lengths(vectors: Tensor) -> Tensor:
    return vectors.norm(dim=2, keepdim=True).clamp(min=1e-12)


def _transposed(matrices: Tensor) -> Tensor:
    # The tracing exporter does not know `.mT`.
    return matrices.transpose(-1, -2)


def _cosines(vectors: Tensor) -> Tensor:
    directions = vectors / _lengths(vectors)
    return directions @ _transposed(directions)


def _spherical_mean(shares: Tensor, tokens: Tensor) -> Tensor:
    """Keeps the mean length, after Token Fusion: a plain mean is shorter, and later layers outweigh it."""
    means = shares @ tokens
    return means * (shares @ _lengths(tokens) / _lengths(means))
