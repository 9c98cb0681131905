"""CSV manifests as people save them."""

import os

import pytest

from tests.models.trained import ACCURACY, NAMES, Notes, dense_accuracy, open_evaluator
from vitprune import InputError
from vitprune.data.tables import tidy


@pytest.fixture
def rows(clean, tmp_path):
    return [
        (os.path.relpath(path, tmp_path), path.parent.name, path.parents[1].name)
        for path in clean.rglob("*.png")
    ]


def write(folder, header, lines, encoding="utf-8"):
    (folder / "m.csv").write_bytes("\r\n".join([header, *lines]).encode(encoding))
    return folder / "m.csv"


@pytest.mark.parametrize(
    ("header", "line", "encoding"),
    [
        ("path,label,split", lambda path, label, split: f"{path},{label},{split}", "utf-8"),
        (
            "sep=;\nDonnées\nSet;File name;Class",
            lambda path, label, split: f"{split.upper()};{path};{label}",
            "cp1252",
        ),
        ("image\tlabel\tsplit\t", lambda path, label, split: f'"{path}"\t {label} \t{split}\t', "utf-16"),
        (
            ",path,label,split",
            lambda path, label, split: f"7,{path},{label},{split}".replace("/", "\\"),
            "utf-8-sig",
        ),
        ("path,target,split", lambda path, label, split: f"{path},{NAMES.index(label)}.0,{split}", "utf-8"),
    ],
)
def test_manifest_gives_the_accuracy_of_the_folder(rows, tmp_path, header, line, encoding):
    assert dense_accuracy(write(tmp_path, header, [line(*row) for row in rows], encoding)) == ACCURACY


def test_manifest_in_any_order_gives_the_splits_of_the_folder(clean, rows, tmp_path):
    manifest = write(tmp_path, "path,label,split", map(",".join, [*rows[::-1], rows[0]]))
    assert open_evaluator(manifest).workload.splits.digest == open_evaluator(clean).workload.splits.digest


def test_class_map_names_the_indices_of_a_manifest_that_lacks_a_class(rows, tmp_path):
    lines = [f"{path},{NAMES.index(label)},{split}" for path, label, split in rows if label != NAMES[1]]
    (tmp_path / "classes.txt").write_text("\n".join(NAMES))
    accuracy = dense_accuracy(write(tmp_path, "path,label,split", lines), class_map=tmp_path / "classes.txt")
    assert accuracy == pytest.approx(100 * 10 / 11)


@pytest.mark.parametrize(
    ("saved", "label"), [("a\xa0 b", "a b"), ("\uff13", "3"), ("1.2E+01", "12"), ("1e5", "1e5")]
)
def test_label_has_one_spelling(saved, label):
    assert tidy(saved) == label


def test_column_that_is_not_read_is_named(rows, tmp_path):
    notes = Notes()
    assert (
        open_evaluator(write(tmp_path, "path,species,split", map(",".join, rows)), notes).workload.metric_name
        == "agreement"
    )
    assert "not read: species" in notes.text


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("a.png,,train", "line 3 has no label"),
        ("a.png,#REF!,train", "line 3 has no label"),
        ("a.png,cat\x1b,train", "line 3: the label"),
        ('a.png,"cat,train\nc.png,cat,train', "stray quote"),
        ('a.png,"cat,train\nc.png,cat",train', "stray quote"),
        ("a.png,cat,holdout", "line 3: the split"),
        ("b.png,dog,train", "line 3: b.png has a second label"),
        ("a.png,Cat,train", "'Cat' and 'cat'"),
        ("a.png,cat", "line 3: 2 values"),
        ("a.png,dog,train", "2 of the 2 images.*No such file"),
    ],
)
def test_unclear_manifest_is_refused(tmp_path, line, cause):
    with pytest.raises(InputError, match=cause):
        open_evaluator(write(tmp_path, "path,label,split", ["b.png,cat,train", line]))
