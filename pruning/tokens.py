"""Token merging, by ToMe's bipartite matching or by propagation after GTP-ViT.

A merge is one matrix product, which keeps shapes static, carries gradients and exports to ONNX.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from vitprune.core.plan import MergeKind
from vitprune.pruning.precision import exactly

# Beyond the range of a cosine and of a probability.
NEVER, ALWAYS = -2.0, 2.0
NEIGHBOURS = 2
# A token that nothing heeded is mostly background, and all of it would drown its neighbours.
PROPAGATED_SHARE = 0.2


class Stream(NamedTuple):
    """`sources`, after a merge, is how much of each original token every token holds."""

    tokens: Tensor
    sources: Tensor | None = None

    def plus(self, update: Tensor) -> "Stream":
        return Stream(self.tokens + update, self.sources)

    def attention_bias(self) -> Tensor | None:
        """ToMe's proportional attention: a token draws as much as its parts did together."""
        return None if self.sources is None else self.sources.sum(dim=2).log()[:, None, None]

    def gathered(self, original: Tensor) -> Tensor:
        """Another model's unmerged tokens, merged as these were."""
        if self.sources is None:
            return original[:, : self.tokens.shape[1]]
        with exactly(original):
            return self.sources @ original / self.sources.sum(dim=2, keepdim=True)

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

    def forward(self, stream: Stream, attention: Any | None, attention_input: Tensor) -> Stream:
        with exactly(stream.tokens):
            return self._merge(stream, attention, attention_input)

    def _merge(self, stream: Stream, attention: Any | None, attention_input: Tensor) -> Stream:
        """Without an attention layer to ask, both kinds match the tokens by their own content."""
        with torch.no_grad():
            keys = stream.tokens if attention is None else _mean_keys(attention, attention_input)
            keys = functional.normalize(keys, dim=2)
            if self.kind == "gtp" and attention is not None:
                heeded = _heed(attention, attention_input, stream.attention_bias(), self.prefix_tokens)
                moves = self._propagate(keys @ keys.mT, heeded)
            else:
                moves = self._match(keys @ keys.mT)
            moves = moves.to(stream.tokens.dtype)
            sources = moves if stream.sources is None else moves @ stream.sources
            masses = moves if stream.sources is None else moves * stream.sources.sum(dim=2)[:, None]
        return Stream(masses / masses.sum(dim=2, keepdim=True) @ stream.tokens, sources)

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


def _mean_keys(attention: Any, inputs: Tensor) -> Tensor:
    """The keys averaged over the heads. Fused attention keeps its own to itself, and these cost little."""
    per_head = (3, attention.num_heads, -1)
    weight, bias = attention.qkv.weight, attention.qkv.bias
    mean_bias = None if bias is None else bias.unflatten(0, per_head)[1].mean(dim=0)
    return functional.linear(inputs, weight.unflatten(0, per_head)[1].mean(dim=0), mean_bias)


def _heed(attention: Any, inputs: Tensor, bias: Tensor | None, prefix_tokens: int) -> Tensor:
    """The attention that each token gets from the class token, or from the mean token if there is none."""
    to_query, to_key, _ = attention.qkv.weight.chunk(3)
    query_bias = None if attention.qkv.bias is None else attention.qkv.bias.chunk(3)[0]
    asker = inputs[:, 0] if prefix_tokens else inputs.mean(dim=1)
    queries = functional.linear(asker, to_query, query_bias).unflatten(1, (attention.num_heads, -1))
    probes = queries.transpose(0, 1) @ to_key.unflatten(0, (attention.num_heads, -1))
    scores = probes.transpose(0, 1) @ inputs.mT * attention.scale
    return (scores if bias is None else scores + bias[:, 0]).softmax(dim=2).mean(dim=1)
