"""Folders and images as people have them."""

import os
import shutil
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import functional

from tests.models.trained import ACCURACY, NAMES, Notes, dense_accuracy, open_evaluator, write_folder
from vitprune import InputError
from vitprune.core.card import Preprocessing
from vitprune.data import images
from vitprune.data.folders import EXTENSIONS
from vitprune.data.images import Example, ImageSet, read_image

COLOUR_EXTENSIONS = [each for each in EXTENSIONS if each not in (".pgm", ".pbm")]


def pixels_of(path, side=8):
    raw = Preprocessing((3, side, side), (0, 0, 0), (1, 1, 1))
    return ImageSet([Example(lambda: read_image(path))], raw, ()).batch(1)


def with_palette(image):
    """Keeps every colour. Pillow's own quantizer can merge them, and so make two images alike."""
    colours, indices = np.unique(np.reshape(image, (-1, 3)), axis=0, return_inverse=True)
    indexed = Image.frombytes("P", image.size, indices.astype(np.uint8).tobytes())
    indexed.putpalette(colours.tobytes())
    return indexed


@pytest.mark.parametrize("extension", [*COLOUR_EXTENSIONS, ".JPG", ".Png"])
@pytest.mark.slow
def test_each_extension_gives_the_accuracy_of_the_clean_folder(tmp_path, extension):
    write_folder(tmp_path, save=lambda image, stem: image.save(stem.with_suffix(extension), lossless=True))
    assert dense_accuracy(tmp_path) == ACCURACY


@pytest.mark.parametrize(
    ("mode", "extension"), [("P", ".png"), ("RGBA", ".png"), ("CMYK", ".jpg"), ("CMYK", ".tif")]
)
def test_each_colour_mode_gives_the_accuracy_of_the_clean_folder(tmp_path, mode, extension):
    def save(image, stem):
        (with_palette(image) if mode == "P" else image.convert(mode)).save(stem.with_suffix(extension))

    assert dense_accuracy(write_folder(tmp_path, save=save)) == ACCURACY


@pytest.mark.parametrize(
    ("name", "convert"),
    [
        ("a.png", Image.fromarray),
        ("a.png", lambda grey: Image.fromarray(grey).convert("LA")),
        ("a.pgm", Image.fromarray),
        *(
            (name, lambda grey: Image.fromarray(grey.astype(np.uint16) * 257))
            for name in ("a.png", "a.tif", "a.pgm")
        ),
        ("a.tif", lambda grey: Image.fromarray(grey.astype(np.float32) / 255)),
    ],
)
def test_each_grey_form_gives_the_pixels_of_the_clean_one(tmp_path, name, convert):
    grey = np.random.default_rng(0).integers(0, 256, (8, 8), dtype=np.uint8)
    convert(grey).save(tmp_path / name)
    torch.testing.assert_close(
        pixels_of(tmp_path / name), torch.tensor(grey / 255).float().expand(1, 3, 8, 8)
    )


def test_turned_photo_gives_the_pixels_of_the_upright_one(tmp_path):
    upright, exif = (
        Image.fromarray(np.random.default_rng(0).integers(0, 256, (8, 8, 3), dtype=np.uint8)),
        Image.Exif(),
    )
    exif[0x0112] = 6
    upright.save(tmp_path / "upright.png")
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    assert torch.equal(pixels_of(tmp_path / "turned.png"), pixels_of(tmp_path / "upright.png"))


def with_litter(root):
    write_folder(root)
    for litter in ("__MACOSX/test", "test/.ipynb_checkpoints", "test/__MACOSX"):
        shutil.copytree(root / "val" / NAMES[0], root / litter)
    for name in (".DS_Store", "._0.png", "Thumbs.db", "notes.txt"):
        (root / "test" / NAMES[0] / name).write_bytes(b"litter")


def with_two_spellings(root):
    names = [f"{name} é 猫" for name in NAMES]
    write_folder(root, names)
    for name in names:
        (root / "test" / name).rename(root / "test" / unicodedata.normalize("NFD", name))


def with_gaps(root):
    write_folder(root)
    shutil.rmtree(root / "train" / NAMES[1])
    shutil.rmtree(root / "val" / NAMES[2])
    for image in (root / "val" / NAMES[3]).iterdir():
        image.unlink()


@pytest.mark.parametrize(
    "write",
    [
        write_folder,
        with_litter,
        with_two_spellings,
        with_gaps,
        lambda root: write_folder(root, splits=("Training", "valid", "TEST")),
        lambda root: write_folder(root, splits=("train", "validation", "test")),
        lambda root: write_folder(root, [str(number) for number in range(12)]),
        lambda root: write_folder(root, [os.fsdecode(name.encode() + b"\xe9") for name in NAMES]),
    ],
)
def test_each_layout_gives_the_accuracy_of_the_clean_folder(tmp_path, write):
    write(tmp_path)
    assert dense_accuracy(tmp_path) == ACCURACY


def test_damaged_files_are_named_counted_and_change_no_accuracy(tmp_path):
    folder, notes = write_folder(tmp_path) / "test" / NAMES[0], Notes()
    (folder / "cut.png").write_bytes((folder / "0.png").read_bytes()[:200])
    (folder / "empty.jpg").touch()
    (folder / "gone.jpg").symlink_to("nowhere")
    assert dense_accuracy(tmp_path, notes) == ACCURACY
    assert all(text in notes.text for text in ("Skipped 3", "cut.png", "empty.jpg", "gone.jpg"))


def test_a_test_image_that_copies_a_training_image_is_left_out_though_saved_anew(tmp_path):
    notes, copy = Notes(), tmp_path / "test" / NAMES[0] / "copy.bmp"
    before = open_evaluator(write_folder(tmp_path), notes).workload.test
    assert "copies" not in notes.text
    Image.open(tmp_path / "train" / NAMES[0] / "0.png").save(copy)
    assert open_evaluator(tmp_path, notes).workload.test.names_digest == before.names_digest
    assert (
        f"1 of the 25 test images are copies of training or validation images, such as {copy}" in notes.text
    )


def test_link_back_to_a_parent_is_refused(tmp_path):
    (write_folder(tmp_path) / "val" / NAMES[0] / "loop").symlink_to(tmp_path / "val")
    with pytest.raises(InputError, match="links back"):
        open_evaluator(tmp_path)


def test_image_past_the_pixel_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 63)
    Image.new("L", (8, 8)).save(tmp_path / "a.png")
    with pytest.raises(InputError, match="over 63 pixels"):
        read_image(tmp_path / "a.png")


def test_transform_takes_the_place_of_the_preprocessing(tmp_path):
    write_folder(
        tmp_path,
        save=lambda image, stem: image.point(lambda value: 255 - value).save(stem.with_suffix(".png")),
    )
    assert dense_accuracy(tmp_path, transform=lambda image: 1 - 2 * functional.to_tensor(image)) == ACCURACY
    with pytest.raises(InputError, match="ToTensor"):
        open_evaluator(tmp_path, transform=lambda image: image)
