"""Whole runs on a tiny model. None asserts a real speed, which only a benchmark can."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG, parse_session_start_info_plugin_data
from torch.utils.data import TensorDataset

import vitprune
from tests.helpers import ROOT, random_images, slow, tiny_vit, write_images
from vitprune.agents import ppo
from vitprune.agents.policy import restored
from vitprune.cli import main
from vitprune.core.config import DEPTH_ENV, JOINT_ENV, Config
from vitprune.core.flags import split_names
from vitprune.core.profile import Profile
from vitprune.core.result import Estimate
from vitprune.core.storage import read_json, write_json
from vitprune.evaluator.evaluator import Evaluator
from vitprune.models import demo
from vitprune.store import bundled
from vitprune.store.migrations import resumed_config
from vitprune.store.run_folder import read_policy

BRIEF = ["-n", "2000", "--n-trials", "30", "--evaluations", "2", "--epochs", "1", "--num-threads", "1"]

# Uses nothing of vitprune but `load`, so that it checks the files and not our reading of them.
RESCORE = """
import json, sys
import onnxruntime, timm.data, torch, torchvision, vitprune

run, folder = sys.argv[1:]
transform = timm.data.create_transform(**json.load(open(run + "/model.json"))["preprocessing"])
images = torchvision.datasets.ImageFolder(folder, transform)
session = onnxruntime.InferenceSession(run + "/model.onnx")
for model in (vitprune.load(run), lambda x: torch.tensor(session.run(["logits"], {"images": x.numpy()})[0])):
    for size in (1, 7):
        hits = sum(int((model(x).argmax(1) == y).sum()) for x, y in torch.utils.data.DataLoader(images, size))
        print(100 * hits / len(images))
"""

LAST_SITES = """
import numpy as np
import vitprune

class LastSites(vitprune.Searcher):
    def search(self):
        self.add(np.arange(self.problem.steps) >= self.problem.steps - 2)
