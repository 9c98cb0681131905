"""Bits: post-training quantization. The module stays in float, and `Engine.quantize` applies the plan."""

from collections.abc import Collection

from torch import nn

from vitprune.core.plan import Plan, Precision
from vitprune.pruning.levers.base import Lever


class Bits(Lever):
    def is_used_by(self, plan: Plan) -> bool:
        return plan.is_quantized

    def refusal(self, dense: nn.Module, precisions: Collection[Precision]) -> str | None:
        return None if precisions else "Bits need quantized kernels, which --runtime onnx has on a CPU."
