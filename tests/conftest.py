import gc
import os

# Set before the Hub client is imported: no test may download anything.
os.environ["HF_HUB_OFFLINE"] = "1"
# Two test processes share two cores, and further threads would only wait for each other.
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
from safetensors.torch import save_file

import tests.fake_runtime  # noqa: F401
from tests.helpers import TINY, TINY_NAME, tiny_vit, write_images
from tests.shortcuts import shorten_runs

COLOURS = {"blue": (60, 60, 190), "green": (60, 190, 60), "red": (190, 60, 60)}


def pytest_collection_finish():
    """The imports leave a million objects, which every collection of garbage would go through."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session", autouse=True)
def brief_runs():
    with pytest.MonkeyPatch.context() as patch:
        shorten_runs(patch)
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
