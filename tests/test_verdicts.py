"""What a verdict says beside met or missed, and what a run leaves of its caller's state."""

import json
import logging
import os
import random
import warnings
from collections import defaultdict
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score
from torch.utils.data import TensorDataset

import vitprune
from tests.fake_runtime import FakeEngine
from tests.helpers import random_images, slow, tiny_vit, write_images
from tests.small_runs import searched
from vitprune import InputError, Plan, Progress
from vitprune.cli import main
from vitprune.core.config import DEPTH_ENV, ENVIRONMENTS, JOINT_ENV
from vitprune.core.recall import Recalls
from vitprune.core.storage import write_json
from vitprune.data.datasets import read_dataset
from vitprune.pruning.metrics import Reference, balanced_accuracy

both = pytest.mark.parametrize("env", [DEPTH_ENV, slow(JOINT_ENV)])


@pytest.fixture
def planned(tmp_path):
    write_json(tmp_path / "plan.json", Plan(gelu=(1,)))
    return {"plan": tmp_path / "plan.json", "epochs": 0, "runtime": "fake", "out": tmp_path / "run"}


@pytest.fixture
def rare(monkeypatch):
    """A model and data with classes at 98 to 2 and an empty third. The pruned model loses the rare one."""
    dense, labels = tiny_vit(depth=2, num_classes=3), (torch.arange(1000) % 50 == 0).long()
    images = 0.1 * random_images(1000) + labels[:, None, None, None]
    with torch.no_grad():
        features = dense.forward_head(dense.forward_features(images), pre_logits=True)
        means = torch.stack([features[labels == each].mean(dim=0) for each in (0, 1, 0)])
        dense.head.weight.copy_(means)
        dense.head.bias.copy_(-means.square().sum(dim=1) / 2 - torch.tensor([0, 0, 99]))
    real = FakeEngine.__call__

    def call(self, batch):
        is_pruned = any(isinstance(block.mlp, torch.nn.Linear) for block in self.model.blocks)
        return real(self, batch) - is_pruned * torch.tensor([0, 1e3, 0])

    monkeypatch.setattr(FakeEngine, "__call__", call)
    return dense, replace(read_dataset(TensorDataset(images, labels)), class_ids=("0", "1", "2"))


@pytest.mark.parametrize("env", ENVIRONMENTS)
def test_a_rare_class_that_is_lost_whole_shows_beside_a_verdict_that_is_met(rare, planned, env):
    result = vitprune.compress(*rare, env=env, max_drop=2, **planned)
    assert result.target_met and result.drop_points.measured == 2
    assert (result.worst_class.label, result.worst_class.pruned_accuracy) == ("1", 0)
    for text in (" ".join(result.warnings), (planned["out"] / "report.html").read_text()):
        assert "collapsed on the test images: 1 (4 right before and 0 now)" in text
        assert "have no test image, so a loss would not show: 2." in text
        assert "Not sure: the 95% interval of the points lost" in text


@pytest.mark.parametrize("env", ENVIRONMENTS)
def test_a_limit_on_each_class_and_balanced_accuracy_both_catch_that(rare, planned, env):
    options = {"max_drop": 2, "max_class_drop": 20, "speedup": 1, "metric": "balanced-accuracy"}
    result = vitprune.compress(*rare, env=env, **options, **planned)
    assert (result.missed, result.drop_points.measured) == (("max_drop", "max_class_drop"), 50)
    assert "lost 50.0 points" in result.warnings[0]


def test_a_class_that_breaks_its_limit_fails_every_step(rare, tmp_path, monkeypatch):
    real = Reference.score
    monkeypatch.setattr(Reference, "score", lambda *each: replace(real(*each), class_drop_points=51))
    options = {"algo": "greedy", "compare": "none", "evaluations": 1, "epochs": 0, "runtime": "fake"}
    result = vitprune.compress(*rare, max_class_drop=50, out=tmp_path, **options)
    assert ({each.passes for each in result.steps}, result.plan) == ({False}, Plan())
    assert result.steps[0].bound_points < 50


@pytest.mark.parametrize("seed", range(5))
def test_recalls_and_balanced_accuracy_agree_with_a_count_and_with_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    labels, dense, pruned = rng.choice([0, 1, 3], 60), *torch.tensor(rng.normal(size=(2, 60, 4)))
    drops = [
        100 * ((dense.argmax(1) == c).double() - (pruned.argmax(1) == c).double())[labels == c].mean()
        for c in (0, 1, 3)
    ]
    assert Reference(dense, torch.tensor(labels)).score(pruned).class_drop_points == pytest.approx(max(drops))
    with warnings.catch_warnings(action="ignore"):
        expected = balanced_accuracy_score(labels, pruned.argmax(1))
    assert balanced_accuracy(labels, pruned.numpy()) == pytest.approx(expected)


