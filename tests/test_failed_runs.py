"""No failed model leaves quietly, and no verdict rests on a measurement that means nothing."""

import json
import re
import shutil
from dataclasses import replace

import pytest
import torch
from torch.utils.data import TensorDataset

import vitprune
from tests.helpers import random_images, slow, tiny_vit
from tests.models.trained import NAMES, trained, write_folder
from vitprune import InputError, Plan
from vitprune.cli import main
from vitprune.core.storage import write_json
from vitprune.data.datasets import read_dataset
from vitprune.evaluator import verification as verify
from vitprune.report.summary import print_result
from vitprune.serving.writer import Writer

RUINOUS = Plan((0, 1), (0, 1))


def follow(folder, data, plan=Plan(), model=None, **options):
    write_json(folder / "plan.json", plan or Plan())
    usual = {
        "plan": plan and folder / "plan.json",
        "out": folder / "run",
        "epochs": 0,
        "num_threads": 1,
        "max_drop": 1,
    }
    return vitprune.compress(model or trained(), data, **usual | options)


def printed(capsys, *words):
    capsys.readouterr()
    status = main(list(map(str, words)))
    return status, "".join(capsys.readouterr())


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def met(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("met")
    assert follow(folder, data).target_met
    return folder / "run"


@pytest.fixture(scope="module")
def missed(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("missed")
    assert follow(folder, data, RUINOUS).missed == ("max_drop",)
    return folder / "run"


def test_the_verdict_of_a_missed_run_travels_with_its_model(missed, met, data, capsys, recwarn):
    image = next(data.glob("test/*/*"))
    for run, is_told in ((met, False), (missed, True)):
        vitprune.load(run)
        assert any("missed its target" in str(each.message) for each in recwarn) == is_told
        assert ("missed its target" in printed(capsys, "predict", run, image)[1]) == is_told
        assert ("missed its target" in (run / "predict.py").read_text().partition("SERVED:")[2]) == is_told
        opening = (run / "README.md").read_text().split("\n\n")[1]
        assert opening.startswith("**Target MISSED" if is_told else "**Target met")


def test_export_refuses_a_missed_run_unless_it_is_forced(missed, tmp_path, capsys):
    status, text = printed(capsys, "export", missed, "--out", tmp_path / "out")
    assert (status, "--force" in text, list(tmp_path.iterdir())) == (2, True, [])
    assert printed(capsys, "export", missed, "--out", tmp_path / "out", "--force")[0] == 0
    exported, result = (
        json.loads(each.read_text()) for each in (tmp_path / "out/export.json", missed / "result.json")
    )
    assert (exported["target_met"], exported["dense_accuracy"]) == (False, result["dense"]["accuracy"])


def test_the_model_that_ctrl_c_leaves_counts_as_untested(data, tmp_path, monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(verify, "with_checked_test", interrupt)
    with pytest.raises(KeyboardInterrupt):
        follow(tmp_path, data, Plan(gelu=(1,)), epochs=1)
    with pytest.warns(UserWarning, match="never tested"):
        vitprune.load(tmp_path / "run")
    export = ["export", tmp_path / "run", "--out", tmp_path / "out"]
    assert printed(capsys, *export)[0] == 2
    status, text = printed(capsys, *export, "--force")
    assert status == 0 and "never tested" in text


@pytest.mark.parametrize("images", ["its own", "others", "unlabelled"])
def test_an_export_that_loses_more_than_the_limit_exits_3(met, data, images, tmp_path, monkeypatch, capsys):
    flags = {
        "its own": [],
        "others": ["--data", data / "val"],
        "unlabelled": ["--data", data / "val" / NAMES[0]],
    }
    export = ["export", met, "--float", *flags[images], "--out"]
    assert printed(capsys, *export, tmp_path / "good")[0] == 0
    write = Writer.write
    monkeypatch.setattr(
        Writer, "write", lambda *given: (lambda model: lambda batch: -model(batch))(write(*given))
    )
    status, text = printed(capsys, *export, tmp_path / "bad")
    assert status == 3 and "the limit is 1" in text
    assert ("the dense model has 91.67%" in text) == (images == "its own")
    records = [json.loads((tmp_path / name / "export.json").read_text()) for name in ("good", "bad")]
    assert [each["target_met"] for each in records] == [True, False]
    assert records[1]["drop_points"] > 80


@pytest.mark.parametrize("is_labelled", [True, False])
def test_a_dense_model_with_one_answer_stops_the_run(is_labelled, tmp_path):
    dense = tiny_vit(num_classes=2)
    dense.head.bias.data[0] = 100
    tensors = [random_images(100), (torch.arange(100) % 10 == 0).long()][: 1 + is_labelled]
    with pytest.raises(InputError, match="same answer"):
        follow(tmp_path, TensorDataset(*tensors), model=dense)
    assert not (tmp_path / "run").exists()


def test_a_model_for_rare_classes_is_judged_in_the_runs_own_metric(tmp_path):
    """It finds every rare image, but raises so many false alarms that a constant has the better top-1."""
    model, values = torch.nn.Linear(1, 1), torch.linspace(0, 1, 500)[:, None]
    model.weight.data.fill_(9), model.bias.data.fill_(-9 * 0.8)
    data, options = (
        TensorDataset(values, (values[:, 0] > 0.95).long()),
        {"env": "JointCompress-v0", "runtime": "fake"},
    )
    with pytest.raises(InputError, match="--metric balanced-accuracy"):
        follow(tmp_path, data, model=torch.nn.Sequential(model), **options)
    options |= {"metric": "balanced-accuracy", "max_size_mb": 1}
    assert follow(tmp_path, data, model=torch.nn.Sequential(model), **options).target_met


def shift_test_labels(data):
    folders = sorted((data / "test").iterdir())
    for folder, other in zip(folders, folders[1:] + folders[:1], strict=True):
        for image in folder.glob("?.png"):
            image.rename(other / f"moved{image.name}")


def test_test_images_that_the_dense_model_fails_on_stop_the_run_at_its_start(data, tmp_path):
    shift_test_labels(shutil.copytree(data, tmp_path / "data"))
    with pytest.raises(InputError, match=r"0\.0% on 24 test images, and 100\.0% on the validation"):
        follow(tmp_path, tmp_path / "data", RUINOUS)
    assert not (tmp_path / "run").exists()


def test_test_images_that_are_replaced_during_a_run_leave_it_not_verified(
    data, tmp_path, monkeypatch, capsys
):
    own, check = shutil.copytree(data, tmp_path / "data"), verify.with_checked_test

    def replace_images(*arguments):
        for image in own.glob("test/*/*"):
            shutil.copy(data / "train" / NAMES[0] / "0.png", image)
        return check(*arguments)

    monkeypatch.setattr(verify, "with_checked_test", replace_images)
    print_result(result := follow(tmp_path, own))
    assert (result.target_met, result.missed) == (False, ())
    assert capsys.readouterr().out.startswith("Target NOT VERIFIED")
    with pytest.warns(UserWarning, match="not verified"):
        vitprune.load(result.folder)


@pytest.mark.parametrize(
    "options",
    [{}, slow({"plan": None, "budget": 1, "algo": "greedy", "compare": "none", "baselines": True})],
    ids=["plan", "search"],
)
def test_one_folder_of_classes_shows_points_lost_and_no_accuracy(options, data, tmp_path, capsys):
    """A sixth of the labels are wrong, so that the accuracy is a figure that stands nowhere else."""
    own = shutil.copytree(data / "val", tmp_path / "data")
    for name, other in zip(NAMES[:2], NAMES[1::-1], strict=True):
        shutil.rmtree(own / name)
        shutil.copytree(data / "val" / other, own / name)
    result = follow(tmp_path, own, runtime="fake", evaluations=1, skip_accuracy_check=True, **options)
    run, figures = tmp_path / "run", (result.dense.accuracy, result.selection_accuracy)
    assert all(70 < each < 95 for each in figures)
    accuracies = "|".join(rf"{each:.{digits}f}%" for each in figures for digits in (1, 2))
    print_result(replace(result, may_be_seen=False))
    assert re.search(accuracies, capsys.readouterr().out)
    print_result(result)
    for text in (capsys.readouterr().out, (run / "README.md").read_text(), (run / "report.html").read_text()):
        assert "never seen" in text and "greement" in text
        assert not re.search(accuracies, text)
    for command in (["eval", run], ["export", run, "--force", "--out", tmp_path / "out"]):
        assert not re.search(accuracies, printed(capsys, *command)[1])


def test_test_images_that_all_copy_training_images_stop_the_run(data, tmp_path):
    own = shutil.copytree(data, tmp_path / "data", ignore=shutil.ignore_patterns("test"))
    shutil.copytree(own / "train", own / "test")
    with pytest.raises(InputError, match="24 of the 24 test images are copies"):
        follow(tmp_path, own)


def test_our_own_split_of_a_dataset_parts_no_copies():
    parts = read_dataset(TensorDataset(random_images(30).repeat(3, 1, 1, 1))).parts
    assert sum(len({float(each.read().sum()) for each in part}) for part in parts) == 30
