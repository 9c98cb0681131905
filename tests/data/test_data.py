from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from tests.helpers import random_images, write_images
from vitprune import InputError
from vitprune.core.card import Preprocessing
from vitprune.core.progress import SILENT
from vitprune.data.classes import classes_for, match_classes
from vitprune.data.datasets import read_dataset
from vitprune.data.images import Example, ImageSet, read_image
from vitprune.data.map_table import read_map_table
from vitprune.data.sources import list_images

RAW = Preprocessing((3, 4, 4), (0, 0, 0), (1, 1, 1))


def read_folder(root, progress):
    return list_images(root, progress).split()


def files(examples):
    return [Path(example.name) for example in examples]


@pytest.mark.parametrize(
    ("folders", "sources"),
    [
        ([""], [("", 24), ("", 8), ("", 8)]),
        (["train"], [("train", 24), ("train", 8), ("train", 8)]),
        (["train", "val", "test"], [("train", 40), ("val", 40), ("test", 40)]),
        (["Train", "validation"], [("Train", 40), ("validation", 20), ("validation", 20)]),
        (["train", "test"], [("train", 30), ("train", 10), ("test", 40)]),
    ],
)
def test_splits_are_disjoint_balanced_and_from_the_right_folders(tmp_path, folders, sources):
    for folder in folders:
        for name in ("cat", "dog"):
            write_images(tmp_path / folder / name, 20)
    splits = read_folder(tmp_path, SILENT).parts
    assert len({path for split in splits for path in files(split)}) == 40 * len(folders)
    for split, (folder, count) in zip(splits, sources, strict=True):
        assert {path.parents[1] for path in files(split)} == {tmp_path / folder}
        assert Counter(example.class_id for example in split) == {"cat": count / 2, "dog": count / 2}


def test_class_named_train_is_not_a_split(tmp_path):
    for name in ("bus", "train"):
        write_images(tmp_path / name, 5)
    assert read_folder(tmp_path, SILENT).class_ids == ("bus", "train")


def test_numbered_classes_sort_by_value_and_an_empty_one_keeps_its_place(tmp_path):
    for name, count in (("10", 4), ("2", 4), ("3", 0), (".ipynb_checkpoints", 1), ("__MACOSX", 1)):
        write_images(tmp_path / name, count)
    assert read_folder(tmp_path, SILENT).class_ids == ("2", "3", "10")


@pytest.mark.parametrize(("head_size", "ids"), [(2, ("cat", "dog")), (3, ("cat", "cow", "dog"))])
def test_folder_without_images_is_a_class_only_if_the_head_has_room_for_it(tmp_path, head_size, ids):
    for name, count in (("cat", 5), ("cow", 0), ("dog", 5)):
        write_images(tmp_path / name, count)
    classes = classes_for(read_folder(tmp_path, SILENT), head_size, (), print)
    assert (classes.ids, classes.needs_new_head) == (ids, False)


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ({"train/cat": 5, "train/dog": 5, "test/unknown": 5}, "5 of the 5 test images.*unknown"),
        ({"images": 9, "annotations": 0}, "the one class images"),
    ],
)
def test_data_that_no_head_can_be_fitted_to_is_refused(tmp_path, layout, cause):
    for folder, count in layout.items():
        write_images(tmp_path / folder, count)
    with pytest.raises(InputError, match=cause):
        classes_for(read_folder(tmp_path, SILENT), 0, (), print)


def test_damaged_image_is_named_and_skipped(tmp_path):
    write_images(tmp_path, 7, suffix=".JPG")
    damaged = tmp_path / "3.JPG"
    damaged.write_bytes(damaged.read_bytes()[:-40])
    splits = read_folder(tmp_path, SILENT)
    assert [str(damaged) in cause for cause in splits.skipped] == [True]
    assert (sum(map(len, splits.parts)), splits.class_ids) == (6, ())


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ({"cat": 5, "": 1}, "outside the class folders"),
        ({"train/cat": 5, "extra/cat": 5}, "beside extra"),
        ({"cat": 2, "dog": 2}, "4 readable images"),
    ],
)
def test_unclear_folder_is_refused(tmp_path, layout, cause):
    for folder, count in layout.items():
        write_images(tmp_path / folder, count)
    with pytest.raises(InputError, match=cause):
        read_folder(tmp_path, SILENT)


