"""Data too large to decode before the work starts. The limits are lowered, so that a small folder is such."""

import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from PIL import Image

from tests.models.trained import ACCURACY, Notes, dense_accuracy, open_evaluator, write_folder
from vitprune import InputError
from vitprune.core.config import Config
from vitprune.core.progress import SILENT
from vitprune.data import checking, listing
from vitprune.data.sources import list_images
from vitprune.loading.data import read_splits, with_checked_test
from vitprune.pruning import batches

AHEAD = 3


@pytest.fixture
def large(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "MAX_CHECKED_AT_ONCE", 10)
    monkeypatch.setattr(listing, "CHECKED_AHEAD", AHEAD)
    return write_folder(tmp_path / "large")


def paths(root):
    return [[Path(each.name) for each in part] for part in list_images(root, SILENT).split().parts]


def test_only_the_first_images_of_each_split_are_decoded_at_the_start(large, monkeypatch):
    decoded, read_image = [], checking.read_image
    monkeypatch.setattr(checking, "read_image", lambda path, member: decoded.append(path) or read_image(path))
    assert [path for part in paths(large) for path in part[:AHEAD]] == decoded


def test_splits_and_accuracy_are_those_of_a_folder_that_is_checked_at_once(large, monkeypatch):
    streamed = paths(large)
    assert dense_accuracy(large) == ACCURACY
    monkeypatch.undo()
    assert paths(large) == streamed


def test_damaged_file_among_the_first_is_left_out(large):
    damaged, notes = paths(large)[1][0], Notes()
    damaged.write_bytes(b"")
    workload = open_evaluator(large, notes).workload
    assert (len(workload.selection), len(workload.splits.skipped)) == (95, 1)
    assert str(damaged) in notes.text


def test_damaged_calibration_image_is_named_once_and_yields_to_another_of_its_class(large):
    calibration, notes = paths(large)[0], Notes()
    damaged = calibration[20]
    twin = next(place for place, path in enumerate(calibration) if path.parent == damaged.parent)
    damaged.write_bytes(b"")
    workload = open_evaluator(large, notes).workload
    for _ in range(2):
        assert torch.equal(workload.calibration[20][0], workload.calibration[twin][0])
    assert notes.text.count(str(damaged)) == 1
    assert len(with_checked_test(workload, Config(data=large), notes)[0].splits.skipped) == 1


def test_class_without_a_readable_image_stops_the_run(large):
    damaged = paths(large)[0][-1]
    for path in damaged.parent.iterdir():
        path.write_bytes(b"")
    with pytest.raises(InputError, match="any other image of its class"):
        list_images(large, SILENT).split().calibration[-1].read()


def test_damaged_test_image_is_never_tested(large):
    damaged, notes = paths(large)[2][-2], Notes()
    damaged.write_bytes(b"")
    workload, _ = with_checked_test(open_evaluator(large, notes).workload, Config(data=large), notes)
    tested = [workload.test.name(index) for index in range(len(workload.test))]
    assert (len(workload.splits.skipped), len(tested)) == (1, 23)
    assert str(damaged) in notes.text
    assert str(damaged) not in tested
    assert workload.test.labels == [workload.card.class_ids.index(Path(name).parent.name) for name in tested]
    assert [each.name for each in read_splits(Config(data=large), SILENT).test] == tested
    assert {each.name for each in list_images(large, SILENT).examples("test")} == set(tested)


def test_copy_of_an_image_that_was_used_is_left_out_of_the_test(large):
    (calibration, _, test), notes = paths(large), Notes()
    shutil.copy(calibration[-1], test[-1])
    workload = open_evaluator(large, notes).workload
    workload.calibration.batch(len(calibration))
    checked, copies = with_checked_test(workload, Config(data=large), notes)
    assert (copies, len(checked.test)) == (1, len(test) - 1)
    assert str(test[-1]) in notes.text


def test_our_own_split_of_a_large_folder_parts_no_copies(large):
    for path in list((large / "val").glob("*/*")):
        Image.open(path).save(path.with_suffix(".bmp"))
    parts = list_images(large / "val", SILENT).split().parts
    pictures = [{Path(each.name).with_suffix("") for each in part} for part in parts]
    assert sum(map(len, pictures)) == len(set.union(*pictures)) == 96


def test_mostly_damaged_split_is_refused_without_reading_it_all(large):
    for path in paths(large)[1]:
        path.write_bytes(b"")
    with pytest.raises(InputError, match="7 of the first 7 images"):
        list_images(large, SILENT).split()


def test_readers_use_no_shared_memory_and_count_the_damaged_files_that_they_meet(large, monkeypatch):
    paths(large)[0][-1].write_bytes(b"")
    monkeypatch.setattr(batches, "MIN_IMAGES", 1)
    workload = open_evaluator(large).workload
    read, keys = partial(batches.read_batch, workload.calibration), [range(len(workload.calibration))] * 2
    assert not workload.splits.skipped
    with batches.reader_count(2):
        shared = [pixels.is_shared() for pixels, _ in batches.feed(read, keys, torch.device("cpu"), 1)]
    assert shared == [False, False]
    assert len(workload.splits.skipped) == 1
