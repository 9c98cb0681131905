"""A runtime whose latency is computed from the multiply-accumulates, so that a test can assert a speed."""

import math

from torch import nn

from vitprune.core.plan import Plan
from vitprune.core.storage import read_json
from vitprune.pruning.layers import marked, trace_calls
from vitprune.pruning.sizes import count_macs
from vitprune.runtimes import RUNTIMES
from vitprune.runtimes.eager import TorchEngine, TorchRuntime

SECONDS_PER_MAC, INT8_SHARE = 1e-6, 0.5

RUNTIMES["fake"] = f"{__name__}:FakeRuntime"


class FakeEngine(TorchEngine):
    """It computes in float. An int8 linear layer takes half the time."""

    def __init__(self, model, plan=Plan()):
        super().__init__(model)
        self._plan = plan

    def timer(self, images):
        macs, layers = count_macs(self.model, images.shape[1:]), marked(self.model)
        for name, call in trace_calls(self.model, images).items():
            if name in self.precisions() and (
                self._plan.linear_precision or name in (self._plan.precisions or {})
            ):
                macs -= (1 - INT8_SHARE) * math.prod(call.outputs) * layers[name].in_features
        return lambda: SECONDS_PER_MAC * macs

    def precisions(self):
        return dict.fromkeys(marked(self.model, (nn.Linear,)), ("int8",))

    def quantize(self, plan, calibration):
        return FakeEngine(self.model, plan)


class FakeRuntime(TorchRuntime):
    def __init__(self, deployment):
        super().__init__(deployment)
        self.linear_precisions = ("int8",)

    def build(self, model, input_shape, traceable=False):
        return FakeEngine(model)

    def open(self, folder, load_model):
        return FakeEngine(load_model(), read_json(folder / "plan.json", Plan))

    def time_kernels(self, kernels):
        def macs(kernel):
            positions = kernel.inputs[2:] if kernel.strides else kernel.inputs[1:-1]
            return math.prod(kernel.weight) * math.prod(positions) / math.prod(kernel.strides)

        shares = {"float32": 1, "int8": INT8_SHARE}
        return [1000 * SECONDS_PER_MAC * macs(each) * shares[each.precision] for each in kernels]
