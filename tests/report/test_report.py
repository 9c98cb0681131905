import base64
import io
import json
import shutil
from collections import defaultdict
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional

import vitprune
from tests.helpers import ROOT, random_images
from tests.models.trained import NAMES, trained, write_folder
from vitprune import InputError, Plan, Result
from vitprune.cli import main
from vitprune.core.card import Preprocessing
from vitprune.core.changes import Changes, ClassChange
from vitprune.core.result import Step
from vitprune.core.storage import read_json, write_json
from vitprune.core.target import Target
from vitprune.data.images import Example, ImageSet, read_image
from vitprune.evaluator import changes
from vitprune.pruning.metrics import Reference
from vitprune.report import charts, wording
from vitprune.report.charts import embedded
from vitprune.report.writing import read_run, write_report
from vitprune.store.model_files import read_card

FIXTURES = ROOT / "tests" / "fixtures"
# Appended to every class's name, and so part of every file's name too.
MARKUP = " <script>&amp;\" onload='猫"


class Page(HTMLParser):
    """Each section's text, and each element with its section and attributes."""

    def __init__(self, file):
        super().__init__()
        self.text, self.elements, self._section = defaultdict(str), [], None
        self.feed(file.read_text(encoding="utf-8"))

    def handle_starttag(self, name, attributes):
        self._section = dict(attributes)["id"] if name == "section" else self._section
        self.elements.append((self._section, name, dict(attributes)))

    def handle_data(self, text):
        self.text[self._section] += text

    @property
    def sections(self):
        return [section for section, name, _ in self.elements if name == "section"]

    def all(self, section, name):
        return [each[2] for each in self.elements if each[:2] == (section, name)]


def changed_fixture(tmp_path, **fields):
    run = shutil.copytree(FIXTURES / "run-v1", tmp_path / "run")
    write_json(run / "result.json", replace(read_json(run / "result.json", Result), **fields))
    return run


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    root = tmp_path_factory.mktemp("planned")
    write_folder(root / "data", [name + MARKUP for name in NAMES])
    write_json(root / "plan.json", Plan(gelu=(0,)))
    vitprune.compress(
        trained(), root / "data", plan=root / "plan.json", epochs=0, num_threads=1, out=root / "run"
    )
    return root / "run"


def test_planned_run_has_a_report_that_a_copy_of_its_files_rebuilds(planned, tmp_path):
    page, copy = Page(planned / "report.html"), shutil.copytree(planned, tmp_path / "copy")
    assert page.sections == ["verdict", "blocks", "recovery", "classes", "images", "time", "load"]
    assert "Of 2 blocks, 0 lose their attention layer and 1 their GELU" in page.text["blocks"]
    (copy / "report.html").unlink()
    write_report(copy)
    rebuilt = (copy / "report.html").read_text(encoding="utf-8").replace(copy.as_posix(), planned.as_posix())
    assert rebuilt == (planned / "report.html").read_text(encoding="utf-8")


def test_names_stay_text_and_nothing_is_fetched(planned, tmp_path):
    run = shutil.copytree(planned, tmp_path / "run")
    stored = read_json(run / "changes.json", Changes)
    write_json(run / "changes.json", replace(stored, classes=(ClassChange(MARKUP, 2, 100, 50),)))
    write_report(run)
    page = Page(run / "report.html")
    assert MARKUP in page.text["classes"]
    assert page.text["images"].count(MARKUP) == 4 * 12
    assert [each["alt"] for each in page.all("images", "img")] == [each.name for each in stored.images]
    for _, name, attributes in page.elements:
        assert name != "script"
        assert not {"onload", "href"} & attributes.keys()
        assert attributes.get("src", "data:").startswith("data:")


