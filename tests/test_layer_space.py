"""The features that JointCompress-v0 shares with ViTPrune-v0, on the fake runtime."""

import json
import subprocess
from dataclasses import replace

import pytest
import torch
from torch.nn import functional
from torch.utils.data import TensorDataset

import vitprune
from tests.helpers import ROOT, random_images, tiny_vit
from tests.joint_models import tiny_resnet
from tests.test_run import record_evaluations, stored
from tests.test_torchrun import ON_LOOPBACK, TORCHRUN
from vitprune import InputError, Plan
from vitprune.agents import ppo
from vitprune.cli import main
from vitprune.core.config import JOINT_ENV
from vitprune.core.profile import LatencyTable, Profile
from vitprune.core.storage import read_json, write_json
from vitprune.data.datasets import read_dataset
from vitprune.evaluator.evaluator import Evaluator
from vitprune.pruning.recipes import paper

DEPLOYMENT = ["--env", JOINT_ENV, "--runtime", "fake", "--num-threads", "1"]
GREEDY = ["--algo", "greedy", "--compare", "none"]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def flags(model_flags, images):
    return ["run", *model_flags, *DEPLOYMENT, "--data", str(images), "--evaluations", "1", "--epochs", "0"]


@pytest.fixture(scope="module")
def run(flags, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "first"
    assert main([*flags, "--speedup", "2", "-n", "1000", "--compare", "none", "--out", str(out)]) == 0
    return out


def test_the_profile_measures_each_site_alone(run):
    profile = read_json(run / "profile.json", Profile)
    plans = [each.plan for each in profile.samples if each.logit_error and not each.plan.widths]
    alone = [each for each in plans if len(each.attention + each.gelu) == 1]
    sites = [group for group in profile.groups if group.block is not None]
    assert sites and all(any(map(group.is_removed_by, alone)) for group in sites)


def test_a_saved_policy_meets_another_target_with_no_training(run, tmp_path, monkeypatch):
    monkeypatch.setattr(ppo.PPO, "learn", None)
    search = ["-i", str(run), "--speedup", "3", "--compare", "none", "--stop-after", "search"]
    assert main(["run", *DEPLOYMENT, *search, "--out", str(tmp_path)]) == 0
    assert stored(tmp_path)["searchers"][0]["speedup"] >= 3


def test_a_second_worker_takes_its_evaluations_from_the_study(flags, run, tmp_path, monkeypatch):
    flags = [*flags, *GREEDY, "--profile", str(run), "--speedup", "3", "--stop-after", "search"]
    flags += ["--storage", str(tmp_path / "study.log"), "--study-name", "layers"]
    evaluated = record_evaluations(monkeypatch)
    assert main([*flags, "--out", str(tmp_path / "first")]) == 0
    by_the_first = list(evaluated)
    assert main([*flags, "--out", str(tmp_path / "second")]) == 0
    assert evaluated == by_the_first != []
    assert stored(tmp_path / "second")["plan"] == stored(tmp_path / "first")["plan"]


@pytest.mark.parametrize("int8_share", [0.5, 5])
def test_a_latency_table_decides_whether_int8_is_used(model_flags, flags, tmp_path, monkeypatch, int8_share):
    table, out = tmp_path / "latency.json", tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr("tests.fake_runtime.FakeRuntime.int8_share", int8_share)
        assert main(["latency", *model_flags, *DEPLOYMENT, "--out", str(table)]) == 0
    write_json(table, replace(read_json(table, LatencyTable), machine="odd chip"))
    monkeypatch.setattr(Evaluator, "speedup_of", lambda *_: pytest.fail("The search timed this machine."))
    assert main([*flags, *GREEDY, "--speedup", "2", "--latency-table", str(table), "--out", str(out)]) == 0
    on_target = stored(out)["on_target"]
    assert on_target["machine"] == "odd chip" and on_target["predicted_speedup"] >= 2
    assert read_json(out / "plan.json", Plan).is_quantized == (int8_share < 1)


def test_the_published_recipe_finetunes_a_cnn_with_fewer_channels(images, tmp_path, monkeypatch):
    monkeypatch.setattr(paper, "IMAGES_PER_PART", 16)
    write_json(tmp_path / "plan.json", Plan(widths={"layer2.0.conv1": 8}))
    options = {"env": JOINT_ENV, "runtime": "fake", "plan": tmp_path / "plan.json", "img_size": 32}
    result = vitprune.compress(
        tiny_resnet(),
        images,
        recipe="paper",
        epochs=2,
        skip_accuracy_check=True,
        log_folder=tmp_path,
        **options,
    )
    assert result.recovery.epochs == 2
    assert vitprune.load(result.folder).layer2[0].conv1.out_channels == 8


def test_a_backbone_loses_channels_and_keeps_the_shape_of_its_features(tmp_path):
    dense, data = tiny_vit(depth=2), TensorDataset(random_images(100))
    options = {"env": JOINT_ENV, "runtime": "fake", "levers": "width", "algo": "greedy", "compare": "none"}
    result = vitprune.compress(dense, data, task="features", epochs=1, out=tmp_path, **options)
    images = torch.stack([each.read() for each in read_dataset(data).test])
    cosine = functional.cosine_similarity(
        vitprune.load(tmp_path)(images), dense.forward_features(images), dim=-1
    )
    assert result.plan.widths and result.target_met
    assert (result.metric, result.pruned.accuracy) == (
        "similarity",
        pytest.approx(100 * cosine.mean().item()),
    )


def test_two_processes_deliver_a_model(flags, tmp_path):
    flags = ["torch" if each == "fake" else each for each in flags]
    flags = [*flags, *GREEDY, "--fewer-params", "40", "--epochs", "1", "--time-limit", "1", "--json"]
    command = [*TORCHRUN, *ON_LOOPBACK, "-m", "vitprune", *flags, "--out", tmp_path]
    result = json.loads(subprocess.check_output(command, cwd=ROOT, timeout=600))
    assert (
        sum(each.numel() for each in vitprune.load(tmp_path).parameters()) <= 0.6 * result["dense"]["params"]
    )
    assert result["recovery"]["epochs"] == 1


@torch.no_grad()
def test_apply_removes_dead_channels_and_changes_no_output():
    dense, images = tiny_resnet(), random_images(40, 32)
    dense.layer2[0].bn1.weight[::2] = dense.layer2[0].bn1.bias[::2] = 0
    plan = Plan(widths={"layer2.0.conv1": 8}, precisions={"fc": "int8"})
    with pytest.raises(InputError, match="Pass images"):
        vitprune.apply(dense, plan)
    pruned = vitprune.apply(dense, plan, images)
    assert (pruned.layer2[0].conv1.out_channels, dense.layer2[0].conv1.out_channels) == (8, 16)
    torch.testing.assert_close(pruned(images), dense(images), atol=0.02, rtol=0.02)


@pytest.mark.parametrize("env", ["ViTPrune-v0", JOINT_ENV])
def test_merges_alone_reach_a_target_and_a_higher_one_merges_more(flags, tmp_path, env):
    def run(speedup):
        out = tmp_path / speedup
        search = [*GREEDY, "--env", env, "--levers", "tokens", "--speedup", speedup]
        assert main([*flags, *search, "--out", str(out)]) == 0
        return read_json(out / "plan.json", Plan), stored(out)["speedup"]["measured"]

    (mild, mild_speedup), (strong, strong_speedup) = run("1.15"), run("1.5")
    assert mild == mild.setting and strong == strong.setting
    assert 1.15 <= mild_speedup < 1.5 <= strong_speedup
