"""Shortcuts that spare a test the time of work that it does not look at."""

from functools import cache

from torch.onnx._internal.exporter._registration import ONNXRegistry

from vitprune import budget
from vitprune.pruning import metrics
from vitprune.report import charts, run_log
from vitprune.runtimes import devices, timing

# What a fork server imports once for all its processes. A run would import the last ones at its export.
PRELOADED = [
    "tests.conftest",
    "vitprune.pipeline",
    "vitprune.runtimes.onnx",
    "torch.onnx._internal.exporter._compat",
]


class BlankCanvas(run_log.FigureCanvasAgg):
    def draw(self):
        self.renderer = self.get_renderer()


def shorten_runs(patch):
    """Applies to one process, so a test that makes a run in another calls it there too."""
    # No test asserts a real speed, so none needs a steady one. Nor does any need a fine bootstrap.
    patch.setattr(budget, "MAX_TIMING_SECONDS", 0.05)
    patch.setattr(timing, "BLOCK_SECONDS", 1e-4)
    patch.setattr(metrics, "RESAMPLES", 20)
    # Only test_cuda.py trains on a GPU, whose results do not repeat bit for bit.
    patch.setattr(devices, "has_working_gpus", lambda: False)
    # Each run still builds its charts. Only test_report.py and the commands in new processes draw them.
    patch.setattr(run_log, "FigureCanvasAgg", BlankCanvas)
    patch.setattr(charts, "embedded", lambda _: "data:,")
    # PyTorch would translate all its operators anew for each export, at more cost than a tiny model.
    patch.setattr(ONNXRegistry, "from_torchlib", staticmethod(cache(ONNXRegistry.from_torchlib)))
