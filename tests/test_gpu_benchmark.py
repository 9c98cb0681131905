"""The GPU benchmark, on the CPU and at a small size."""

import os
import subprocess
import sys
import time
from functools import partial

import gymnasium
import pytest

from benchmarks import gpu
from tests.helpers import ROOT
from vitprune.core.storage import read_json

# A GPU machine may lack these, or have versions that fail.
UNUSED = ("transformers", "openvino", "nncf", "peft", "ftfy")
# Each part's process imports the main script again, and so gets the shortcuts too.
BRIEF = """
import pytest
from benchmarks import gpu
from tests.shortcuts import shorten_runs

shorten_runs(pytest.MonkeyPatch())
if __name__ == "__main__":
    gpu.main()
"""


@pytest.mark.slow
def test_every_part_runs_without_the_unused_packages_and_the_profile_opens(tmp_path, monkeypatch):
    for name in UNUSED:
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    (tmp_path / "brief.py").write_text(BRIEF)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{ROOT}")
    flags = ["--device", "cpu", "--small", "--out", str(tmp_path)]
    subprocess.run([sys.executable, tmp_path / "brief.py", *flags], cwd=ROOT, check=True)
    parts = read_json(tmp_path / "gpu.json", gpu.Report).parts
    runs = {name: part.result for name, part in parts.items() if part.result}
    assert list(runs) == ["front-door", "deploy-on-cpu", "cnn", "widths", "tokens", "optimize"]
    assert all(each.verified_file for each in runs.values())
    assert runs["cnn"].plan.widths and parts["deit-torch"].speedups
    assert gymnasium.make("ViTPrune-v0", profile=tmp_path / "gpu-profile.json").reset()[0].any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("work", "seconds", "failure"),
    [
        (partial(int, "many"), 100, "ValueError: invalid literal"),
        (partial(sys.exit, 7), 100, "It ended with status 7"),
        (partial(time.sleep, 100), 0.1, "It ran out of time"),
        (partial(time.sleep, 100), 0, "No time was left"),
    ],
)
def test_a_part_that_fails_is_reported_and_raises_nothing(tmp_path, work, seconds, failure):
    assert gpu.measure(work, tmp_path / "part.json", seconds).failure.startswith(failure)
