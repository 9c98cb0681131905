import json
import subprocess
import sys

import pytest

from tests.helpers import ROOT
from vitprune.cli import main
from vitprune.pruning.repair.activations import ActivationCache


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (["--data", "nowhere"], "--data nowhere does not exist"),
        (["--data", "empty"], "--data empty holds no images"),
        (["--checkpoint", "nowhere.pt"], "--checkpoint nowhere.pt"),
        (["--model", "vit_tiny_patch16_225"], "Did you mean vit_tiny_patch16_224"),
        (["--model", "./nowhere"], "--model ./nowhere does not exist"),
        (["--model", "nowhere/"], "--model nowhere/ does not exist"),
        (["--model", "empty"], "has no config.json"),
        (["--model", "hf-hub:nobody/nothing"], "cannot be downloaded"),
        (["--model-kwargs", "colour=red"], "--model-kwargs"),
        (["--speedup", "500"], "the fastest plan is predicted to be"),
        (["--speedup", "fast"], "--speedup"),
        (["--budget", "8"], "at most 7 sites"),
        (["--plan", "nowhere.json"], "nowhere.json"),
        (["--profile", "nowhere.json"], "nowhere.json"),
        (["--compare", "map,luck"], "not luck"),
        (["--hyperparams", "gama:1"], "--hyperparams"),
        (["--env", "CartPole-v1"], "ViTPrune-v0"),
        (["--mean", "0.5", "0.5"], "--mean"),
        (["--mean", "nan"], "--mean"),
        (["--crop-pct", "87.5"], "--crop-pct"),
        (["--speedup", "3", "--budget", "0"], "or raise --budget"),
        (["--hyperparams", "policy_kwargs:dict(net_arch=[64])"], "'policy_kwargs': 'dict(net_arch=[64])'"),
        (["-b", "0"], "--batch-size"),
        (["--out", "file/run"], "not a writable folder"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_bad_input_gets_one_message_before_any_long_work(
    model_flags, images, tmp_path, monkeypatch, capsys, extra, cause
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "file").touch()
    monkeypatch.setattr(ActivationCache, "__init__", lambda *arguments: pytest.fail("the long work began"))
    assert main(["run", *model_flags, "--data", str(images), *extra]) == 2
    errors = [line for line in capsys.readouterr().err.splitlines() if line.startswith("vitprune: error:")]
    assert len(errors) == 1
    assert cause in errors[0]
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("command", [["predict", "nowhere", "a.png"], ["eval", "nowhere"]])
def test_missing_run_is_named(command, capsys):
    assert main(command) == 2
    assert "nowhere is not a folder" in capsys.readouterr().err


def test_map_prints_the_best_split_of_a_known_surface(tmp_path, capsys):
    rows = [f"{a},{g},{90 - a * a - 0.5 * g * g}" for a in range(4) for g in range(4)]
    (tmp_path / "t.csv").write_text("\n".join(["attention_removed,gelu_removed,accuracy", *rows]))
    assert main(["map", str(tmp_path / "t.csv"), "--layers", "8", "--budget", "6", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert [printed[key] for key in ("degree", "attention", "gelu", "predicted_accuracy")] == pytest.approx(
        [2, 2, 4, 78]
    )


def test_help_and_the_environment_do_not_import_torch():
    script = (
        "import contextlib, sys, gymnasium, vitprune.cli\n"
        "with contextlib.suppress(SystemExit): vitprune.cli.main(['run', '--help'])\n"
        "gymnasium.make('ViTPrune-v0').reset()\n"
        "assert 'torch' not in sys.modules"
    )
    assert "--speedup" in subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
