"""Runtimes whose latency is computed from the multiply-accumulates, so that a test can assert a speed."""

import math
from dataclasses import replace

from torch import nn

from vitprune.core.plan import Plan
from vitprune.core.storage import read_json
from vitprune.pruning.layers import mark_layers, marked, trace_calls
from vitprune.pruning.sizes import count_macs
from vitprune.runtimes import RUNTIMES
from vitprune.runtimes.eager import TorchEngine, TorchRuntime

SECONDS_PER_MAC, INT8_SHARE = 1e-6, 0.5
RUNTIMES["fake"] = f"{__name__}:FakeRuntime"


class FakeEngine(TorchEngine):
    """It computes in float. An int8 linear layer takes its runtime's share of the time."""

    def __init__(self, runtime, model, plan=Plan()):
        super().__init__(model)
        self._runtime, self._plan, self._macs = runtime, plan, {}

    def timer(self, images):
        if images.shape not in self._macs:
            self._macs[images.shape] = self._weighted_macs(images)
        return lambda: self._runtime.seconds_per_mac * self._macs[images.shape]

    def _weighted_macs(self, images):
        macs, layers = count_macs(self.model, images.shape[1:]), marked(self.model)
        for name, call in trace_calls(self.model, images.to(self._device)).items():
            if name in self.precisions() and (
                self._plan.linear_precision or name in (self._plan.precisions or {})
            ):
                macs -= (1 - self._runtime.int8_share) * math.prod(call.outputs) * layers[name].in_features
        return macs

    def precisions(self):
        return dict.fromkeys(marked(self.model, (nn.Linear,)), self._runtime.linear_precisions)

    def quantize(self, plan, calibration):
        return FakeEngine(self._runtime, self.model, plan)


class FakeRuntime(TorchRuntime):
    half_precision, seconds_per_mac, int8_share = None, SECONDS_PER_MAC, INT8_SHARE

    def __init__(self, deployment):
        super().__init__(deployment)
        self.linear_precisions = ("int8",) if self.int8_share != 1 else ()

    def build(self, model, input_shape, traceable=False):
        return FakeEngine(self, model)

    def open(self, folder, load_model):
        if not marked(model := load_model()):
            mark_layers(model)
        return FakeEngine(self, model, read_json(folder / "plan.json", Plan))

    def time_kernels(self, kernels):
        def macs(kernel):
            positions = kernel.inputs[2:] if kernel.strides else kernel.inputs[1:-1]
            return math.prod(kernel.weight) * math.prod(positions) / math.prod(kernel.strides)

        shares = {"float32": 1, "int8": self.int8_share}
        return [1000 * self.seconds_per_mac * macs(each) * shares[each.precision] for each in kernels]


class FakeEager(FakeRuntime):
    """Twice as slow, and without int8."""

    seconds_per_mac, int8_share = 2 * SECONDS_PER_MAC, 1


class FakeCompiler(FakeRuntime):
    """Its float model is the fastest, and gains less from int8 than its proxy's."""

    seconds_per_mac, int8_share = 0.4 * SECONDS_PER_MAC, 0.8

    @property
    def proxy(self):
        return FakeRuntime(replace(self.deployment, runtime="fake"))
