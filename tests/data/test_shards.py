import gzip
import io
import json
import tarfile

import pytest

from tests.models.trained import ACCURACY, NAMES, Notes, dense_accuracy
from vitprune import InputError
from vitprune.core.progress import SILENT
from vitprune.data.sources import list_images


def write_shard(path, members):
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def as_index(name):
    return "cls", b"%d\n" % NAMES.index(name)


def samples(folder, label=as_index):
    members = []
    for number, path in enumerate(sorted(folder.rglob("*.png"))):
        members.append((f"./{number}.png", path.read_bytes()))
        if label:
            extension, content = label(path.parent.name)
            members.append((f"./{number}.{extension}", content))
    return members


def write_shards(root, clean, name="{split}-{number:02}.tar", label=as_index):
    for split in ("train", "val", "test"):
        members = samples(clean / split, label)
        for number, part in enumerate((members[:10], members[10:])):
            write_shard(root / name.format(split=split, number=number), part)
    return root


@pytest.mark.parametrize(
    ("name", "data", "label"),
    [
        ("{split}-{number:02}.tar", "", as_index),
        ("{split}/{number}.tar", "", lambda name: ("cls", name.encode())),
        ("test_set-{split}{number}.tar", "", lambda name: ("json", json.dumps({"label": name}).encode())),
        ("{split}-{number:02}.tar", "{train,val,test}-{00..01}.tar", as_index),
    ],
)
def test_shards_give_the_accuracy_of_the_clean_folder(tmp_path, clean, name, data, label):
    write_shards(tmp_path, clean, name, label)
    assert dense_accuracy(tmp_path / data) == ACCURACY
    assert list(map(len, list_images(tmp_path / data, SILENT).split().parts)) == [24, 96, 24]


def test_other_members_are_passed_over_and_a_damaged_image_is_named(tmp_path, clean):
    others = [("./0.mask.png", b"x"), ("./0.pyd", b"x"), ("./._0.png", b"x"), ("README", b"x")]
    damaged, notes = [("bad.jpg", b"x"), ("bad.cls", b"0")], Notes()
    splits = list_images(
        write_shard(tmp_path / "a.tar", samples(clean / "test") + others + damaged), notes
    ).split()
    assert (sum(map(len, splits.parts)), len(splits.skipped)) == (24, 1)
    assert "a.tar/bad.jpg" in notes.text.replace("\\", "/")


def test_absent_class_keeps_its_index_and_a_name_may_come_twice(tmp_path, clean):
    image = samples(clean / "test")[0]
    members = [member for label in b"03300" for member in (image, ("./0.cls", bytes([label])))]
    listing = list_images(write_shard(tmp_path / "a.tar", members), SILENT)
    assert listing.class_ids == ("0", "1", "2", "3")
    assert "".join(each.class_id for each in listing.examples("train")) == "03300"


def test_shards_without_labels_say_so(tmp_path, clean):
    notes = Notes()
    assert list_images(write_shard(tmp_path / "a.tar", samples(clean / "test", None)), notes).class_ids == ()
    assert "no labels" in notes.text


@pytest.mark.parametrize(
    ("further", "cause"),
    [
        ([("x.png", b"")], r"x\.png has no label"),
        ([("x.png", b""), ("x.cls", b"\x80\x04K\x01.")], r"x\.cls.*holds no label"),
        ([("x.png", b""), ("x.cls", b"-1")], "holds no label"),
        ([("x.png", b""), ("x.json", b'{"label": [1]}')], "holds no label"),
        ([("x.left.png", b""), ("x.right.png", b"")], "in one sample"),
    ],
)
def test_unclear_sample_is_refused(tmp_path, clean, further, cause):
    with pytest.raises(InputError, match=cause):
        list_images(write_shard(tmp_path / "a.tar", samples(clean / "test") + further), SILENT)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("a.tar", lambda whole: whole[:700], "no whole"),
        ("a.tar", lambda whole: whole[: whole.index(b"./5.png")], "breaks off"),
        ("a.tar", lambda whole: whole.replace(b"./5.png", b"./5.pnG"), "breaks off"),
        ("a.tar.gz", gzip.compress, "Decompress it"),
    ],
)
def test_cut_or_compressed_shard_is_refused(tmp_path, clean, name, change, cause):
    whole = write_shard(tmp_path / "whole", samples(clean / "test")).read_bytes()
    (tmp_path / name).write_bytes(change(whole))
    with pytest.raises(InputError, match=rf"{name}.*{cause}"):
        list_images(tmp_path, SILENT)


@pytest.mark.parametrize(
    ("data", "cause"),
    [("", r"extra\.tar names no split"), ("val-{00..02}.tar", r"val-02\.tar, which does not exist")],
)
def test_stray_or_missing_shard_is_named(tmp_path, clean, data, cause):
    write_shard(write_shards(tmp_path, clean) / "extra.tar", [])
    with pytest.raises(InputError, match=cause):
        list_images(tmp_path / data, SILENT)


def test_unpacked_images_go_before_the_archive_beside_them(tmp_path, clean):
    (tmp_path / "train").symlink_to(clean / "val")
    write_shard(tmp_path / "a.tar", samples(clean / "test"))
    assert len(list_images(tmp_path, SILENT).examples("train")) == 96
