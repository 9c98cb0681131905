"""The transformer block that pruned models are made of."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from vitprune.pruning.token_merging import Stream, TokenMerge, attend_with_projections


@dataclass(frozen=True)
class Replacement:
    """The constant that replaces a block's attention layer, and the linear layer that replaces its FFN."""

    attention_offset: Tensor
    linear_ffn: nn.Linear | None


class ConstantBranch(nn.Module):
    """The remainder of a removed attention layer: one vector, added to every token."""

    def __init__(self, offset: Tensor) -> None:
        super().__init__()
        self.offset = nn.Parameter(offset)

    def forward(self, tokens: Tensor, attn_mask: Tensor | None = None, **positions: Tensor | None) -> Tensor:
        return self.offset


class PrunedBlock(nn.Module):
    """Two residual branches, under timm's parameter names.

    The first block of a coarser stage begins with an `entry`, which changes the tokens' number and width.
    Between the two branches, tokens may go: all but the first `live_tokens`, or those that `merge` takes.
    `guides_merge` says whether the attention layer has plain queries and keys for a merge to read.
    """

    def __init__(
        self,
        norm1: nn.Module,
        attn: nn.Module,
        norm2: nn.Module,
        mlp: nn.Module,
        post_norm: bool,
        entry: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.norm1, self.attn, self.norm2, self.mlp = norm1, attn, norm2, mlp
        self.post_norm, self.entry = post_norm, entry
        self.live_tokens: int | None = None
        self.merge: TokenMerge | None = None
        self.guides_merge = False

    @property
    def is_dense(self) -> bool:
        return not (isinstance(self.attn, ConstantBranch) or isinstance(self.mlp, nn.Linear))

    def forward(
        self,
        tokens: Tensor,
        attn_mask: Tensor | None = None,
        is_causal: bool = False,
        **positions: Tensor | None,
    ) -> Tensor:
        """`positions` is whatever a family tells its attention layers of the tokens' positions."""
        torch._assert(attn_mask is None and not is_causal, "A pruned model takes no attention mask.")
        torch._assert(self.merge is None, "A model that merges tokens cannot be run block by block.")
        return self.step(Stream(tokens), **positions).tokens

    def step(self, stream: Stream, **positions: Tensor | None) -> Stream:
        stream = self.attend(stream, **positions)
        return stream.plus(self.ffn_branch(stream.tokens))

    def enter(self, tokens: Tensor) -> Tensor:
        return tokens if self.entry is None else self.entry(tokens)

    def attend(self, stream: Stream, **positions: Tensor | None) -> Stream:
        """The residual stream between the two branches."""
        stream = Stream(self.enter(stream.tokens), stream.sources)
        inputs = stream.tokens if self.post_norm else self.norm1(stream.tokens)
        if self.guides_merge:
            update, projections = attend_with_projections(self.attn, inputs, stream.attention_bias())
        else:
            update, projections = self.attn(inputs, attn_mask=stream.attention_bias(), **positions), None
        update = self.norm1(update) if self.post_norm else update
        if self.live_tokens is not None:
            return Stream(stream.tokens[:, : self.live_tokens] + update[:, : self.live_tokens])
        return stream.plus(update) if self.merge is None else self.merge(stream.plus(update), projections)

    def attention_branch(self, tokens: Tensor) -> Tensor:
        return self._branch(self.norm1, self.attn, tokens)

    def ffn_branch(self, tokens: Tensor, instead: nn.Module | None = None) -> Tensor:
        return self._branch(self.norm2, instead or self.mlp, tokens)

    def _branch(self, norm: nn.Module, layer: nn.Module, tokens: Tensor) -> Tensor:
        return norm(layer(tokens)) if self.post_norm else layer(norm(tokens))


class MergingBlocks(nn.Sequential):
    """Blocks that pass on the sources of merged tokens, which a plain `Sequential` cannot."""

    def forward(self, tokens: Tensor) -> Tensor:
        stream = Stream(tokens)
        for block in self:
            assert isinstance(block, PrunedBlock)
            stream = block.step(stream)
        return stream.restored()