@torch.no_grad()
def test_stored_images_are_those_on_which_the_two_models_differ_most(planned):
    card, data = read_card(planned), planned.parent / "data"
    paths = sorted((data / "test").rglob("*.png"))
    images = ImageSet([Example(read_image(path).copy) for path in paths], card.preprocessing, ()).batch(24)
    dense, pruned = (model(images).log_softmax(dim=1) for model in (trained(), vitprune.load(planned)))
    divergences = functional.kl_div(pruned, dense, log_target=True, reduction="none").sum(dim=1)
    stored = read_json(planned / "changes.json", Changes).images
    assert [each.divergence for each in stored] == pytest.approx(divergences.topk(12)[0].tolist(), abs=1e-5)
    for each in stored:
        place = paths.index(data / each.name)
        assert each.divergence == pytest.approx(float(divergences[place]), abs=1e-5)
        assert (each.label, each.pruned.label) == (
            paths[place].parent.name,
            card.labels[pruned[place].argmax()],
        )
        assert each.dense.probability == pytest.approx(float(dense[place].max().exp()), abs=1e-5)
        thumbnail = Image.open(io.BytesIO(base64.b64decode(each.jpeg_base64)))
        assert np.abs(np.asarray(thumbnail, float) - np.asarray(read_image(paths[place]))).mean() < 5


def test_classes_are_ranked_by_the_images_gained_or_lost():
    classes, dense_picks, pruned_picks = (
        torch.tensor(list(map(int, digits))) for digits in ("0122233", "1122233", "0001233")
    )
    pixels = random_images(7)
    images = ImageSet(
        [Example(each.clone) for each in pixels], Preprocessing((3, 16, 16), (0,) * 3, (1,) * 3), ()
    )
    logits = [functional.one_hot(picks).float() for picks in (dense_picks, pruned_picks)]
    dense, pruned = (
        changes.Tested(lambda batch: batch[:, 0, 0, :4], images, Reference(logits[0], classes).score(each), 1)
        for each in logits
    )
    assert changes.find_changes(dense, pruned, classes.tolist(), tuple("abcd")).classes == (
        ClassChange("c", 3, 100, pytest.approx(100 / 3)),
        ClassChange("b", 1, 100, 0),
        ClassChange("a", 1, 0, 100),
    )


def test_lines_that_load_the_model_run(planned):
    lines, names = Page(planned / "report.html").text["load"], {"images": random_images(2).numpy()}
    exec(lines[lines.index("import") : lines.index("The model takes")], names)
    expected = names["model"](random_images(2)).detach()
    np.testing.assert_allclose(names["outputs"], expected, atol=1e-4)


@pytest.mark.parametrize("name", ["run-v1", "run-v1-swin", "run-v1-beit-backbone"])
def test_stored_run_gets_the_sections_that_it_has_data_for(name, tmp_path, capsys):
    result, out = read_json(FIXTURES / name / "result.json", Result), tmp_path / "a.html"
    assert main(["report", str(FIXTURES / name), "--json", "--out", str(out)]) == 0
    page, front = Page(out), ["front"] * bool(result.front)
    expected = ["verdict", *front, "blocks", "map", "searchers", "predictions", "recovery", "time", "load"]
    printed = json.loads(capsys.readouterr().out)
    # Two of the stored runs are kept without their export.
    assert ("model.onnx is missing" in printed.pop("warning", "")) == (name != "run-v1")
    assert printed == {"format_version": 1, "file": str(out), "sections": expected}
    assert page.sections == expected
    assert f"Speed-up measured{result.speedup.measured:.2f}x" in page.text["verdict"]
    assert f"{result.speedup.predicted:.2f}x{result.speedup.measured:.2f}x" in page.text["predictions"]
    assert len(page.all("blocks", "del")) == len(result.plan.attention + result.plan.gelu)


