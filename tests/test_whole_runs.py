"""A finished run is whole, whatever interrupted it and whatever happened to its files."""

import json
import multiprocessing
import os
import shutil
import signal
from collections import Counter
from pathlib import Path

import optuna
import pytest

import vitprune
from tests.helpers import ROOT, slow
from tests.shortcuts import PRELOADED, shorten_runs
from tests.small_runs import searched
from tests.test_run import stored
from vitprune import InputError
from vitprune.cli import main
from vitprune.core.config import DEPTH_ENV, JOINT_ENV
from vitprune.evaluator import verification as verify
from vitprune.scale.storage import open_storage
from vitprune.store.integrity import hash_files

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=[DEPTH_ENV, slow(JOINT_ENV)])
def finished(request, model_flags, images, tmp_path_factory):
    """A run's flags and its folder."""
    flags, folder = searched(request.param, model_flags, images), tmp_path_factory.mktemp("runs")
    assert main([*flags, "--stop-after", "profile", "--out", str(folder / "base")]) == 0
    flags += ["--profile", str(folder / "base"), "--resume"]
    assert main([*flags, "--out", str(folder / "run")]) == 0
    return flags, folder / "run"


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished[1], tmp_path / "run")


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def assert_gives_the_reported_accuracy(run, capsys):
    result = stored(run)
    assert result["files"] == hash_files(run)
    for runtime in ("torch", "onnx"):
        capsys.readouterr()
        assert main(["eval", str(run), "--runtime", runtime, "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["accuracy"] == result["pruned"]["accuracy"]


@pytest.fixture(autouse=True)
def brief_evaluation(monkeypatch):
    monkeypatch.setattr("vitprune.serving.inference.EVAL_REPEATS", verify.Repeats(0.01))


def interrupt_at_a_new_write(flags, log, how):
    """Runs until a write that no earlier attempt was interrupted at, and stops before its rename."""
    real, counts = Path.replace, Counter()
    if how == "kill":
        shorten_runs(pytest.MonkeyPatch())

    def replace(source, target):
        counts[target.name] += 1
        if (key := f"{target.name} {counts[target.name]}") in log.read_text().splitlines():
            return real(source, target)
        log.write_text(f"{log.read_text()}{key}\n")
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        Path.replace = real
        raise KeyboardInterrupt

    Path.replace = replace
    try:
        return main(flags)
    finally:
        Path.replace = real


@pytest.mark.parametrize("how", ["kill", "ctrl-c"])
def test_a_run_that_is_interrupted_at_every_write_ends_whole(finished, how, tmp_path, capsys):
    (flags, expected), out, log = finished, tmp_path / "run", tmp_path / "writes"
    flags, verified = [*flags, "--out", str(out)], None
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    log.touch()
    while True:
        if how == "kill":
            (process := context.Process(target=interrupt_at_a_new_write, args=(flags, log, how))).start()
            process.join()
        status = process.exitcode if how == "kill" else interrupt_at_a_new_write(flags, log, how)
        assert status in (0, 130, -signal.SIGKILL)
        if verified or (out / "result.json").exists():
            verified = verified or stored(out)["files"]
            assert hash_files(out) == verified
        if status == 0:
            break
    names = {each.name for each in expected.iterdir()}
    assert names == {each.name for each in out.iterdir()}
    assert names - {"tensorboard"} <= {line.split()[0] for line in log.read_text().splitlines()}
    assert verified == stored(expected)["files"]
    assert_gives_the_reported_accuracy(out, capsys)


@pytest.mark.parametrize("has_hashes", [True, False])
def test_a_damaged_export_is_named_everywhere_and_rebuilt_by_resume(finished, run, has_hashes, capsys):
    if not has_hashes:
        (run / "result.json").write_text(json.dumps(stored(run) | {"files": None}))
    weights = (run / "model.safetensors").stat().st_ino
    halve(run / "model.onnx")
    assert main(["eval", str(run), "--runtime", "onnx"]) == 2
    assert main(["export", str(run), "--out", str(run.parent / "served")]) == 2
    assert main(["report", str(run)]) == 0
    assert capsys.readouterr().err.count("model.onnx") == 3
    assert "may not hold" in (run / "report.html").read_text()
    assert main([*finished[0], "--out", str(run)]) == 0
    assert "may not hold" not in (run / "report.html").read_text()
    assert (run / "model.safetensors").stat().st_ino == weights
    assert stored(run)["searchers"] == stored(finished[1])["searchers"]
    assert_gives_the_reported_accuracy(run, capsys)


def test_resume_rebuilds_the_card_and_the_documents(finished, run):
    (run / "result.json").write_text(json.dumps(stored(run) | {"files": None}))
    halve(run / "model.json")
    assert main([*finished[0], "--out", str(run)]) == 0
    for names in (["model.json"], ["plan.json", "README.md", "predict.py", "report.html"]):
        for name in names:
            (run / name).unlink()
        assert main([*finished[0], "--out", str(run)]) == 0
    assert {each.name for each in run.iterdir()} == {each.name for each in finished[1].iterdir()}
    assert stored(run)["files"] == stored(finished[1])["files"]


@pytest.mark.parametrize("fault", ["missing", "one bit"])
def test_lost_weights_are_an_error_that_removes_no_other_file(finished, run, fault, capsys):
    content = bytearray((path := run / "model.safetensors").read_bytes())
    content[-4] ^= 1
    path.unlink() if fault == "missing" else path.write_bytes(content)
    before = hash_files(run)
    assert main([*finished[0], "--out", str(run)]) == 2
    assert "model.safetensors" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"model.safetensors (is missing|has changed)"):
        vitprune.load(run)
    assert hash_files(run) == before


def test_a_card_with_other_line_ends_is_the_same_card(run):
    (run / "model.json").write_bytes((run / "model.json").read_bytes().replace(b"\n", b"\r\n"))
    assert vitprune.load(run).pretrained_cfg["label_names"] == ["blue", "green", "red"]


def test_a_test_image_that_vanishes_is_named_and_skipped(finished, images, tmp_path, monkeypatch, capsys):
    data, real = shutil.copytree(images, tmp_path / "images"), verify.with_checked_test

    def vanish(*arguments):
        (data / "test/red/3.png").unlink()
        return real(*arguments)

    monkeypatch.setattr(verify, "with_checked_test", vanish)
    assert main([*finished[0], "--data", str(data), "--out", str(tmp_path / "run")]) == 0
    result = stored(tmp_path / "run")
    assert (result["images"]["test"], result["images"]["skipped"]) == (32, 1)
    assert any("red/3.png" in note for note in result["notes"])
    for has_changed in (False, True):
        capsys.readouterr()
        assert main(["eval", str(tmp_path / "run")]) == 0
        assert ("have changed since the run" in "".join(capsys.readouterr())) == has_changed
        (data / "test/red/4.png").unlink(missing_ok=True)


@pytest.mark.parametrize("tail", [b'{"op_code":4,"wor', b'{"op_code":4,"wor\n', b"\0\0\0"])
def test_a_torn_last_line_does_not_end_a_study(tail, tmp_path):
    path = Path(shutil.copy(ROOT / "tests/fixtures/release-v1/study.log", tmp_path))

    def study():
        storage = open_storage(str(path))
        return optuna.load_study(study_name=storage.get_all_studies()[0].study_name, storage=storage)

    count = len(study().trials)
    path.write_bytes(path.read_bytes() + tail)
    for _ in range(2):
        study().add_trial(optuna.create_trial(value=1))
    assert len(study().trials) == count + 2


def test_a_folder_whose_name_is_no_utf8_works(finished, images, tmp_path, capsys):
    out = tmp_path / os.fsdecode(b"caf\xe9")
    assert main([*finished[0], "--out", str(out)]) == 0
    assert "caf\\xe9" in capsys.readouterr().out
    assert main([*finished[0], "--out", str(out), "--json"]) == 0
    assert main(["predict", str(out), str(images / "test/red/0.png")]) == 0
    assert main(["report", str(out)]) == 0
    assert main(["export", str(out), "--out", str(out / "served")]) == 0
    assert_gives_the_reported_accuracy(out, capsys)
