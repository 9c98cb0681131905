import numpy as np
import pytest
from PIL import Image

from tests.helpers import shared_file
from tests.models.trained import Notes
from vitprune.core.config import Config
from vitprune.data.copies import Signature, originals
from vitprune.data.labels import LabelFormat
from vitprune.loading.data import open_splits


def picture(seed):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize((96, 80), Image.Resampling.BICUBIC)


def save(folder, seeds, suffix=".png"):
    folder.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(seeds):
        picture(seed).save(folder / f"{seed}-{index}{suffix}")


def splits_of(data, notes=None, **flags):
    return open_splits(Config.of({"data": data, **flags}), notes or Notes(), LabelFormat())


def seeds(part):
    return [int(each.name.rpartition("/")[2].partition("-")[0]) for each in part]


def test_a_training_image_saved_again_as_a_jpeg_is_left_out_and_copies_in_the_test_split_count_once(tmp_path):
    save(tmp_path / "train/a", range(10))
    save(tmp_path / "val/a", range(10, 14))
    save(tmp_path / "test/a", [3, 20, 21, 21, 21], ".jpg")
    picture(20).resize((60, 50)).save(tmp_path / "test/a/20-small.webp")
    splits = splits_of(tmp_path, notes := Notes())
    assert "1 of the 3 test images are copies of training" in notes.text and "3-0.jpg" in notes.text
    assert "3 of the 6 test images duplicate" in notes.text
    assert sorted(seeds(splits.test)) == [20, 21]


def test_copies_stay_in_one_split_when_we_do_the_splitting(tmp_path):
    for suffix in (".png", ".jpg", ".bmp"):
        save(tmp_path / "a", range(30), suffix)
    parts = list(map(seeds, splits_of(tmp_path).parts))
    assert list(map(len, parts)) == [3 * 18, 6, 6]
    assert sum(len(set(part)) for part in parts) == 30


def test_pictures_that_only_look_alike_are_no_copies():
    base = np.asarray(picture(0)).astype(float)
    variants = [base, base[..., ::-1], 0.5 * base, np.roll(base, 4, axis=1), 0 * base, 0 * base + 9]
    signatures = [Signature.of(Image.fromarray(each.astype(np.uint8))) for each in variants]
    assert originals(signatures, "aaaaaa") == list(range(6))
    assert originals(signatures[:1] * 3, ["sound", "faulty", None]) == [0, 1, 0]


def test_the_frames_of_a_fixed_camera_are_no_copies_though_a_picture_saved_often_is():
    rng, scene = np.random.default_rng(0), np.asarray(picture(0)).clip(4, 250)
    frames = [Image.fromarray(scene + rng.integers(0, 4, scene.shape, np.uint8)) for _ in range(20)]
    signatures = list(map(Signature.of, frames))
    assert originals(signatures, "a" * 20) == list(range(20))
    assert originals(signatures[:2] * 10, "a" * 20) == [0] * 20


@pytest.mark.parametrize("data", ["caltech101", "cifar10", "neu-det"])
def test_real_photographs_are_found_again_after_a_jpeg_of_default_quality(data, tmp_path):
    paths = sorted(shared_file(f"{data}/val").glob("*/*"))[::3][:100]
    for index, path in enumerate(paths):
        Image.open(path).save(tmp_path / f"{index}.jpg")
    copies = [tmp_path / f"{index}.jpg" for index in range(len(paths))]
    found = originals([Signature.of(Image.open(each)) for each in (*paths, *copies)], [None] * 200)
    assert found[:100] == list(range(100))
    assert np.mean(np.equal(found[100:], range(100))) >= 0.95
