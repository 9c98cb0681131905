"""What release 1 (commit 1cb8c1f) offered and stored. The fixtures are never regenerated."""

import argparse
import inspect
import json
import shutil
from dataclasses import fields

import gymnasium
import numpy as np
import onnxruntime
import optuna
import pytest
import torch
from safetensors.numpy import load_file

import vitprune
from tests.helpers import FLAT, ROOT, TINY_NAME
from vitprune.agents.policy import restored
from vitprune.cli import build_parser, main
from vitprune.core.config import Config
from vitprune.core.storage import as_fields, read_json
from vitprune.scale.storage import open_storage
from vitprune.store.profiles import read_profile
from vitprune.store.run_folder import read_policy

FIXTURES = ROOT / "tests" / "fixtures"
RELEASE = FIXTURES / "release-v1"
SURFACE, EPISODES = (json.loads((RELEASE / f"{name}.json").read_text()) for name in ("surface", "episodes"))
ARRAYS = load_file(RELEASE / "episodes.safetensors")
IMAGES = torch.arange(3 * 3 * 16 * 16).mul(0.37).sin().reshape(3, 3, 16, 16)

MODEL = ["--model", TINY_NAME, "--checkpoint", "dense.safetensors", "--model-kwargs"]
MODEL += [f"{name}={value}" for name, value in FLAT.items()]
RUN = ["run", *MODEL, "--data", "images", "--num-threads", "1", "--evaluations", "2", "--epochs", "2"]
RUN += ["--algo", "greedy", "--compare", "none", "--resume"]


