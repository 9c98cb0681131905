"""`--student`: a pretrained model in the place of the user's, through the same loop."""

import json
from unittest.mock import Mock

import numpy as np
import pytest
import timm
import torch
from timm.models import save_for_hf
from torch.utils.data import TensorDataset

import vitprune
from tests.helpers import TINY, random_images, randomise, slow, tiny_vit
from tests.test_optimize import runtimes  # noqa: F401
from vitprune.budget import choose_budget
from vitprune.cli import main
from vitprune.compression.sizing import Sizes
from vitprune.core.card import Preprocessing
from vitprune.core.config import Config
from vitprune.core.plan import Plan
from vitprune.core.progress import SILENT
from vitprune.evaluator.evaluator import Evaluator
from vitprune.loading import student
from vitprune.loading.load import load
from vitprune.models.source_model import SourceModel
from vitprune.workload import Objects

BRIEF = {"num_threads": 1, "skip_accuracy_check": True}
SMALL_VIT = TINY | {"depth": 1, "embed_dim": 12}


@pytest.fixture(scope="module")
def students(tmp_path_factory):
    root = tmp_path_factory.mktemp("students")
    for kind, name, arguments in (("cnn", "test_resnet", {}), ("vit", "vit_tiny_patch16_224", SMALL_VIT)):
        model = randomise(timm.create_model(name, **arguments))
        save_for_hf(model, root / kind, model_args=arguments, safe_serialization=True)
        config = json.loads((root / kind / "config.json").read_text())
        config["pretrained_cfg"]["license"] = "my-licence"
        (root / kind / "config.json").write_text(json.dumps(config))
    return root