def test_sixteen_bit_grey_keeps_its_brightness(tmp_path):
    Image.fromarray(np.full((4, 4), 0x4000, dtype=np.uint16)).save(tmp_path / "deep.png")
    pixels = ImageSet([Example(lambda: read_image(tmp_path / "deep.png"))], RAW, ()).batch(1)
    assert pixels.unique().tolist() == pytest.approx([0.25], abs=0.01)


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (8, 4)).save(tmp_path / "turned.jpg", exif=exif)
    assert read_image(tmp_path / "turned.jpg").size == (4, 8)


def test_dataset_items_keep_their_labels_through_the_split():
    labels = torch.arange(24) % 12
    splits = read_dataset(TensorDataset(labels.float().view(-1, 1, 1, 1).expand(-1, 3, 4, 4), labels))
    for split in splits.parts:
        images = ImageSet(split, RAW, splits.class_ids)
        assert images.batch(len(split))[:, 0, 0, 0].tolist() == images.labels


def test_tensors_of_another_size_are_refused():
    with pytest.raises(InputError, match=r"\(3, 16, 16\).*\(3, 4, 4\)"):
        ImageSet(read_dataset(TensorDataset(random_images(9))).test, RAW, ())[0]


def test_wordnet_folders_map_to_imagenet_classes():
    classes = match_classes(["n01443537", "n15075141"], 1000, ())
    assert (classes.ids.index("n01443537"), classes.ids.index("n15075141")) == (1, 999)
    assert "goldfish" in classes.labels[1]
    assert not classes.needs_new_head


@pytest.mark.parametrize(
    ("head_size", "label_names", "ids", "needs_new_head"),
    [
        (2, (), ("ant", "owl"), False),
        (2, ("LABEL_0", "LABEL_1"), ("ant", "owl"), False),
        (3, ("owl", "cod", "ant"), ("owl", "cod", "ant"), False),
        (2, ("Owl", "Ant"), ("owl", "ant"), False),
        (2, ("oak", "elm"), ("ant", "owl"), True),
        (1000, (), ("ant", "owl"), True),
        (0, (), ("ant", "owl"), True),
    ],
)
def test_head_is_kept_only_for_its_own_classes(head_size, label_names, ids, needs_new_head):
    classes = match_classes(["ant", "owl"], head_size, label_names)
    assert (classes.ids, classes.needs_new_head) == (ids, needs_new_head)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("attention_removed,gelu_removed,accuracy\n1,2,80.5\n", "utf-8"),
        ("Accuracy;GELU removed;Attention removed\r\n80,5 %;2;1\r\n;;\r\n", "utf-8-sig"),
        ("attention_removed\tgelu_removed\taccuracy\tnote\n1.0\t2\t80.5\tok\n", "utf-16"),
        ("sep=;\nRésumé\n\nattention_removed;gelu_removed;accuracy\n1;2;80,5\n", "cp1252"),
    ],
)
def test_map_table_reads_as_spreadsheets_save_it(tmp_path, text, encoding):
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    assert np.ravel(read_map_table(tmp_path / "t.csv", 12)[:3]).tolist() == [1, 2, 80.5]


@pytest.mark.parametrize("row", ["13,0,80", "1.5,0,80", "1,0,nan", "1,0", "1,0,80,5"])
def test_bad_map_row_is_refused_by_line(tmp_path, row):
    (tmp_path / "t.csv").write_text(f"attention_removed,gelu_removed,accuracy\n0,0,81\n{row}\n")
    with pytest.raises(InputError, match=r"t\.csv, line 3"):
        read_map_table(tmp_path / "t.csv", 12)


def test_a_dict_of_splits_is_refused_with_the_way_to_keep_them():
    with pytest.raises(InputError, match="To keep your splits"):
        read_dataset({"train": TensorDataset(random_images(9))})
