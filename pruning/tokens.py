"""Token merging: by ToMe's bipartite matching, by propagation after GTP-ViT, or by Ward's criterion.

A merge is one matrix product, which keeps shapes static, carries gradients and exports to ONNX.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from vitprune.core.plan import MergeKind
from vitprune.pruning.open_attention import Glance
from vitprune.pruning.precision import exactly

# Beyond the range of a cosine and of a probability.
NEVER, ALWAYS = -2.0, 2.0
NEIGHBOURS = 2
# A token that nothing heeded is mostly background, and all of it would drown its neighbours.
PROPAGATED_SHARE = 0.2
# Of a token's weight in Ward's criterion, this much is the attention that it gets, and the rest its size.
HEED_SHARE = 0.7


class Stream(NamedTuple):
    """`sources`, after a merge, is how much of each original token every token holds."""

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

    def gathered(self, original: Tensor) -> Tensor:
        """Another model's unmerged tokens, merged as these were."""
        if self.sources is None:
            return original[:, : self.tokens.shape[1]]
        with exactly(original):
            return _spherical_mean(self.sources / self.sizes[..., None], original)

    def restored(self) -> Tensor:
        """A token for every original one, so that pooling weighs all patches alike."""
        if self.sources is None:
            return self.tokens
        with exactly(self.tokens):
            return (self.sources / self.sources.sum(dim=1, keepdim=True)).mT @ self.tokens


class TokenMerge(nn.Module):
    """Takes `count` patch tokens away. It has no weights of its own, and leaves the prefix tokens alone."""

    def __init__(self, kind: MergeKind, count: int, prefix_tokens: int) -> None:
        super().__init__()
        self.kind, self.count, self.prefix_tokens = kind, count, prefix_tokens

    def extra_repr(self) -> str:
        return f"{self.kind}, count={self.count}"

    def forward(self, stream: Stream, glance: Glance | None) -> Stream:
        with exactly(stream.tokens):
            with torch.no_grad():
                moves = self._choose_moves(stream, glance).to(stream.tokens.dtype)
                sources = moves if stream.sources is None else moves @ stream.sources
                masses = moves * stream.sizes[:, None]
                shares = masses / masses.sum(dim=2, keepdim=True)
            mean = _spherical_mean if self.kind == "ward" else torch.matmul
            return Stream(mean(shares, stream.tokens), sources)

    def _choose_moves(self, stream: Stream, glance: Glance | None) -> Tensor:
        """Without an attention layer to ask, tokens are compared by their own content."""
        if glance is None:
            similarity = _cosines(stream.tokens)
            return self._cluster(similarity, stream.sizes) if self.kind == "ward" else self._match(similarity)
        glance = Glance(*(each.to(stream.tokens.dtype) for each in glance))
        if self.kind == "tome":
            return self._match(_cosines(glance.keys.mean(dim=1)))
        heeded = glance.heed(stream.attention_bias(), self.prefix_tokens > 0)
        if self.kind == "gtp":
            return self._propagate(_cosines(glance.keys.mean(dim=1)), heeded)
        weights = torch.lerp(self._patch_shares(stream.sizes), self._patch_shares(heeded), HEED_SHARE)
        return self._cluster(_cosines(glance.keys.transpose(1, 2).flatten(2)), weights)

    def _patch_shares(self, amounts: Tensor) -> Tensor:
        return amounts / amounts[:, self.prefix_tokens :].sum(dim=1, keepdim=True).clamp(min=1e-6)

    def _cluster(self, similarity: Tensor, weights: Tensor) -> Tensor:
        """The patches that are cheapest to join to a heavier one go, each into its cheapest kept one.

        Ward's cost of a pair is small if the two are alike, or if either weighs little.
        """
        places = torch.arange(similarity.shape[1], device=similarity.device)
        is_patch, own, other = places >= self.prefix_tokens, weights[..., None], weights[:, None]
        costs = torch.where(is_patch[:, None] & is_patch, (1 - similarity) / (1 / own + 1 / other), math.inf)
        # Of two that are each other's cheapest, only one may go.
        is_heavier = (other > own) | ((other == own) & (places > places[:, None]))
        kept = self._keep(torch.where(is_heavier, costs, math.inf).amin(dim=2))
        stays = kept == places
        partners = torch.where(stays.any(dim=1, keepdim=True), costs, math.inf).argmin(dim=2)
        return _moves(stays, kept == partners[:, None])

    def _match(self, similarity: Tensor) -> Tensor:
        """Every other patch picks its likest among the rest, and the closest pairs merge."""
        places = torch.arange(similarity.shape[1], device=similarity.device)
        is_patch, is_odd = places >= self.prefix_tokens, (places - self.prefix_tokens) % 2 == 1
        allowed = (is_patch & ~is_odd)[:, None] & (is_patch & is_odd)
        closeness, partners = torch.where(allowed, similarity, NEVER).max(dim=2)
        kept = self._keep(-closeness)
        return _moves(kept == places, kept == partners[:, None])

    def _propagate(self, similarity: Tensor, heeded: Tensor) -> Tensor:
        """The least heeded patches go, and each is shared among its likest kept ones."""
        places = torch.arange(similarity.shape[1], device=similarity.device)
        kept = self._keep(torch.where(places < self.prefix_tokens, ALWAYS, heeded))
        stays = kept == places
        edges = torch.where(kept < self.prefix_tokens, NEVER, stays.to(similarity.dtype) @ similarity)
        neighbours = min(NEIGHBOURS, kept.shape[1] - self.prefix_tokens)
        graph = edges >= edges.topk(neighbours, dim=1).values[:, -1:]
        return _moves(stays, graph * (PROPAGATED_SHARE / neighbours))

    def _keep(self, worth: Tensor) -> Tensor:
        """The places of the worthiest tokens, in order, as a column."""
        return worth.topk(worth.shape[1] - self.count, dim=1).indices.sort(dim=1).values[..., None]


def _moves(stays: Tensor, spread: Tensor) -> Tensor:
    """Entry (i, j) is the share of old token j that goes into new token i."""
    own = stays.float()
    return own + (1 - own.sum(dim=1, keepdim=True)) * spread.float()


def _cosines(vectors: Tensor) -> Tensor:
    directions = functional.normalize(vectors, dim=2)
    return directions @ directions.mT


def _spherical_mean(shares: Tensor, tokens: Tensor) -> Tensor:
    """Keeps the mean length, after Token Fusion: a plain mean is shorter, and later layers outweigh it."""
    return functional.normalize(shares @ tokens, dim=2) * (shares @ tokens.norm(dim=2, keepdim=True))