"""


def stored(run, name="result.json"):
    return json.loads((run / name).read_text())


def record_evaluations(monkeypatch):
    plans, score = [], Evaluator._score
    monkeypatch.setattr(Evaluator, "_score", lambda self, plan: plans.append(plan) or score(self, plan))
    return plans


def rescored(run, images):
    command = [sys.executable, "-c", RESCORE, run, images / "test"]
    return list(map(float, subprocess.check_output(command, cwd=ROOT, text=True).split()))


@pytest.fixture(scope="module")
def flags(model_flags, images):
    return ["run", *model_flags, "--data", str(images), *BRIEF]


@pytest.fixture(scope="module")
def run(flags, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "first"
    assert main([*flags, "--budget", "3", "--out", str(out)]) == 0
    return out


def test_run_folder_holds_the_documented_files_each_with_a_version(run):
    documents = {"config.json", "profile.json", "plan.json", "model.json", "result.json", "changes.json"}
    documents |= {"budget.json"}
    others = {"report.html", "policy.safetensors", "model.safetensors", "model.onnx", "tensorboard"}
    others |= {"README.md", "predict.py"}
    assert {file.name for file in run.iterdir()} == documents | others
    versions = {name: stored(run, name)["format_version"] for name in documents}
    assert versions == dict.fromkeys(documents, 1) | {"profile.json": 2}


def test_delivered_plan_is_the_best_on_the_selection_split(run):
    result = stored(run)
    searchers = {searcher["name"]: searcher for searcher in result["searchers"]}
    winner = searchers[result["found_by"]]
    assert list(searchers) == ["ppo", "map", "tpe", "greedy"]
    assert winner["selection_accuracy"] == max(each["selection_accuracy"] for each in searchers.values())
    assert winner["plan"] == result["plan"]
    assert len(result["plan"]["attention"] + result["plan"]["gelu"]) == 3
    assert result["images"] == {"calibration": 90, "selection": 30, "test": 33, "skipped": 0, "copies": 0}
    assert result["recovery"]["finetuned"] >= result["recovery"]["repaired"]
    assert result["comparison"].startswith(("PPO beat", "PPO tied", "PPO lost"))


@pytest.mark.slow
def test_new_process_gets_the_reported_accuracy_from_both_files(run, images):
    accuracy = stored(run)["pruned"]["accuracy"]
    assert rescored(run, images) == pytest.approx([accuracy] * 4)
    assert accuracy > 80


def test_saved_weights_are_smaller_by_what_was_removed(run):
    result = stored(run)
    removed = 2424 * len(result["plan"]["attention"]) + 4128 * len(result["plan"]["gelu"])
    assert result["dense"]["params"] - result["pruned"]["params"] == removed
    saved_bytes = result["dense"]["size_bytes"] - (run / "model.safetensors").stat().st_size
    assert 4 * removed <= saved_bytes <= 4 * removed + 2000


def test_tensorboard_has_a_folder_for_each_searcher_with_the_same_tags(run):
    def tags(folder):
        return EventAccumulator(str(run / "tensorboard" / folder)).Reload().Tags()

    for name in ("ppo", "map", "tpe", "greedy"):
        shared = {"eval/predicted_return", "search/best_predicted", "search/best_measured"}
        assert shared <= set(tags(name)["scalars"])
    assert {"rollout/ep_rew_mean", "train/value_loss"} <= set(tags("ppo")["scalars"])
    assert "finetune/loss" in tags("")["scalars"]
    assert set(tags("")["images"]) == {"map/surface", "plan/chosen", "search/front"}


def test_verdict_compares_ppo_with_each_searcher_on_measured_accuracy(run):
    result = stored(run)
    assert len({each["evaluations"] for each in result["searchers"]}) == 1
    sentences = re.findall(r"PPO (?:beat|tied with|lost to) ([^:]+):", result["comparison"])
    assert sentences == ["MAP enumeration", "Optuna's TPE", "greedy search"]


def test_a_users_searcher_enters_a_run_by_its_module_and_class(run, tmp_path, monkeypatch):
    (tmp_path / "my_searcher.py").write_text(LAST_SITES)
    search = ["--profile", str(run), "--budget", "2", "--compare", "greedy", "--stop-after", "search"]
    monkeypatch.chdir(run)
    assert main(["run", *search, "--algo", "my_searcher:LastSites", "--out", str(tmp_path / "own")]) == 2
    monkeypatch.chdir(tmp_path)
    assert main(["run", *search, "--algo", "my_searcher:LastSites", "--out", "own"]) == 0
    own = stored(tmp_path / "own")["searchers"][0]
    assert (own["name"], own["plan"]) == ("my_searcher:LastSites", {"attention": [3], "gelu": [3]})


@pytest.mark.parametrize(("flag", "is_pretrained"), [([], True), (["--from-scratch"], False)])
@pytest.mark.slow
def test_from_scratch_reads_no_pretrained_policy(run, tmp_path, monkeypatch, flag, is_pretrained):
    read = []
    monkeypatch.setattr(ppo, "restored", lambda policy: read.append(policy) or restored(policy))
    search = ["--profile", str(run), "--budget", "2", "--compare", "none", "--stop-after", "search"]
    assert main(["run", *search, *BRIEF, *flag, "--out", str(tmp_path)]) == 0
    assert bool(read) == is_pretrained


@pytest.mark.parametrize(
    ("began", "given", "resumed"),
    [("map,tpe", None, "map,tpe"), ("map,tpe", "dqn", "dqn"), ("dqn", None, "map,tpe,greedy")],
)
def test_a_run_that_began_without_greedy_as_a_default_resumes_without_it(tmp_path, began, given, resumed):
    write_json(tmp_path / "config.json", Config(compare=split_names(began)))
    flags = {"out": tmp_path, "resume": True} | ({"compare": [given]} if given else {})
    assert resumed_config(Config.of(flags)).compare == split_names(resumed)


def test_tensorboard_holds_the_hyperparameters(run):
    contents = EventAccumulator(str(run / "tensorboard/ppo")).Reload().PluginTagToContent("hparams")
    values = parse_session_start_info_plugin_data(contents[SESSION_START_INFO_TAG]).hparams
    assert values["n_timesteps"].number_value == stored(run, "config.json")["n_timesteps"]
    assert (values["gamma"].number_value, values["searcher"].string_value) == (1, "ppo")


@pytest.mark.parametrize(
    ("env", "profile"), [(DEPTH_ENV, bundled.DEFAULT), (JOINT_ENV, bundled.JOINT_DEFAULT)]
)
def test_the_pretrained_policy_answers_without_training(env, profile, tmp_path, monkeypatch):
    monkeypatch.setattr(ppo.PPO, "learn", None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pretrained").mkdir()
    search = ["-i", "pretrained", "--speedup", "1.7", "--compare", "none", "--stop-after", "search"]
    assert main(["run", "--env", env, "--profile", profile, *search, "--out", "run"]) == 0
    assert stored(tmp_path / "run")["searchers"][0]["speedup"] >= 1.7


def test_a_run_folder_named_pretrained_gives_its_own_policy_and_profile(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run, "pretrained")
    search = ["-i", "pretrained", "--budget", "2", "--compare", "none", "--stop-after", "search"]
    assert main(["run", *search, "--out", "again"]) == 0
    own, again = (read_policy(each).weights for each in (run, tmp_path / "again"))
    assert all((own[name] == again[name]).all() for name in own)
    assert stored(tmp_path / "again", "profile.json")["model"] == stored(run, "profile.json")["model"]


@pytest.mark.parametrize("extra", [[], ["--runtime", "onnx", "-b", "7"]], ids=str)
def test_eval_repeats_the_reported_accuracy(run, images, capsys, extra):
    assert main(["eval", str(run), "--data", str(images), "--json", *extra]) == 0
    measured = json.loads(capsys.readouterr().out)
    assert (measured["accuracy"], measured["images"]) == pytest.approx(
        (stored(run)["pruned"]["accuracy"], 33)
    )


def test_eval_refuses_classes_that_the_model_does_not_know(run, tmp_path, capsys):
    write_images(tmp_path / "mauve", 2)
    assert main(["eval", str(run), "--data", str(tmp_path)]) == 2
    assert "mauve" in capsys.readouterr().err


def test_predict_names_the_classes(run, images, capsys):
    assert (
        main(
            [
                "predict",
                str(run),
                *(str(images / "test" / name / "0.png") for name in ("red", "blue")),
                "--json",
            ]
        )
        == 0
    )
    assert [each["label"] for each in json.loads(capsys.readouterr().out)] == ["red", "blue"]


@pytest.mark.parametrize("space", ["sites", "lattice"])
@pytest.mark.slow
def test_search_on_a_profile_alone_needs_no_model_and_repeats(run, tmp_path, space):
    search = [
        "run",
        "--profile",
        str(run / "profile.json"),
        "--stop-after",
        "search",
        "--budget",
        "2",
        *BRIEF,
    ]
    for name in "ab":
        assert main([*search, "--search-space", space, "--out", str(tmp_path / name)]) == 0
    first, second = ([each["plan"] for each in stored(tmp_path / name)["searchers"]] for name in "ab")
    assert first == second
    assert "pruned" not in stored(tmp_path / "a")


def test_result_holds_the_front_and_the_predictors_held_out_error(run):
    result = read_json(run / "result.json", vitprune.Result)
    for slower, faster in pairwise(result.front):
        assert slower.speedup < faster.speedup
        assert slower.predicted_accuracy > faster.predicted_accuracy
    assert len(result.front) > 1
    assert result.predictor.held_out_error_points > 0


def test_saved_policy_and_samples_serve_another_run_with_no_training_or_repeat(
    flags, run, tmp_path, monkeypatch
):
    measured = record_evaluations(monkeypatch)
    monkeypatch.setattr(ppo, "PPO", None)
    again = ["-i", str(run), "--profile", str(run), "--budget", "3", "--stop-after", "search"]
    assert main([*flags, *again, "--out", str(tmp_path)]) == 0
    assert not set(measured) & {sample.plan for sample in read_json(run / "profile.json", Profile).samples}


def test_samples_of_other_pixels_are_measured_again(flags, run, tmp_path, monkeypatch):
    measured = record_evaluations(monkeypatch)
    again = ["--profile", str(run), "--budget", "1", "--algo", "exact", "--compare", "none", "--mean", "0.3"]
    assert main([*flags, *again, "--stop-after", "search", "--out", str(tmp_path)]) == 0
    assert len(measured) == 2


def test_map_from_measures_only_the_dense_model_and_the_proposals(flags, run, tmp_path):
    search = ["--map-from", str(run), "--budget", "2", "--algo", "exact", "--compare", "none"]
    assert main([*flags, *search, "--stop-after", "search", "--out", str(tmp_path)]) == 0
    profile = read_json(tmp_path / "profile.json", Profile)
    assert [sample.origin for sample in profile.samples] == ["walk", "search", "search"]
    assert main(["analyze", "--profile", str(tmp_path), "--out", str(tmp_path / "studies")]) == 2
    assert profile.borrowed == read_json(run / "profile.json", Profile).samples


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (["--map-from", "dinov2-small-cifar10"], "12 blocks"),
        (["--map-from", "a", "--profile", "b"], "only one"),
        (["--sample-epochs", "1", "--compare", "none"], "MAP alone"),
        (["--sample-epochs", "1", "--time-limit", "9"], "--time-limit"),
        (["-i", "nowhere"], "-i nowhere holds no policy"),
        (["-i", str(ROOT / "tests/fixtures/run-v1/model.safetensors")], "holds no policy"),
        (["-i", "a", "--algo", "map"], "Name ppo"),
    ],
)
def test_a_bad_source_of_policy_or_predictor_is_refused(flags, tmp_path, capsys, extra, cause):
    assert main([*flags, *extra, "--out", str(tmp_path / "out")]) == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("budget", "warns"), [(1, False), (7, True)])
def test_a_plan_beyond_the_samples_gets_a_warning(run, tmp_path, budget, warns):
    search = ["--profile", str(run), "--algo", "exact", "--compare", "none", "--stop-after", "search"]
    assert main(["run", *search, "--budget", str(budget), "--out", str(tmp_path)]) == 0
    assert any("extrapolation" in note for note in stored(tmp_path)["notes"]) == warns


def test_profile_of_another_deployment_is_refused(flags, run, tmp_path, capsys):
    assert main([*flags, "--profile", str(run / "profile.json"), "-b", "3", "-f", str(tmp_path)]) == 2
    assert "batch 8" in capsys.readouterr().err


def test_resume_measures_only_the_samples_that_are_missing(flags, run, tmp_path, monkeypatch):
    shutil.copy(run / "config.json", tmp_path)
    profile = read_json(run / "profile.json", Profile)
    write_json(tmp_path / "profile.json", replace(profile, samples=profile.samples[:5]))
    measured = record_evaluations(monkeypatch)
    assert main([*flags, "--budget", "3", "--out", str(tmp_path), "--resume", "--stop-after", "profile"]) == 0
    expected = tuple(sample for sample in profile.samples if sample.origin != "search")
    assert read_json(tmp_path / "profile.json", Profile).samples == expected
    assert measured == [sample.plan for sample in expected[5:]]


@pytest.mark.parametrize(("extra", "cause"), [([], "not empty"), (["--resume", "--seed", "5"], "--seed 0")])
def test_no_run_overwrites_another(flags, run, capsys, extra, cause):
    assert main([*flags, "--budget", "3", "--out", str(run), *extra]) == 2
    assert cause in capsys.readouterr().err


def test_plan_that_times_too_slow_gives_way_to_the_next(flags, run, tmp_path, monkeypatch):
    timed = []

    def first_is_slow(evaluator, plan, windows):
        timed.append(plan)
        return Estimate(*[0.9 if plan == timed[0] else 1.1] * 3)

    monkeypatch.setattr(Evaluator, "speedup", first_is_slow)
    search = [
        "--profile",
        str(run / "profile.json"),
        "--speedup",
        "1.05",
        "--stop-after",
        "search",
        "--compare",
        "none",
    ]
    assert main([*flags, *search, "--out", str(tmp_path)]) == 0
    assert read_json(tmp_path / "plan.json", vitprune.Plan) == timed[1] != timed[0]


def test_missed_target_gives_status_3_and_still_a_model(flags, run, tmp_path, monkeypatch, capsys):
    # The median reaches the target, but the low end of its interval does not.
    monkeypatch.setattr(
        "vitprune.runtimes.timing.speedup_interval", lambda dense, pruned: Estimate(1.6, 1.4, 1.7)
    )
    assert main([*flags, "--plan", str(run / "plan.json"), "--speedup", "1.5", "--out", str(tmp_path)]) == 3
    assert "Target MISSED" in capsys.readouterr().out
    assert vitprune.load(tmp_path)(random_images(2)).shape == (2, 3)


def test_python_api_on_unlabelled_tensors_and_onnxruntime(run, tmp_path):
    dense, images = tiny_vit(), random_images(100)
    result = vitprune.compress(
        dense, TensorDataset(images), plan=run / "plan.json", runtime="onnx", out=tmp_path
    )
    assert (result.metric, result.dense.accuracy, result.verified_file) == ("agreement", 100, "model.onnx")
    assert result.pruned.accuracy == pytest.approx(result.pruned.agreement)
    assert not vitprune.load(result.folder).training
    assert torch.equal(dense(images), tiny_vit()(images))


@pytest.mark.slow
def test_dense_accuracy_on_onnxruntime_is_that_of_the_fitted_head(flags, run, tmp_path):
    search = ["--budget", "1", "--algo", "map", "--compare", "none", "--evaluations", "1"]
    assert main([*flags, *search, "--runtime", "onnx", "--out", str(tmp_path)]) == 0
    assert stored(tmp_path)["dense"]["accuracy"] == stored(run)["dense"]["accuracy"]


@pytest.mark.slow
def test_finished_run_is_returned_again_only_for_its_own_weights(images, tmp_path):
    options = {"budget": 1, "algo": "map", "compare": "none", "epochs": 0.2, "out": tmp_path, "resume": True}
    with torch.no_grad():
        first = vitprune.compress(tiny_vit(), images, **options)
    assert vitprune.compress(tiny_vit(), images, **options) == first
    with pytest.raises(vitprune.InputError, match="other weights"):
        vitprune.compress(tiny_vit(seed=1), images, **options)


@pytest.mark.slow
def test_resume_takes_its_own_flags_with_a_tuple_among_them(flags, tmp_path):
    again = [
        "--model-kwargs",
        "img_size=(16,16)",
        "--stop-after",
        "profile",
        "--resume",
        "--out",
        str(tmp_path),
    ]
    assert [main([*flags, *again]) for _ in range(2)] == [0, 0]


@pytest.mark.slow
def test_run_without_arguments_trains_its_own_model_when_offline(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(demo, "EPOCHS", 8)
    monkeypatch.setitem(demo.ARGUMENTS, "depth", 2)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty-cache"))
    assert (
        main(
            [
                "run",
                "--budget",
                "1",
                "--algo",
                "map",
                "--compare",
                "none",
                *BRIEF,
                "--out",
                str(tmp_path / "r"),
            ]
        )
        == 0
    )
    assert "cannot be downloaded" in capsys.readouterr().err
    assert stored(tmp_path / "r")["dense"]["accuracy"] > 60


@pytest.mark.parametrize("levers", ["depth,tokens,resolution", "resolution"])
@pytest.mark.slow
def test_levers_meet_the_target_with_a_plan_that_uses_no_others(flags, tmp_path, levers):
    search = [
        "--levers",
        levers,
        "--speedup",
        "1.8",
        "--algo",
        "map",
        "--compare",
        "none",
        "--runtime",
        "fake",
    ]
    assert main([*flags, *search, "--out", str(tmp_path)]) == 0
    result, plan = stored(tmp_path), read_json(tmp_path / "plan.json", vitprune.Plan)
    assert result["speedup"]["measured"] == pytest.approx(result["dense"]["macs"] / result["pruned"]["macs"])
    assert result["speedup"]["measured"] >= 1.8
    assert "depth" in levers or plan == vitprune.Plan(image_size=12)
    if result["searchers"]:
        shares = result["lever_shares"]
        assert (shares["depth"] > 0, shares["resolution"] > 0) == (
            plan != plan.setting,
            bool(plan.image_size),
        )
        assert (shares["tokens"] != 0, shares["bits"]) == (bool(plan.merge), 0)
    assert stored(tmp_path, "model.json")["preprocessing"]["input_size"][1] == (plan.image_size or 16)


@pytest.mark.parametrize("kind", [slow("tome"), slow("gtp"), "ward"])
@pytest.mark.slow
def test_plan_with_every_lever_reloads_and_exports(flags, images, tmp_path, kind):
    plan, out = tmp_path / "plan.json", tmp_path / "run"
    write_json(plan, vitprune.Plan((1,), (2,), image_size=12, merge=(2, 1), merge_kind=kind))
    assert main([*flags, "--plan", str(plan), "--out", str(out)]) == 0
    assert rescored(out, images) == pytest.approx([stored(out)["pruned"]["accuracy"]] * 4)


def test_max_drop_that_the_images_cannot_tell_removes_nothing(flags, run, tmp_path):
    limit = ["--max-drop", "1", "--profile", str(run / "profile.json")]
    assert main([*flags, *limit, "--out", str(tmp_path)]) == 0
    assert stored(tmp_path)["plan"] == {"attention": [], "gelu": []}
    assert any("too few" in note for note in stored(tmp_path)["notes"])
