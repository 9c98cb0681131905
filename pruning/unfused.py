"""FFNs that have lost their GELU but keep both layers, which some users prefer to finetune."""

import copy

import torch
from torch import Tensor, nn

from vitprune.core.plan import Plan
from vitprune.pruning.blocks import PrunedBlock
from vitprune.pruning.families import adapt
from vitprune.pruning.families.layers import plain_linears
from vitprune.pruning.fuse import fuse_linears, linear_from
from vitprune.pruning.pruner import Pruner


class LinearPair(nn.Module):
    def __init__(self, fc1: nn.Linear, fc2: nn.Linear) -> None:
        super().__init__()
        self.fc1, self.fc2 = fc1, fc2

    def forward(self, tokens: Tensor) -> Tensor:
        return self.fc2(self.fc1(tokens))


def unfuse(pruned: nn.Module, pruner: Pruner, plan: Plan) -> None:
    """Splits each linear FFN in place, with no change to what it computes. A gated one stays fused."""
    for index in plan.gelu:
        block, linears = adapt(pruned).blocks[index], plain_linears(pruner.blocks[index].mlp)
        if linears and linears[0].out_features >= linears[0].in_features == block.mlp.in_features:
            block.mlp = _factored(block.mlp, *linears).requires_grad_()


def fuse_pairs(model: nn.Module) -> None:
    for block in [module for module in model.modules() if isinstance(module, PrunedBlock)]:
        if isinstance(block.mlp, LinearPair):
            block.mlp = fuse_linears(block.mlp.fc1, block.mlp.fc2)


@torch.no_grad()
def _factored(whole: nn.Linear, first: nn.Linear, second: nn.Linear) -> LinearPair:
    """The trained first layer, and the least change to the second that makes the two equal `whole`."""
    inner, outer, wanted = (layer.weight.cpu().double() for layer in (first, second, whole))
    outer = outer + (wanted - outer @ inner) @ torch.linalg.pinv(inner)
    bias = whole.bias.cpu().double() - (0 if first.bias is None else outer @ first.bias.cpu().double())
    return LinearPair(copy.deepcopy(first), linear_from(outer.to(whole.weight), bias.to(whole.weight)))
