"""What leaves the project: the wheel, model.onnx on its own, and a loaded model in torch's compilers."""

import ast
import re
import shutil
import stat
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from importlib.metadata import packages_distributions

import pytest
import torch
from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder

import vitprune
from tests.helpers import ROOT, random_images, tiny_vit, write_images
from vitprune.cli import main
from vitprune.core.card import ModelCard, Preprocessing
from vitprune.models.architecture import describe
from vitprune.pruning.pruner import Pruner
from vitprune.store.model_files import write_weights

FIXTURES, EXAMPLE = ROOT / "tests" / "fixtures", ROOT / "vitprune" / "core" / "predict_script.py"
LINKED = ("agents", "envs", "predictor", "pruning")
WITHOUT_TORCH = """
import runpy, sys
sys.modules.update(dict.fromkeys(("vitprune", "torch", "timm", "onnx")))
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def built(builder, source, folder):
    return next(builder(str(source)).build(directory=str(folder), versions=["standard"]))


def windows_checkout(folder):
    for name in ("vitprune", *LINKED):
        shutil.copytree(ROOT / name, folder / name, symlinks=True)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    for name in LINKED:
        (folder / "vitprune" / name).unlink()
        (folder / "vitprune" / name).write_text(f"../{name}")
    return folder


def unpacked_sdist(folder):
    with tarfile.open(built(SdistBuilder, ROOT, folder)) as archive:
        archive.extractall(folder / "source", filter="data")
    return next((folder / "source").iterdir())


@pytest.mark.parametrize("source", [lambda _: ROOT, windows_checkout, unpacked_sdist])
def test_wheel_holds_the_whole_package_under_one_name_and_no_link(tmp_path, source):
    with zipfile.ZipFile(built(WheelBuilder, source(tmp_path), tmp_path)) as wheel:
        members = [each for each in wheel.infolist() if ".dist-info/" not in each.filename]
    package = ROOT / "vitprune"
    expected = {
        path.relative_to(ROOT).as_posix()
        for folder in (package, *(package / name for name in LINKED))
        for path in folder.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert {"vitprune/py.typed", "vitprune/envs/profiles/vit-base-imagenet.json"} < expected
    assert sorted(each.filename for each in members) == sorted(expected)
    assert not any(stat.S_ISLNK(each.external_attr >> 16) for each in members)


@pytest.mark.slow
def test_train_agent_runs_in_a_checkout_without_symlinks(tmp_path):
    shutil.copy(ROOT / "train_agent.py", windows_checkout(tmp_path))
    flags = ["--profile", "dinov2-small-cifar10", "--stop-after", "search", "-i", "pretrained"]
    command = [sys.executable, "train_agent.py", *flags, "--compare", "none", "--out", "run"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    assert (tmp_path / "run" / "plan.json").is_file()


def test_every_imported_library_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [each for name, own in project["optional-dependencies"].items() if name != "dev" for each in own]
    declared = {re.match(r"[\w-]+", each)[0] for each in (*project["dependencies"], *extras)}
    imported = set()
    for path in (path for folder in ("vitprune", *LINKED) for path in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported |= {
                    (getattr(node, "module", None) or each.name).split(".")[0] for each in node.names
                }
    owners = packages_distributions()
    libraries = imported - {"vitprune", *sys.stdlib_module_names}
    distributions = {owners.get(name, [name])[0].lower().replace("_", "-") for name in libraries}
    assert distributions - declared == set()


def test_example_prints_what_predict_does_without_torch_or_vitprune(tmp_path, capsys):
    run = FIXTURES / "run-v1"
    write_images(tmp_path, 3, (200, 40, 90))
    images = list(map(str, tmp_path.iterdir()))
    assert main(["predict", str(run), *images]) == 0
    command = [sys.executable, "-c", WITHOUT_TORCH, EXAMPLE, run / "model.onnx", *images]
    assert subprocess.check_output(command, text=True) == capsys.readouterr().out


def merging_run(folder):
    dense, plan = tiny_vit(depth=3), vitprune.Plan((2,), (1,), image_size=12, merge=(2,), merge_kind="ward")
    names = tuple("abcde")
    card = ModelCard(
        describe(dense), plan, True, Preprocessing((3, 12, 12), (0,) * 3, (1,) * 3), names, names
    )
    write_weights(folder, Pruner(dense, drop_dead_tokens=True).prune(plan), card)
    return folder


@pytest.mark.parametrize(("run", "side"), [(None, 12), ("run-v1-swin", 32), ("run-v1-beit-backbone", 16)])
@torch.no_grad()
@pytest.mark.slow
def test_loaded_model_compiles_to_one_graph_and_exports_with_a_free_batch(tmp_path, run, side):
    model = vitprune.load(FIXTURES / run if run else merging_run(tmp_path))
    images = random_images(5, side)
    torch.compiler.reset()
    # The default backend would need a C++ compiler, and a minute.
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    exported = torch.export.export(
        model, (images[:2].clone(),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
    )
    for other in (compiled, exported.module()):
        torch.testing.assert_close(other(images), model(images))
