"""The GPU benchmark's steps, on the CPU and at a small size."""

import pytest

from benchmarks import gpu
from tests.helpers import tiny_vit
from vitprune.pacer import Pacer
from vitprune.runtimes.timing import Repeats


@pytest.mark.parametrize(("pacer", "opening"), [(Pacer(), "Measured over dense"), (Pacer(0), "Not measured")])
def test_published_plan_has_a_line_for_each_runtime_and_batch(pacer, opening, monkeypatch, capsys):
    dense = tiny_vit(depth=12)
    monkeypatch.setattr(gpu.timm, "create_model", lambda _: dense)
    monkeypatch.setattr(gpu, "REPEATS", Repeats(0))
    with gpu.torch.compiler.set_stance("force_eager"):
        gpu.time_published_plan("cpu", pacer)
    assert [line.startswith(opening) for line in capsys.readouterr().out.splitlines()] == [True] * 4
