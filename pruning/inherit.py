"""One more cut in a model that was already cut and trained, as BoundaryDPT's walks make it."""

import copy
from collections.abc import Sequence

import torch
from torch import nn

from vitprune.core.plan import Plan
from vitprune.pruning.blocks import ConstantBranch
from vitprune.pruning.cut import StandIn
from vitprune.pruning.families import adapt
from vitprune.pruning.families.layers import fused_ffn


def cut_further(model: nn.Module, plan: Plan, stand_ins: Sequence[StandIn]) -> None:
    """Removes in place those of the plan's sites that are left. Only a gated FFN takes its stand-in."""
    for index, block in enumerate(adapt(model).blocks):
        if index in plan.attention and not isinstance(block.attn, ConstantBranch):
            nothing = torch.zeros_like(stand_ins[index].attention_offset)
            block.norm1, block.attn = nn.Identity(), ConstantBranch(nothing)
        if index in plan.gelu and not isinstance(block.mlp, nn.Linear):
            linear = fused_ffn(block.mlp) or copy.deepcopy(stand_ins[index].linear_ffn)
            assert linear is not None
            block.mlp = linear
