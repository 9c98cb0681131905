"""The pruner, which applies a plan's levers to a dense model."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn

from vitprune.core.copying import copy_module
from vitprune.core.errors import InputError
from vitprune.core.plan import PRECISIONS, Plan, Precision
from vitprune.pruning.blocks import Replacement
from vitprune.pruning.families import adapt, check_unpruned, has_family
from vitprune.pruning.families.base import Family
from vitprune.pruning.families.layers import ffn_output, fused_ffn
from vitprune.pruning.fuse import linear_from
from vitprune.pruning.layers import mark_layers
from vitprune.pruning.levers import LEVERS
from vitprune.pruning.levers.base import LeverInputs
from vitprune.pruning.levers.depth import last_attention
from vitprune.pruning.tasks import CLASSIFICATION, Task
from vitprune.pruning.width.channels import Kept


class Pruner:
    """A builder of pruned models from one dense model, whose weights it leaves as they are.

    Args:
        dense: Any module. Only a transformer of a known family has `blocks`.
        drop_dead_tokens: Whether a model whose head reads only the class token computes no other token
            after its last attention layer. The logits stay the same, but the patch features are gone.
        task: The meaning of the model's outputs.
        input_shape: The shape of one input. With it, a CNN for smaller images resizes these itself.
    """

    def __init__(
        self,
        dense: nn.Module,
        drop_dead_tokens: bool = False,
        task: Task = CLASSIFICATION,
        input_shape: tuple[int, ...] | None = None,
    ) -> None:
        check_unpruned(dense)
        mark_layers(dense)
        self.dense = dense
        self.task = task
        self._input_shape = input_shape
        self.blocks = [block.eval() for block in self.family.open_blocks()] if has_family(dense) else []
        self.live_tokens = self.family.live_tokens if drop_dead_tokens and self.blocks else None

    @property
    def family(self) -> Family:
        return adapt(self.dense)

    @property
    def device(self) -> torch.device:
        return next(self.dense.parameters()).device

    def check(self, plan: Plan, precisions: Collection[Precision] = PRECISIONS) -> None:
        for name, lever in LEVERS.items():
            if lever.is_used_by(plan) and (refusal := lever.refusal(self.dense, precisions)):
                raise InputError(f"The plan cannot use the lever {name}, so leave it out. {refusal}")

    def view(
        self,
        plan: Plan,
        replacements: Sequence[Replacement] = (),
        kept: Kept | None = None,
        images: Tensor | None = None,
        bfloat16: bool = False,
    ) -> nn.Module:
        """The pruned model, which shares its weights with other views and must not be changed.

        `LeverInputs` describes the arguments. Without `replacements`, removed sites get arbitrary weights,
        which serve to time a model or to load weights into it.
        """
        self.check(plan)
        inputs = LeverInputs(
            self.blocks,
            self.live_tokens,
            replacements or self._arbitrary,
            kept or {},
            images,
            bfloat16,
            self._input_shape,
        )
        model = self.dense
        for lever in LEVERS.values():
            model = lever.apply(model, plan, inputs)
        # A user's own `train` may return nothing, and `eval` passes that on.
        model.eval()
        return model

    def prune(
        self,
        plan: Plan,
        replacements: Sequence[Replacement] = (),
        kept: Kept | None = None,
        images: Tensor | None = None,
        bfloat16: bool = False,
    ) -> nn.Module:
        """A trainable copy of the `view`."""
        return copy_module(self.view(plan, replacements, kept, images, bfloat16)).requires_grad_()

    @torch.no_grad()
    def restarted_from(self, finetuned: nn.Module, image_size: int) -> "Pruner":
        """Returns a pruner whose dense model is this finetuned one, which differs only in its image size."""
        stock = finetuned
        if self.blocks:
            stock = adapt(self.family.stem(image_size)).with_blocks(self.family.blocks)
        stock, weights = copy_module(stock).eval().requires_grad_(False), finetuned.state_dict()
        # The finetuned blocks lack only their LayerScale factors, which are folded into their weights.
        stock.load_state_dict(
            {name: weights.get(name, torch.ones_like(each)) for name, each in stock.state_dict().items()}
        )
        return Pruner(stock, bool(self.live_tokens), self.task)

    def first_change(self, plan: Plan) -> int:
        """The number of leading blocks that compute just what the dense model's do."""
        if replace(plan.in_float, attention=(), gelu=(), merge=None) != Plan():
            return 0
        depth, merging = len(self.blocks), [index for index, count in enumerate(plan.merge or ()) if count]
        last = last_attention(plan, depth) if self.live_tokens else depth
        return min([last, *plan.attention, *plan.gelu, *merging])

    def identity_replacements(self) -> list[Replacement]:
        """BoundaryDPT's own: attention leaves nothing, and the identity replaces the GELU."""
        pairs = zip(self._arbitrary, self.blocks, strict=True)
        return [Replacement(0 * each.attention_offset, fused_ffn(block.mlp)) for each, block in pairs]

    @cached_property
    def _arbitrary(self) -> list[Replacement]:
        # An exporter would store equal weights only once, which changes the latency.
        generator, replacements = torch.Generator().manual_seed(0), []
        for layer in (ffn_output(block.mlp) for block in self.blocks):
            noise = 1e-3 * torch.randn(2 + layer.out_features, layer.out_features, generator=generator)
            noise = noise.to(layer.weight)
            replacements.append(
                Replacement(noise[0].clone(), linear_from(noise[2:].clone(), noise[1].clone()))
            )
        return replacements
