import gc
import os
from functools import cache

# Set before the Hub client is imported: no test may download anything.
os.environ["HF_HUB_OFFLINE"] = "1"
# Two test processes share two cores, and further threads would only wait for each other.
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
from safetensors.torch import save_file
from torch.onnx._internal.exporter._registration import ONNXRegistry

import tests.fake_runtime  # noqa: F401
from tests.helpers import TINY, TINY_NAME, tiny_vit, write_images
from vitprune import budget
from vitprune.pruning import metrics
from vitprune.report import charts, run_log
from vitprune.runtimes import devices, timing

COLOURS = {"blue": (60, 60, 190), "green": (60, 190, 60), "red": (190, 60, 60)}


def pytest_collection_finish():
    """The imports leave a million objects, which every collection of garbage would go through."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session", autouse=True)
def brief_timings():
    """No test asserts a real speed, so none needs a steady one. Nor does any need a fine bootstrap."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(budget, "MAX_TIMING_SECONDS", 0.05)
        patch.setattr(timing, "BLOCK_SECONDS", 1e-4)
        patch.setattr(metrics, "RESAMPLES", 20)
        # Only test_cuda.py trains on a GPU, whose results do not repeat bit for bit.
        patch.setattr(devices, "has_working_gpus", lambda: False)
        yield


@pytest.fixture(scope="session", autouse=True)
def blank_charts():
    """Each run still builds its charts. Only test_report.py and runs in new processes draw them."""

    class BlankCanvas(run_log.FigureCanvasAgg):
        def draw(self):
            self.renderer = self.get_renderer()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run_log, "FigureCanvasAgg", BlankCanvas)
        patch.setattr(charts, "embedded", lambda _: "data:,")
        yield


@pytest.fixture(scope="session", autouse=True)
def one_operator_registry():
    """PyTorch would translate all its operators anew for each export, at more cost than a tiny model."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ONNXRegistry, "from_torchlib", staticmethod(cache(ONNXRegistry.from_torchlib)))
        yield


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    for split, count in (("train", 30), ("val", 10), ("test", 11)):
        for name, colour in COLOURS.items():
            write_images(root / split / name, count, (colour[0] + count, *colour[1:]))
    return root


@pytest.fixture(scope="session")
def model_flags(tmp_path_factory):
    checkpoint = tmp_path_factory.mktemp("model") / "dense.safetensors"
    save_file(tiny_vit().state_dict(), checkpoint)
    pairs = [f"{name}={value}" for name, value in TINY.items()]
    return ["--model", TINY_NAME, "--checkpoint", str(checkpoint), "--model-kwargs", *pairs]
