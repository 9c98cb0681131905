"""Two processes under torchrun, against one."""

import io
import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests import ranks
from tests.helpers import FAMILIES, ROOT, tiny_model
from tests.test_run import BRIEF, stored
from vitprune import Plan
from vitprune.core.storage import write_json
from vitprune.pruning.cut import Surgeon

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
ON_LOOPBACK = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]


@pytest.fixture(scope="module")
def runs(model_flags, images, tmp_path_factory):
    one, two = tmp_path_factory.mktemp("one"), tmp_path_factory.mktemp("two")
    write_json(one / "plan.json", Plan((2,), (1, 3)))
    flags = ["run", *model_flags, "--data", str(images), *BRIEF, "--plan", str(one / "plan.json"), "--json"]
    with pytest.MonkeyPatch.context() as patch:
        assert ranks.run(one, flags, patch.setattr) == 0
    command = [*TORCHRUN, *ON_LOOPBACK, "-m", "tests.ranks", two, *flags]
    (two / "printed").write_bytes(subprocess.check_output(command, cwd=ROOT, timeout=600))
    return one, two


@pytest.mark.parametrize(
    "job", ["quick", "given up", "repair", "repaired", "quick training", "paper training"]
)
def test_two_processes_compute_what_one_does(runs, job):
    one, two = (load_file(run / "jobs.safetensors") for run in runs)
    assert one[job].any()
    torch.testing.assert_close(two[job], one[job], atol=2e-4, rtol=0)
    if "training" in job:
        assert (one[job] - one["repaired"]).abs().max() > 1e-3


def test_two_processes_deliver_the_accuracy_of_one(runs):
    one, two = (stored(run / "run") for run in runs)
    assert two["recovery"] == one["recovery"]
    assert two["pruned"]["accuracy"] == one["pruned"]["accuracy"]


def test_the_processes_share_the_images_and_one_reports(runs):
    one, two = runs
    alone = int((one / "reads-0").read_text())
    leader, follower = (int((two / f"reads-{rank}").read_text()) for rank in range(2))
    assert leader + follower == pytest.approx(alone, rel=0.05)
    assert follower > 0.25 * alone
    assert json.loads((two / "printed").read_text())["plan"] == stored(two / "run")["plan"]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_pruned_family_can_be_sent_to_another_process(family):
    model, sent = Surgeon(tiny_model(family), drop_dead_tokens=True).blank(Plan((0,), (1,))), io.BytesIO()
    torch.save(model, sent)
    assert repr(torch.load(io.BytesIO(sent.getvalue()), weights_only=False)) == repr(model)