def test_classes_with_too_few_images_for_their_limit_are_counted():
    classes, right = np.repeat([0, 1], [500, 5]), np.ones(505, dtype=bool)
    (warning,) = Recalls.of(classes, right, right).warnings("ab", True, 10)
    assert "1 class(es) have too few" in warning and warning.endswith("needs 45.")


def test_a_limit_on_classes_needs_a_classifier(planned):
    with pytest.raises(InputError, match="--max-class-drop"):
        vitprune.compress(
            tiny_vit(), TensorDataset(random_images(20)), task="features", max_class_drop=5, **planned
        )


@both
@pytest.mark.slow
def test_four_test_images_are_too_few_and_no_figure_claims_more(env, model_flags, tmp_path, capsys):
    name = "red\x1b[2J\x9b"
    for split, count in (("train", 10), ("val", 4), ("test", 2)):
        for label, colour in ((name, (190, 60, count)), ("blue", (count, 60, 190))):
            write_images(tmp_path / "data" / split / label, count, colour)
    (tmp_path / "data/train" / name / "\x07.png").touch()
    flags = [*searched(env, model_flags, tmp_path / "data"), "--max-drop", "0.1", "--epochs", "0"]
    run = tmp_path / "run"
    assert main([*flags, "--time-limit", "0.01", "--out", str(run)]) == 0
    assert main(["predict", str(run), str(tmp_path / "data/test" / name / "0.png")]) == 0
    printed, result = capsys.readouterr(), json.loads((run / "result.json").read_text())
    assert "4 test images are too few to tell; about 4,800 such images" in printed.out.splitlines()[2]
    assert "on 8 validation images: dense" in printed.out
    assert "finetuned" not in printed.out and "finetuned" not in result["recovery"]
    assert "Finetuned for" not in (run / "report.html").read_text()
    assert "over its --time-limit of 0.01" in result["notes"][-1]
    assert "red\\x1b[2J\\x9b" in printed.out and not set("\x1b\x9b\x07") & set(printed.out + printed.err)
    assert name in vitprune.load(run).pretrained_cfg["label_names"]


def test_a_plan_without_attention_is_predicted_no_accuracy():
    env = gymnasium.make("ViTPrune-v0")
    env.reset(seed=0)
    infos = [env.step(1 - site % 2)[-1] for site in range(24)]
    assert infos[-1]["predicted_accuracy"] == 0


class Curves(Progress):
    def __init__(self):
        self.values = defaultdict(list)

    def scalar(self, tag, value, step):
        self.values[tag].append(value)


def global_state():
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    return {
        "generators": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "levels": {each.name: each.level for each in loggers if getattr(each, "level", 0)},
        "logging": (list(logging.root.handlers), logging.root.manager.disable),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.backends.cudnn.deterministic),
        "environment": dict(os.environ),
    }


@both
@pytest.mark.slow
def test_a_run_leaves_its_callers_state_warns_of_nothing_and_no_best_so_far_falls(env, tmp_path, capfd):
    from vitprune import pipeline  # noqa: F401

    # So many classes make scikit-learn suspect a regression.
    dense, data = tiny_vit(depth=2, num_classes=0), TensorDataset(random_images(200), torch.arange(200) // 3)
    options = {
        "n_timesteps": 300,
        "n_trials": 12,
        "compare": "tpe",
        "evaluations": 4,
        "epochs": 0,
        "skip_accuracy_check": True,
    }
    logging.getLogger("optuna").setLevel(logging.DEBUG)
    before, curves = global_state(), Curves()
    with warnings.catch_warnings(record=True, action="default") as caught:
        vitprune.compress(dense, data, env=env, runtime="fake", progress=curves, out=tmp_path, **options)
        vitprune.apply(dense, Plan(gelu=(0,)), data.tensors[0])
        with pytest.warns(UserWarning, match="stores no preprocessing"):
            vitprune.load(tmp_path)
    after = global_state()
    logging.getLogger("optuna").setLevel(logging.WARNING)
    after["levels"] = {name: after["levels"].get(name) for name in before["levels"]}
    assert after == before
    assert [str(each.message) for each in caught if "Deprecation" not in each.category.__name__] == []
    assert capfd.readouterr() == ("", "")
    best = [values for tag, values in curves.values.items() if "/best_" in tag]
    assert len(best) == 4 and all(values == sorted(values) for values in best)
