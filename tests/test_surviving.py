"""Runs that are killed, interrupted or short of disk."""

import errno
import multiprocessing
import os
import random
import shutil
import signal
from collections import Counter
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torchvision.transforms import Compose, Resize, ToTensor

import vitprune
from tests.helpers import tiny_vit, write_images
from tests.shortcuts import PRELOADED, shorten_runs
from tests.test_run import BRIEF, stored
from vitprune.cli import main
from vitprune.compression.search import Search
from vitprune.evaluator import worker
from vitprune.evaluator.evaluator import Evaluator
from vitprune.pruning.trainer import Trainer
from vitprune.store.journal import Journal

# Each takes a whole run. After a change to what is journalled, set it to 20.
KILLS = int(os.environ.get("VITPRUNE_KILLS", 2))
EPOCHS, STEPS_PER_EPOCH = 3, 6
STEPS = {"evaluation": (Evaluator, "_score"), "repair": (worker, "repair_stream"), "batch": (Trainer, "step")}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def flags(model_flags, images, tmp_path_factory):
    flags, base = ["run", *model_flags, "--data", str(images), *BRIEF], tmp_path_factory.mktemp("profile")
    assert main([*flags, "--stop-after", "profile", "--out", str(base)]) == 0
    return [*flags, "--profile", str(base), "--budget", "3", "--epochs", str(EPOCHS), "--resume"]


def ctrl_c():
    raise KeyboardInterrupt


def counting(patch, interrupt_at=None, interrupt=ctrl_c):
    """Counts the steps that are completed, and calls `interrupt` in place of one."""
    counts = Counter()

    def wrap(name, real):
        def counted(*arguments, **options):
            if (name, counts[name]) == interrupt_at:
                interrupt()
            counts[name] += 1
            return real(*arguments, **options)

        return counted

    for name, (owner, attribute) in STEPS.items():
        patch.setattr(owner, attribute, wrap(name, getattr(owner, attribute)))
    return counts


@pytest.fixture(scope="module")
def alone(flags, tmp_path_factory):
    out = tmp_path_factory.mktemp("alone")
    with pytest.MonkeyPatch.context() as patch:
        counts = counting(patch)
        assert main([*flags, "--out", str(out)]) == 0
    return out, counts


def assert_same_run(out, expected):
    assert stored(out, "plan.json") == stored(expected, "plan.json")
    torch.testing.assert_close(
        *(load_file(each / "model.safetensors") for each in (out, expected)), atol=0, rtol=0
    )
    assert {each.name for each in out.iterdir()} == {each.name for each in expected.iterdir()}


def run_until_killed(flags, step):
    shorten_runs(pytest.MonkeyPatch())
    counting(pytest.MonkeyPatch(), step, lambda: os.kill(os.getpid(), signal.SIGKILL))
    main(flags)


@pytest.mark.parametrize("seed", range(KILLS))
def test_run_that_is_killed_and_resumed_ends_as_the_one_left_alone(flags, alone, tmp_path, seed):
    expected, needed = alone
    # A new kind of step for each seed.
    kind = ("batch", "evaluation", "repair")[seed % 3]
    step = kind, random.Random(seed).randrange(needed[kind])
    context, flags = multiprocessing.get_context("forkserver"), [*flags, "--out", str(tmp_path)]
    context.set_forkserver_preload(PRELOADED)
    process = context.Process(target=run_until_killed, args=(flags, step))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert (tmp_path / "unfinished").exists() and not (tmp_path / "result.json").exists()
    assert main(flags) == 0
    assert_same_run(tmp_path, expected)


def test_ctrl_c_keeps_the_best_so_far_and_resuming_repeats_one_epoch_at_most(flags, alone, tmp_path, capsys):
    (expected, needed), flags, spent = alone, [*flags, "--out", str(tmp_path)], Counter()

    def attempt(interrupt_at):
        with pytest.MonkeyPatch.context() as patch:
            counts = counting(patch, interrupt_at)
            status = main(flags)
        spent.update(counts)
        return status

    assert attempt(("evaluation", 2)) == 130
    plan = stored(tmp_path, "plan.json")
    assert len(plan["attention"] + plan["gelu"]) == 3
    assert attempt(("batch", STEPS_PER_EPOCH + 2)) == 130
    assert "best model so far" in capsys.readouterr().err
    assert vitprune.load(tmp_path)(torch.zeros(1, 3, 16, 16)).shape == (1, 3)
    assert attempt(None) == 0
    assert needed["batch"] == EPOCHS * STEPS_PER_EPOCH
    assert spent - needed == {"batch": 2}
    assert_same_run(tmp_path, expected)


def test_a_run_that_was_finetuning_does_not_search_again(flags, alone, tmp_path, monkeypatch):
    flags = [*flags, "--out", str(tmp_path)]
    with pytest.MonkeyPatch.context() as patch:
        counting(patch, ("batch", 1))
        assert main(flags) == 130
    monkeypatch.delattr(Search, "findings")
    assert main(flags) == 0
    assert_same_run(tmp_path, alone[0])
    assert stored(tmp_path)["comparison"] == stored(alone[0])["comparison"]


def test_full_disk_is_named_and_the_run_goes_on_once_there_is_room(flags, alone, tmp_path, capsys):
    flags, real = [*flags, "--out", str(tmp_path)], Path.write_bytes

    def write_half(path, content):
        if not path.name.startswith("finetuning"):
            return real(path, content)
        real(path, content[: len(content) // 2])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_half)
        assert main(flags) == 1
    assert "No space left on device. Free some space" in capsys.readouterr().err
    assert main(flags) == 0
    assert_same_run(tmp_path, alone[0])


def test_run_is_not_resumed_on_other_images(flags, images, tmp_path, monkeypatch, capsys):
    data = shutil.copytree(images, tmp_path / "data")
    flags = [*flags, "--algo", "greedy", "--data", str(data), "--out", str(tmp_path / "run")]
    counting(monkeypatch, ("evaluation", 0))
    assert main(flags) == 130
    write_images(data / "train" / "red", 1)
    assert main(flags) == 2
    assert "other weights, images" in capsys.readouterr().err


def test_finished_run_is_not_returned_for_another_transform(images, tmp_path):
    (tmp_path / "plan.json").write_text('{"format_version": 1, "gelu": [1]}')
    options = {"plan": tmp_path / "plan.json", "epochs": 0, "out": tmp_path / "run", "resume": True}
    compress = partial(vitprune.compress, tiny_vit(), images, **options)
    transform = Compose([Resize(16), ToTensor()])
    assert compress(transform=transform) == compress(transform=transform)
    with pytest.raises(vitprune.InputError, match="other weights, images"):
        compress(transform=lambda image: 2 * transform(image))


def test_run_that_was_killed_before_it_wrote_its_settings_starts_anew(flags, tmp_path):
    with closing(Journal()) as killed:
        killed.open(tmp_path)
    assert main([*flags, "--stop-after", "profile", "--out", str(tmp_path)]) == 0


def test_folder_that_another_run_is_writing_is_left_alone(flags, tmp_path, capsys):
    with closing(Journal()) as other:
        other.open(tmp_path)
        assert main([*flags, "--out", str(tmp_path)]) == 2
    assert "Another process" in capsys.readouterr().err
    assert not (tmp_path / "config.json").exists()
