"""Run folders that earlier releases wrote. They are never regenerated: a new format adds a folder."""

import json

import gymnasium
import onnxruntime
import pytest
import torch
from safetensors.torch import load_file

import vitprune
from tests.helpers import ROOT
from vitprune.agents import ppo
from vitprune.agents.policy import restored
from vitprune.cli import main
from vitprune.core.config import Config
from vitprune.core.storage import read_json
from vitprune.store.run_folder import read_policy

FIXTURES = ROOT / "tests" / "fixtures"
RUNS, SWIN = [FIXTURES / "run-v1"], FIXTURES / "run-v1-swin"
IMAGES = torch.arange(3 * 3 * 16 * 16).mul(0.37).sin().reshape(3, 3, 16, 16)

every_run = pytest.mark.parametrize("run", RUNS, ids=lambda run: run.name)


@every_run
@torch.no_grad()
def test_both_model_files_still_give_the_logits_that_they_gave(run):
    expected = torch.tensor(json.loads(run.with_suffix(".logits.json").read_text()))
    exported = onnxruntime.InferenceSession(run / "model.onnx").run(["logits"], {"images": IMAGES.numpy()})
    for logits in (vitprune.load(run)(IMAGES), torch.tensor(exported[0])):
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


@every_run
def test_records_still_open_and_agree(run):
    result = read_json(run / "result.json", vitprune.Result)
    assert result.plan == read_json(run / "plan.json", vitprune.Plan)
    assert result.target == read_json(run / "config.json", Config).target
    policy = read_policy(run)
    loaded = restored(policy).state_dict()
    assert all((loaded[name].numpy() == weights).all() for name, weights in policy.weights.items())


@every_run
def test_profile_still_predicts_about_the_speedup_that_it_did(run):
    result = read_json(run / "result.json", vitprune.Result)
    env = gymnasium.make("ViTPrune-v0", profile=run / "profile.json")
    env.reset()
    infos = [env.step(int(removed))[-1] for removed in result.plan.mask(4)]
    assert infos[-1]["predicted_speedup"] == pytest.approx(result.speedup.predicted, rel=0.02)


@pytest.mark.parametrize("run", [*RUNS, SWIN], ids=lambda run: run.name)
def test_policy_still_steers_the_search_for_a_new_target(run, tmp_path, monkeypatch):
    """Any rollout meets a budget, so what counts is that the stored network chose the actions."""
    networks, roll_out = [], ppo.roll_out
    monkeypatch.setattr(
        ppo, "roll_out", lambda network, *rest: networks.append(network) or roll_out(network, *rest)
    )
    flags = ["-i", str(run), "--budget", "2", "--compare", "none", "--stop-after", "search"]
    assert main(["run", *flags, "--out", str(tmp_path)]) == 0
    assert read_json(tmp_path / "plan.json", vitprune.Plan).mask(4).sum() == 2
    stored = load_file(run / "policy.safetensors")
    assert networks
    for network in networks:
        torch.testing.assert_close(dict(network.state_dict()), stored, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("run", "side"), [(SWIN, 32), (FIXTURES / "run-v1-beit-backbone", 16)], ids=["swin", "beit"]
)
@torch.no_grad()
def test_other_families_still_give_the_outputs_that_they_gave(run, side):
    expected = torch.tensor(json.loads(run.with_suffix(".outputs.json").read_text()))
    image = torch.arange(3 * side * side).mul(0.37).sin().reshape(1, 3, side, side)
    torch.testing.assert_close(vitprune.load(run)(image).flatten(), expected, atol=1e-4, rtol=1e-4)
    assert read_json(run / "result.json", vitprune.Result).target_met


@torch.no_grad()
def test_joint_run_still_gives_its_logits_and_its_records_still_open():
    run, images = FIXTURES / "run-v1-joint", torch.arange(3 * 32 * 32).mul(0.37).sin().reshape(1, 3, 32, 32)
    expected = torch.tensor(json.loads(run.with_suffix(".logits.json").read_text()))
    torch.testing.assert_close(vitprune.load(run)(images), expected, atol=1e-4, rtol=1e-4)
    result = read_json(run / "result.json", vitprune.Result)
    assert result.plan.widths and result.target == read_json(run / "config.json", Config).target
    env = gymnasium.make("JointCompress-v0", profile=run / "profile.json")
    assert env.reset(options={"fewer_params": 50})[0] in env.observation_space