@pytest.mark.parametrize("bgr", [False, True])
@torch.no_grad()
def test_the_students_first_layer_takes_the_users_normalisation(bgr):
    def normalised(pixels, settings):
        return (pixels - torch.tensor(settings.mean)[:, None, None]) / torch.tensor(settings.std)[
            :, None, None
        ]

    own = Preprocessing((3, 16, 16), (0.1, 0.5, 0.9), (0.2, 0.3, 0.4))
    given = Preprocessing((3, 16, 16), (0.6, 0.2, 0.3), (0.5, 0.1, 0.25), bgr=bgr)
    model, pixels = tiny_vit(), random_images(4).sigmoid()
    expected = model(normalised(pixels, own))
    student._fold_normalisation(SourceModel(model, own), given)
    outputs = model(normalised(pixels.flip(1) if bgr else pixels, given))
    torch.testing.assert_close(outputs, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", [slow("cnn"), "vit"])
def test_a_distilled_student_is_delivered_and_measured_against_the_users_model(
    students, images, tmp_path, kind
):
    dense = tiny_vit(depth=12, embed_dim=96, num_classes=0)
    flags = {"student": str(students / kind), "speedup": 6, "max_drop": 10, "epochs": 3}
    result = vitprune.optimize(dense, images, out=tmp_path, **flags | BRIEF)
    assert result.target_met and result.pruned.accuracy > 90
    assert result.dense.params > sum(each.numel() for each in dense.parameters()) > 3 * result.pruned.params
    assert result.speedup_over_given.measured >= 6 and result.recovery.epochs
    assert vitprune.load(tmp_path)(random_images(2)).shape == (2, 3)
    assert (result.student.name, result.student.licence) == (str(students / kind), "my-licence")
    assert "Its licence is my-licence" in (tmp_path / "README.md").read_text()


@pytest.mark.slow
def test_the_levers_cut_a_student_and_count_the_users_parameters(students, images, tmp_path):
    dense = tiny_vit(depth=12, embed_dim=96, num_classes=0)
    flags = {"student": str(students / "cnn"), "fewer_params": 85, "max_drop": 100, "epochs": 0.5}
    result = vitprune.optimize(dense, images, out=tmp_path, **flags | BRIEF)
    assert result.plan.widths and result.target_met
    assert 0.08 < result.pruned.params / result.dense.params <= 0.15


@pytest.mark.parametrize("task", ["classify", "multi-label", "regression", "embeddings"])
@torch.no_grad()
def test_a_student_with_the_teachers_features_gets_its_outputs_with_no_labels(students, task):
    dense = timm.create_model(f"local-dir:{students / 'vit'}", pretrained=True).eval()
    dense.head.weight.normal_()
    config = Config.of(
        {"optimize": True, "student": str(students / "vit"), "task": task, "in_memory_model": True}
    )
    workload = load(config, SILENT, Objects(dense, TensorDataset(random_images(300))))
    Evaluator(workload, choose_budget(workload.original, config, ())).teacher  # noqa: B018
    unseen = random_images(50, seed=1)
    expected = dense(unseen)
    assert (workload.dense(unseen) - expected).std() < 0.2 * expected.std(dim=0).mean()


@torch.no_grad()
def test_a_student_gets_a_head_of_its_own_at_a_smaller_size(students):
    """The teacher's outputs are the images' colours, which any size shows."""
    images = random_images(300, 1).expand(-1, -1, 16, 16).clone()
    config = Config.of({"optimize": True, "student": str(students / "vit"), "in_memory_model": True})
    workload = load(config, SILENT, Objects(tiny_vit(depth=1), TensorDataset(images)))
    teacher = Evaluator(workload, choose_budget(workload.original, config, ())).teacher
    resized, own = workload.pruner.prune(Plan(image_size=8)), workload.heads[0].weight.clone()
    resized.head.weight.zero_()
    teacher.fit_student_head(resized)
    assert teacher.score(resized, 8).logit_error < 0.5 * teacher.selection.logit_std
    assert workload.heads[0].weight.equal(own)


@pytest.mark.parametrize(("wrong", "expected"), [({16: 10, 8: 12, 4: 60}, 8), ({16: 10, 8: 40, 4: 60}, 16)])
def test_a_student_takes_the_smallest_size_that_ties_with_its_own(monkeypatch, wrong, expected):
    """No size is forecast to keep the limit, since the student has yet to learn."""

    def scored(count):
        correct = np.arange(300) >= count
        return Mock(
            score=Mock(correct=correct, accuracy=100 * correct.mean(), divergences=correct), recovery=None
        )

    monkeypatch.setattr(Sizes, "take", lambda _, size: scored(wrong[size]))
    evaluator = Mock(teacher=Mock(dense_score=scored(0).score, least_bound=0))
    evaluator.workload.card.input_shape = (3, 16, 16)
    evaluator.workload.metric, run = None, Mock(config=Config(max_drop=1))
    assert Sizes([8, 4], Plan, Mock(), evaluator, run).smallest(lambda _: 1, None) == expected


def test_a_baseline_is_still_the_users_model(students, images, tmp_path):
    flags = {"student": str(students / "vit"), "speedup": 1.5, "max_drop": 10}
    result = vitprune.optimize(tiny_vit(), images, out=tmp_path, **flags | BRIEF)
    assert result.student is None and result.pruned.params == result.dense.params
    assert len(vitprune.load(tmp_path).blocks) == 4


@pytest.mark.parametrize(
    ("command", "extra", "cause"),
    [
        ("optimize", ["--student", "nobody/nothing"], "--student nobody/nothing"),
        ("optimize", ["--student", "resnet18", "--task", "features"], "one row of outputs"),
        ("optimize", ["--student", "resnet18", "--recipe", "paper"], "cannot be used with --recipe"),
        ("run", ["--student", "resnet18"], "a flag of vitprune optimize"),
    ],
)
def test_a_student_that_cannot_serve_is_refused_before_any_file(
    model_flags, images, tmp_path, capsys, command, extra, cause
):
    assert main([command, *model_flags, "--data", str(images), *extra, "--out", str(tmp_path / "run")]) == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