def test_charts_are_drawn_into_the_page(tmp_path, monkeypatch):
    monkeypatch.setattr(charts, "embedded", embedded)
    steps = [Step(number, Plan(), number, number, number, number < 2, 30) for number in (1, 2)]
    run = shutil.copytree(FIXTURES / "run-v1-swin", tmp_path / "run")
    write_json(run / "result.json", replace(read_json(run / "result.json", Result), steps=tuple(steps)))
    write_report(run)
    for section in ("trade-off", "front", "map"):
        (image,) = Page(run / "report.html").all(section, "img")
        pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(image["src"].partition(",")[2]))))
        assert len(np.unique(pixels)) > 100


def test_front_shows_the_measured_models_and_hides_an_accuracy_that_would_mislead():
    run = read_run(FIXTURES / "run-v1-swin")
    result = run.result
    for may_be_seen, zero in ((False, 0), (True, result.dense.accuracy)):
        (axes,) = charts.front(replace(run, result=replace(result, may_be_seen=may_be_seen))).axes
        points = {line.get_label(): line.get_xydata()[0].tolist() for line in axes.lines}
        assert points["dense, measured"] == [1, result.dense.accuracy - zero]
        assert points["delivered, measured"] == [result.speedup.measured, result.pruned.accuracy - zero]


@pytest.mark.parametrize(
    ("stage", "title", "sections"),
    [
        ("profile", "Profiled only", ["verdict", "map", "predictions", "time"]),
        (
            "search",
            "Target met in prediction",
            ["verdict", "front", "blocks", "map", "searchers", "predictions", "time"],
        ),
    ],
)
def test_run_that_stops_early_claims_no_measured_model(tmp_path, stage, title, sections):
    flags = ["--profile", str(FIXTURES / "run-v1"), "--budget", "2", "--algo", "greedy", "--compare", "none"]
    assert main(["run", *flags, "--stop-after", stage, "--out", str(tmp_path)]) == 0
    page = Page(tmp_path / "report.html")
    assert page.sections == sections
    assert page.text["verdict"].startswith(title)
    assert "measured" not in page.text["verdict"]


def test_missed_target_and_the_notes_come_first(tmp_path):
    run = changed_fixture(tmp_path, target_met=False, notes=("Skipped <b>.png",))
    write_report(run)
    text = Page(run / "report.html").text["verdict"]
    assert text.startswith("Target missed")
    assert "Skipped <b>.png" in text


@pytest.mark.parametrize(
    ("run", "out", "cause"),
    [
        ("", None, "has no result.json"),
        ("absent", None, "is not a folder"),
        (FIXTURES / "run-v1", "result.json", "--out"),
        (FIXTURES / "run-v1", "absent/a.html", "--out"),
    ],
)
def test_bad_folder_or_destination_is_refused(tmp_path, run, out, cause):
    with pytest.raises(InputError, match=cause):
        write_report(tmp_path / run, out and tmp_path / out)


@pytest.mark.parametrize(
    ("plan", "brief"),
    [
        (Plan(), "no change"),
        (Plan(image_size=56, linear_precision="int8"), "56 px; linear layers in int8"),
        (
            Plan((3, 5), (2,), merge=(0, 4)),
            "4 tokens merged; no attention in blocks 3, 5; no GELU in block 2",
        ),
        (Plan(widths={"a": 8}, precisions={"a": "int8", "b": "int8"}), "1 layer narrowed; 2 layers in int8"),
    ],
)
def test_a_tables_plan_names_only_what_changes(plan, brief):
    assert wording.plan_in_brief(plan) == brief


def test_a_step_that_was_finetuned_further_names_its_source_and_not_its_plan_again():
    steps = [
        Step(number, Plan(image_size=size), 2, 0, 0.85, True, 300) for number, size in enumerate((8, 4, 8), 1)
    ]
    second, third = (wording.step_line(steps[:count], Target(max_drop=1), 1, False, True) for count in (2, 3))
    assert second.endswith("The model works on images of 4 px.")
    assert third.endswith("at most 0.85). That is within --max-drop. It is step 1, finetuned for longer.")
