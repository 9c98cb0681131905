"""The transformer block that pruned models are made of."""

import torch
from torch import Tensor, nn


class ConstantBranch(nn.Module):
    """What is left of a removed attention layer: one vector, added to every token."""

    def __init__(self, offset: Tensor) -> None:
        super().__init__()
        self.offset = nn.Parameter(offset)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.offset


class PrunedBlock(nn.Module):
    """Two residual branches, under timm's parameter names.

    `live_tokens`, where set, is how many leading tokens go on past the attention branch.
    """

    def __init__(
        self,
        norm1: nn.Module,
        attn: nn.Module,
        norm2: nn.Module,
        mlp: nn.Module,
        post_norm: bool,
        live_tokens: int | None = None,
    ) -> None:
        super().__init__()
        self.norm1, self.attn, self.norm2, self.mlp = norm1, attn, norm2, mlp
        self.post_norm = post_norm
        self.live_tokens = live_tokens

    @property
    def is_whole(self) -> bool:
        return not (isinstance(self.attn, ConstantBranch) or isinstance(self.mlp, nn.Linear))

    def forward(self, tokens: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
        torch._assert(attn_mask is None and not is_causal, "A pruned model takes no attention mask.")
        tokens = self.attend(tokens)
        return tokens + self.ffn_branch(tokens)

    def attend(self, tokens: Tensor) -> Tensor:
        """The residual stream between the two branches."""
        update = self.attention_branch(tokens)
        if self.live_tokens is None:
            return tokens + update
        return tokens[:, : self.live_tokens] + update[:, : self.live_tokens]

    def attention_branch(self, tokens: Tensor) -> Tensor:
        return self._branch(self.norm1, self.attn, tokens)

    def ffn_branch(self, tokens: Tensor, instead: nn.Module | None = None) -> Tensor:
        return self._branch(self.norm2, instead or self.mlp, tokens)

    def _branch(self, norm: nn.Module, layer: nn.Module, tokens: Tensor) -> Tensor:
        return norm(layer(tokens)) if self.post_norm else layer(norm(tokens))
