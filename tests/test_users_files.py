"""A command touches only its own files, gives nothing away, and outlives the loss of an image."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import vitprune
from tests.helpers import slow, tiny_vit
from tests.models.trained import NAMES, write_folder
from tests.test_failed_runs import follow, printed
from vitprune import InputError, Plan, VitpruneError
from vitprune.compression import recovery as recover
from vitprune.core.secrets import without_password
from vitprune.evaluator import verification as verify
from vitprune.serving import export as command


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    follow(folder, write_folder(folder / "data"))
    return folder / "run"


def test_a_way_out_of_a_new_folder_overwrites_nothing(run, tmp_path, capsys):
    (tmp_path / "model.onnx").write_text("mine")
    assert printed(capsys, "export", run, "--out", tmp_path / "new" / "..")[0] == 2
    with pytest.raises(InputError, match="is not empty"):
        follow(run.parent, run.parent / "data", out=tmp_path / "new" / "..")
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {"model.onnx": "mine"}


@pytest.mark.parametrize(
    ("name", "ending", "status"), [("server.py", signal.SIGTERM, 143), ("model.onnx", None, 2)]
)
def test_files_that_appear_during_an_export_are_left_alone(
    run, name, ending, status, tmp_path, monkeypatch, capsys
):
    measure = command._measure

    def meanwhile(*arguments):
        (tmp_path / name).write_text("mine")
        if ending:
            signal.raise_signal(ending)
        return measure(*arguments)

    monkeypatch.setattr(command, "_measure", meanwhile)
    assert printed(capsys, "export", run, "--out", tmp_path)[0] == status
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {name: "mine"}
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_resuming_keeps_an_edited_card(tmp_path):
    data, card = write_folder(tmp_path / "data"), tmp_path / "run" / "README.md"
    follow(tmp_path, data)
    card.write_text("mine")
    follow(tmp_path, data, resume=True)
    assert card.read_text() == "mine"
    card.with_name("model.onnx").unlink()
    follow(tmp_path, data, resume=True)
    assert [each.read_text() for each in card.parent.glob("*-old-*")] == ["mine"]
    assert "Target met" in card.read_text()


@pytest.mark.parametrize("form", [slow("pt2"), slow("openvino")])
def test_a_full_disk_ends_an_export_with_one_line(run, form, tmp_path):
    done = subprocess.run(
        [sys.executable, "-B", "-m", "vitprune", "export", run, "--format", form, "--out", tmp_path / "out"],
        preexec_fn=lambda: resource.setrlimit(
            resource.RLIMIT_FSIZE, (80_000, 80_000) if form == "pt2" else (30_000,) * 2
        ),
        capture_output=True,
        text=True,
    )
    assert (done.returncode, list(tmp_path.iterdir())) == (1, [])
    assert (
        done.stderr.splitlines()[-1].startswith("vitprune: error: Cannot write")
        and "Traceback" not in done.stderr
    )


def test_a_full_temporary_folder_is_named_as_such(tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(onnx, "save", full)
    with pytest.raises(VitpruneError, match=r"the temporary folder .* TMPDIR"):
        follow(tmp_path, write_folder(tmp_path / "data"))


@pytest.mark.parametrize("runtime", ["onnx", slow("openvino")])
def test_relative_paths_leave_no_absolute_one_and_the_data_is_still_found(
    runtime, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    follow(Path(), write_folder(Path("data")), Plan(linear_precision="int8"), runtime=runtime, max_drop=100)
    monkeypatch.chdir("data")
    status, text = printed(
        capsys, "export", "../run", "--out", "../out", *["--format", "pt2"] * (runtime != "onnx")
    )
    assert status == 0 and "the run's test split" in text
    secrets = [str(each).encode() for each in (tmp_path, Path(sys.prefix), Path(vitprune.__file__).parent)]
    for file in filter(Path.is_file, tmp_path.glob("[ro]*/**/*")):
        assert not any(each in file.read_bytes() for each in secrets), file


@pytest.mark.parametrize(
    "storage",
    [
        "postgresql:/me:s3cret@localhost/db",
        "postgresql//me:s3cret@localhost/db",
        "me:s3cret@localhost/db",
        "host=localhost password=s3cret",
        "password = 's3cret s3cret'",
    ],
)
def test_a_mistyped_storage_shows_no_password_and_makes_no_file(storage, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for flag in ("--storage", "--storag"):
        status, text = printed(capsys, "run", flag, storage, "--study-name", "a")
        assert (status, "s3cret" in text, list(tmp_path.iterdir())) == (2, False, [])


@pytest.mark.parametrize("text", ["--model hf-hub:owner/name@main", "Cannot read shots/12:30/cat@2x.png"])
def test_a_revision_or_a_path_is_taken_for_no_password(text):
    assert without_password(text) == text


def test_control_characters_in_class_names_are_spelled_out_in_the_card_and_the_report(tmp_path):
    names = [f"{name}\x1b[2J\u202e\u200f" for name in NAMES]
    follow(tmp_path, write_folder(tmp_path / "data", names), Plan((0, 1), (0, 1)))
    for file in ("README.md", "report.html"):
        text = (tmp_path / "run" / file).read_text()
        assert "u202e" in text and not set(text) & set("\x1b\u202e\u200f")


@pytest.mark.parametrize(
    "options", [{"img_size": 4200}, {"img_size": 2048}, {"img_size": 1024, "crop_pct": 0.1}], ids=str
)
def test_too_large_an_image_is_refused_before_the_model_runs(options, tmp_path):
    model = tiny_vit()
    model.register_forward_pre_hook(lambda *_: pytest.fail("The model ran."))
    with pytest.raises(InputError, match="--img-size"):
        follow(tmp_path, write_folder(tmp_path / "data"), model=model, **options)


@pytest.mark.parametrize("folder", ["", "val"], ids=["given splits", "our own split"])
@pytest.mark.slow
def test_a_training_image_that_vanishes_neither_ends_the_run_nor_blocks_resuming(
    folder, tmp_path, monkeypatch
):
    data, finetune, plan = write_folder(tmp_path / "data") / folder, recover.recover, Plan(gelu=(1,))
    expected = follow(tmp_path, data, plan, out=tmp_path / "whole")
    options = {"epochs": 1, "resume": True, "max_drop": 100}

    def lose_an_image(candidate, evaluator, *rest):
        Path(evaluator.workload.calibration.name(0)).unlink()
        return finetune(candidate, evaluator, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("vitprune.pipeline.recover", lose_an_image)
        patch.setattr(verify, "with_checked_test", lambda *_: signal.default_int_handler(0, None))
        follow(tmp_path, data, plan, **options)
    result = follow(tmp_path, data, plan, **options)
    assert (result.test_digest, result.inputs_digest) == (expected.test_digest, expected.inputs_digest)
    assert result.images.skipped == 1
    shutil.copy(next(data.rglob("*.png")), next(data.rglob("*.png")).with_name("new.png"))
    with pytest.raises(InputError, match="other weights, images"):
        follow(tmp_path, data, plan, **options)