@pytest.fixture
def released_inputs(images, tmp_path, monkeypatch):
    """A working directory with the weights and the images that the fixtures were made from."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(RELEASE / "dense.safetensors", tmp_path)
    shutil.copytree(images, "images")


@pytest.mark.parametrize("name", SURFACE["names"])
def test_public_name_keeps_its_arguments_in_order_and_its_attributes(name):
    assert name in vitprune.__all__
    public, released = getattr(vitprune, name), SURFACE["names"][name]
    if parameters := released.get("parameters"):
        assert list(inspect.signature(public).parameters)[: len(parameters)] == parameters
    assert set(released.get("attributes", ())) <= set(dir(public))


def test_compress_keeps_its_options():
    assert set(SURFACE["options"]) <= {field.name for field in fields(Config)}


@pytest.mark.parametrize("command", SURFACE["flags"])
def test_command_keeps_its_flags_and_their_choices(command):
    commands = next(each for each in build_parser()._actions if isinstance(each, argparse._SubParsersAction))
    actions = commands.choices[command]._actions
    now = {flag: action for action in actions for flag in action.option_strings or [action.dest]}
    for flag, released in SURFACE["flags"][command].items():
        assert (now[flag].dest, now[flag].nargs) == (released["dest"], released["nargs"])
        assert set(released["choices"]) <= set(now[flag].choices or ())


@pytest.mark.parametrize("env", SURFACE["environments"])
def test_environment_keeps_its_id_and_its_vector_form(env):
    assert gymnasium.make_vec(env, 2).reset(seed=0)[0].shape[0] == 2


@pytest.mark.parametrize("index", range(len(EPISODES)))
def test_episode_has_the_released_observations_and_plan_and_about_its_speed(index):
    """Predicted values may change, but each entry of an observation keeps its meaning."""
    episode = EPISODES[index]
    stored = FIXTURES / episode["profile"] / "profile.json"
    profile = stored if stored.exists() else episode["profile"]
    env = gymnasium.make(episode["env"], profile=profile, **episode["arguments"])
    first = env.reset(seed=index, options=episode["options"])[0]
    observations, _, _, _, infos = zip(*map(env.step, episode["actions"]), strict=True)
    released, now, info = ARRAYS[f"{index}/observations"], np.array([first, *observations]), episode["info"]
    # The place, the counts and the limits that are set; or the place, the parameters and the layer's kind.
    same = [0, 1, 2, 3, 13, 14, 15, 16] if episode["env"] == "ViTPrune-v0" else [0, 3, 9]
    assert now.shape == released.shape
    np.testing.assert_allclose(now[:, same], released[:, same], atol=1e-3)
    assert as_fields(infos[-1]["plan"]) == info["plan"]
    # A model with no attention layer cannot see its image, so its speed is of no use, and is never timed.
    if len(info["plan"]["attention"]) < env.unwrapped.profile.depth or episode["env"] != "ViTPrune-v0":
        assert infos[-1]["predicted_speedup"] == pytest.approx(info["predicted_speedup"], rel=0.05)


@pytest.mark.parametrize("run", ["run-v1", "run-v1-swin"])
@torch.no_grad()
def test_policy_gives_the_released_logits(run):
    network = restored(read_policy(FIXTURES / run))
    logits = network.get_distribution(torch.from_numpy(ARRAYS["1/observations"])).distribution.logits
    np.testing.assert_allclose(logits, ARRAYS[f"{run}/logits"], atol=1e-4)


@torch.no_grad()
def test_joint_run_gives_the_released_logits_from_both_files():
    run = FIXTURES / "run-v1-joint-vit"
    expected = json.loads(run.with_suffix(".logits.json").read_text())
    exported = onnxruntime.InferenceSession(run / "model.onnx").run(None, {"images": IMAGES.numpy()})[0]
    np.testing.assert_allclose(vitprune.load(run)(IMAGES), expected["model.safetensors"], atol=1e-4)
    np.testing.assert_allclose(exported, expected["model.onnx"], atol=1e-4)


@pytest.mark.usefixtures("released_inputs")
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("run-v1-unfinished", ["--budget", "2"]),
        ("run-v1-joint-unfinished", ["--env", "JointCompress-v0", "--fewer-params", "40"]),
    ],
)
def test_unfinished_run_goes_on_from_its_checkpoint_to_the_released_model(name, flags, tmp_path, monkeypatch):
    """Each was interrupted in the second of its two epochs of 6 steps."""
    run = shutil.copytree(FIXTURES / name, tmp_path / name)
    config = json.loads((run / "config.json").read_text())
    (run / "config.json").write_text(json.dumps(config | {"data": str(tmp_path / "images")}))
    steps, step = [], torch.optim.Adam.step
    monkeypatch.setattr(torch.optim.Adam, "step", lambda optimiser: steps.append(step(optimiser)))

    assert main([*RUN, *flags, "--out", name]) == 0
    assert len(steps) == 6
    expected = json.loads((FIXTURES / f"{name}.logits.json").read_text())
    np.testing.assert_allclose(vitprune.load(run)(IMAGES).detach(), expected, atol=0.05)


@pytest.mark.usefixtures("released_inputs")
def test_latency_table_still_steers_a_search(tmp_path):
    table = ["--latency-table", str(RELEASE / "latency.json"), "--stop-after", "search"]
    assert main([*RUN, "--budget", "2", *table, "--out", "run"]) == 0
    released = json.loads((RELEASE / "latency.json").read_text())
    assert (
        read_profile(tmp_path / "run/profile.json").check_error_percent
        == released["latency"]["check_error_percent"]
    )
    assert read_json(tmp_path / "run/result.json", vitprune.Result).on_target.machine == released["machine"]


@pytest.mark.usefixtures("released_inputs")
def test_study_still_answers_a_search_with_no_new_trial(tmp_path):
    def trials():
        return optuna.load_study(study_name="pinned", storage=open_storage("study.log")).trials

    shutil.copy(RELEASE / "study.log", tmp_path)
    before = trials()
    study = ["--storage", "study.log", "--study-name", "pinned", "--stop-after", "search"]
    assert main([*RUN, "--budget", "2", *study, "--out", "run"]) == 0
    assert trials() == before
    plan = json.loads((tmp_path / "run/result.json").read_text())["plan"]
    assert plan in [trial.user_attrs["plan"] for trial in before]
