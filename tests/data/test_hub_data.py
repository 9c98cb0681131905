"""The Hub's layouts, metadata files and Parquet, and labels that are sets or numbers."""

import json

import pyarrow
import pytest
import torch
from pyarrow import parquet

from tests.helpers import write_images
from tests.models.trained import Notes
from vitprune import InputError
from vitprune.data.labels import LabelFormat
from vitprune.data.sources import list_images

NAMES = ("sea lion", "owl", "ant")
TAGS, AGE, POINT = (
    LabelFormat("multi-label", 3, NAMES),
    LabelFormat("regression", 1),
    LabelFormat("regression", 2, ("x", "y")),
)


def labels_by_name(listing, split):
    return {each.name.rpartition("/")[2]: each.class_id for each in listing.examples(split)}


def write_metadata(folder, suffix, records):
    if suffix == "jsonl":
        lines = map(json.dumps, records)
    else:
        lines = [",".join(records[0]), *(",".join(map(str, record.values())) for record in records)]
    (folder / f"metadata.{suffix}").write_text("\n".join(lines))


def write_parquet(path, files, labels, feature):
    images = [{"bytes": file.read_bytes(), "path": None} for file in files]
    metadata = {
        "huggingface": json.dumps({"info": {"features": {"image": {"_type": "Image"}, "label": feature}}})
    }
    parquet.write_table(
        pyarrow.table({"image": images, "label": labels}, metadata=metadata), path, row_group_size=2
    )


def vector(tmp_path, label_format, header, cells):
    write_images(tmp_path, 1)
    (tmp_path / "metadata.csv").write_text(f"file_name,{header}\n0.png,{cells}\n")
    example = list_images(tmp_path, Notes(), label_format).examples("train")[0]
    return label_format.encode([example.class_id])[0].tolist()


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_metadata_file_labels_the_images_beside_it(suffix, tmp_path):
    for split in ("train", "validation"):
        write_images(tmp_path / split, 4)
        write_metadata(
            tmp_path / split, suffix, [{"file_name": f"{i}.png", "label": NAMES[i]} for i in range(3)]
        )
    listing = list_images(tmp_path, notes := Notes())
    assert labels_by_name(listing, "val") == {"0.png": "sea lion", "1.png": "owl", "2.png": "ant"}
    assert "2 images have no row" in notes.text


@pytest.mark.parametrize("name", ["metadata.CSV", "Metadata.csv", "METADATA.JSONL"])
def test_metadata_file_is_found_whatever_the_case_of_its_name(name, tmp_path):
    suffix = name.rpartition(".")[2].lower()
    write_images(tmp_path / "images", 1)
    write_metadata(tmp_path, suffix, [{"file_name": "images/0.png", "labels": "owl"}])
    (tmp_path / f"metadata.{suffix}").rename(tmp_path / name)
    assert labels_by_name(list_images(tmp_path, Notes()), "train") == {"0.png": "owl"}


def test_metadata_file_at_the_top_takes_the_splits_from_the_paths(tmp_path):
    for split in ("train", "test"):
        write_images(tmp_path / split, 1)
    write_metadata(
        tmp_path,
        "jsonl",
        [{"file_name": "train/0.png", "labels": 1}, {"file_name": "test/0.png", "labels": 0}],
    )
    listing = list_images(tmp_path, Notes())
    assert (labels_by_name(listing, "train"), labels_by_name(listing, "test")) == (
        {"0.png": "1"},
        {"0.png": "0"},
    )


@pytest.mark.parametrize("record", [{"file_name": "owl/0.png", "caption": "at night"}, {"camera": "left"}])
def test_metadata_file_without_labels_leaves_them_to_the_folders(record, tmp_path):
    write_images(tmp_path / "owl", 2)
    write_metadata(tmp_path, "csv", [record])
    assert labels_by_name(list_images(tmp_path, notes := Notes()), "train") == {
        "0.png": "owl",
        "1.png": "owl",
    }
    assert "metadata.csv lacks" in notes.text


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("labels", "sea lion;ant"),
        ("tags", "Ant | Sea_Lion"),
        ("label", '"ant, sea lion"'),
        ("label", "\"['sea lion', 'ant']\""),
        ("label", '"[0, 2]"'),
        ("label", "[1. 0. 1.]"),
        ("ant,owl,sea lion", "TRUE,0,1.0"),
    ],
)
def test_label_set_is_read_in_each_usual_form(header, cells, tmp_path):
    assert vector(tmp_path, TAGS, header, cells) == [1, 0, 1]


@pytest.mark.parametrize(
    ("label_format", "header", "cells", "expected"),
    [
        (TAGS, "label", "", [0, 0, 0]),
        (AGE, "target", '"2,5"', [2.5]),
        (POINT, "y,x", "2,-1", [-1, 2]),
        (POINT, "label", "1;2e1", [1, 20]),
    ],
)
def test_vector_is_read(label_format, header, cells, expected, tmp_path):
    assert vector(tmp_path, label_format, header, cells) == expected


@pytest.mark.parametrize(
    ("label_format", "header", "cells", "cause"),
    [
        (TAGS, "label", "owl;cod", "'cod', which is none"),
        (TAGS, "ant,owl", "1,0", "no column for the output sea lion"),
        (AGE, "target", '"1,500"', "line 2: the comma"),
        (AGE, "target", "(2.5)", "line 2: a regression's target"),
        (AGE, "target", "n/a", "line 2: a regression's target"),
        (POINT, "target", "1", "1 targets, and the model 2"),
    ],
)
def test_unclear_vector_is_refused(label_format, header, cells, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        vector(tmp_path, label_format, header, cells)


def test_parquet_gives_the_pixels_and_the_class_order_that_it_stores(tmp_path):
    write_images(tmp_path / "plain", 6)
    files, data = sorted((tmp_path / "plain").iterdir()), tmp_path / "hub" / "data"
    data.mkdir(parents=True)
    feature = {"_type": "ClassLabel", "names": NAMES}
    write_parquet(data / "train-00000-of-00001.parquet", files, [0, 1, 2, 2, 1, 0], feature)
    write_parquet(data / "test-00000-of-00001.parquet", files[:2], [-1, -1], feature)
    listing = list_images(data.parent, notes := Notes())
    examples, plain = listing.examples("train"), list_images(tmp_path / "plain", Notes()).examples("train")
    assert listing.class_ids == NAMES
    assert [each.class_id for each in examples] == [*NAMES, *NAMES[::-1]]
    assert [each.read().tobytes() for each in examples] == [each.read().tobytes() for each in plain]
    assert "2 images" in notes.text


@pytest.mark.parametrize("names", [NAMES, ()])
def test_parquet_label_sets_follow_the_models_names_or_else_their_indices(names, tmp_path):
    write_images(tmp_path, 2)
    feature = {"_type": "List", "feature": {"_type": "ClassLabel", "names": NAMES}}
    write_parquet(tmp_path / "a.parquet", sorted(tmp_path.iterdir()), [[0, 2], []], feature)
    label_format = LabelFormat("multi-label", 3, names)
    examples = list_images(tmp_path / "a.parquet", Notes(), label_format).examples("train")
    assert torch.stack(label_format.encode([each.class_id for each in examples])).tolist() == [
        [1, 0, 1],
        [0, 0, 0],
    ]


def test_damaged_parquet_file_is_named(tmp_path):
    (tmp_path / "train.parquet").write_text("version https://git-lfs")
    with pytest.raises(InputError, match=r"train\.parquet is no whole Parquet file"):
        list_images(tmp_path, Notes())
