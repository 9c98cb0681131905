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
from vitprune.budget import choose_budget
from vitprune.core.config import Config
from vitprune.core.storage import read_json
from vitprune.evaluator.evaluator import Evaluator
from vitprune.loading.load import load
from vitprune.pruning.pruner import Pruner
from vitprune.pruning.recipes import paper, quick
from vitprune.scale.torchrun import process_group

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
ON_LOOPBACK = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]


@pytest.fixture(scope="module")
def two(model_flags, images, tmp_path_factory):
    out = tmp_path_factory.mktemp("two")
    flags = ["run", *model_flags, "--data", images, *BRIEF, "--budget", "3", "--json"]
    flags += ["--algo", "greedy", "--compare", "none", "--stop-after", "search"]
    command = [*TORCHRUN, *ON_LOOPBACK, "-m", "tests.ranks", out, *flags]
    (out / "printed").write_bytes(subprocess.check_output(command, cwd=ROOT, timeout=600))
    return out


@pytest.fixture(scope="module")
def one(two):
    config = read_json(two / "run" / "config.json", Config)
    workload = load(config)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(paper, "IMAGES_PER_PART", ranks.PART)
        patch.setattr(quick, "BATCH_SIZE", ranks.BATCH_SIZE)
        return ranks.jobs(Evaluator(workload, choose_budget(workload, config, config.levers)))


@pytest.mark.parametrize(
    "job", ["quick", "repair", "repaired", "quick training", "paper training", "width", "width training"]
)
@pytest.mark.slow
def test_two_processes_compute_what_one_does(one, two, job):
    shared = load_file(two / "jobs.safetensors")[job]
    # A repair's float32 sums differ by a tenth of this when one process merely batches them otherwise.
    assert (shared - one[job]).norm() < 3e-3 * one[job].norm()
    if "training" in job:
        assert (one["repaired"] - one[job]).norm() > 1e-2 * one[job].norm()


@pytest.mark.slow
def test_two_processes_get_the_same_images_right(one, two):
    shared = load_file(two / "jobs.safetensors")
    assert torch.equal(shared["correct"], one["correct"])


@pytest.mark.slow
def test_the_processes_share_the_images_and_one_reports(two):
    leader, follower = (int((two / f"reads-{rank}").read_text()) for rank in range(2))
    assert 0.5 * leader < follower < leader
    assert json.loads((two / "printed").read_text())["searchers"] == stored(two / "run")["searchers"]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_pruned_family_can_be_sent_to_another_process(family):
    model, sent = Pruner(tiny_model(family), drop_dead_tokens=True).prune(Plan((0,), (1,))), io.BytesIO()
    torch.save(model, sent)
    assert repr(torch.load(io.BytesIO(sent.getvalue()), weights_only=False)) == repr(model)


@pytest.mark.slow
def test_a_group_of_one_does_its_jobs_alone(two, monkeypatch):
    for name, value in {
        "RANK": "0",
        "WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "0",
    }.items():
        monkeypatch.setenv(name, value)
    config = read_json(two / "run" / "config.json", Config)
    with process_group("cpu"):
        workload = load(config)
        teacher = Evaluator(workload, choose_budget(workload, config, config.levers)).teacher
        assert teacher.score(workload.dense).agreement == 100
