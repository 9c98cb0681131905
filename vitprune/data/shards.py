"""WebDataset shards: tar files in which the members that share a name, up to its first dot, are one sample.

Only headers and labels are read here. An image is later read from its offset, and nothing is unpacked.
"""

import json
import re
import sys
import tarfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from vitprune.core.errors import InputError, first_line
from vitprune.core.limits import MAX_JSON_BYTES
from vitprune.core.progress import Progress
from vitprune.core.text import storable
from vitprune.data.checking import ImageFile
from vitprune.data.folders import HIDDEN, LISTED_EXTENSIONS, files_under
from vitprune.data.images import Member
from vitprune.data.labels import has_control_characters
from vitprune.data.listing import Listing, split_names

# The compressed ones are found only to be refused by name.
SHARD_EXTENSIONS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
# Greater numbers are identifiers, and no indices of a head's outputs.
CLASS_INDEX = re.compile(r"0|[1-9][0-9]{0,4}")
BRACES = re.compile(r"\{(?:([0-9]+)\.\.([0-9]+)|([^{}]*,[^{}]*))\}")

# A sample's members, by all that follows the first dot.
Sample = dict[str, tarfile.TarInfo]


def find_shards(data: Path, extensions: tuple[str, ...] = SHARD_EXTENSIONS) -> list[Path]:
    """Those in a folder, the one named, or those of a pattern such as `train-{00..15}.tar`."""
    if data.is_dir():
        return list(map(Path, files_under(data, extensions)))
    if not data.name.lower().endswith(extensions):
        return []
    shards = []
    for shard in [data] if data.exists() else map(Path, _expanded(str(data))):
        if not shard.is_file():
            raise InputError(f"--data names the shard {shard}, which does not exist. Check the path.")
        shards.append(shard)
    return sorted(set(shards))


def list_shards(data: Path, shards: Sequence[Path], progress: Progress) -> Listing:
    splits = shard_splits(data, shards)
    files = [
        file for shard in progress.track("Listing shards", shards) for file in _files(shard, splits[shard])
    ]
    if not files:
        raise InputError(f"The shards of --data {data} hold no images. Give ones with members like 0001.jpg.")
    unlabelled = [file.path for file in files if file.class_id is None]
    if 0 < len(unlabelled) < len(files):
        raise InputError(
            f"{storable(unlabelled[0])} has no label ({len(unlabelled)} such images in all). "
            "Give every sample a .cls member, or none."
        )
    if unlabelled:
        progress.note(
            f"No sample of {data} has a .cls member or a label in its .json, so the images have no labels. "
            "If this is an archive of class folders, unpack it."
        )
    class_ids = {file.class_id for file in files if file.class_id is not None}
    if class_ids and all(map(CLASS_INDEX.fullmatch, class_ids)):
        # An absent class keeps its place, or every class after it would shift against the model's outputs.
        class_ids = set(map(str, range(max(map(int, class_ids)) + 1)))
    return Listing(data, files, class_ids, progress)


def _expanded(pattern: str) -> Iterator[str]:
    if not (braces := BRACES.search(pattern)):
        yield pattern
        return
    first, last, listed = braces.groups()
    if not listed and int(first) > int(last):
        raise InputError(f"--data counts down in {braces[0]}. Write {{{last}..{first}}}.")
    numbers = () if listed else (str(number).zfill(len(first)) for number in range(int(first), int(last) + 1))
    for choice in listed.split(",") if listed else numbers:
        yield from _expanded(pattern[: braces.start()] + choice + pattern[braces.end() :])


def shard_splits(data: Path, shards: Sequence[Path]) -> dict[Path, str]:
    """By the last word for a split in the part of the path that lies within `data`, or in its pattern."""
    root = next(folder for folder in (data, *data.parents) if folder.is_dir())
    words = {shard: re.findall("[a-z]+", str(shard.relative_to(root)).lower()) for shard in shards}
    names = split_names(word for each in words.values() for word in each)
    splits = {
        shard: next((names[word] for word in each[::-1] if word in names), "")
        for shard, each in words.items()
    }
    if any(splits.values()) and not all(splits.values()):
        raise InputError(
            f"The shard {min(splits, key=splits.__getitem__)} names no split, though others do. "
            "Put train, val or test in its name, or move it away."
        )
    return {shard: split or "train" for shard, split in splits.items()}


def _files(shard: Path, split: str) -> list[ImageFile]:
    try:
        with shard.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as archive:
            samples = _samples(archive)
            # tarfile takes a cut or damaged header for the end.
            file.seek(archive.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it breaks off")
            return [
                ImageFile(
                    f"{shard}/{image.name}",
                    split,
                    _label(archive, sample, shard),
                    Member(shard, image.offset_data, image.size),
                )
                for sample in samples
                if (image := _image(sample, shard))
            ]
    except (OSError, tarfile.TarError) as error:
        if shard.suffix.lower() != ".tar":
            raise InputError(
                f"The shard {shard} is compressed, so its images cannot be read out of order. "
                "Decompress it to a .tar file."
            ) from error
        raise InputError(
            f"The shard {shard} is no whole, uncompressed tar file: {first_line(error)}. Copy it again."
        ) from error


def _samples(archive: tarfile.TarFile) -> list[Sample]:
    samples: dict[tuple[str, str], list[Sample]] = defaultdict(lambda: [{}])
    for member in archive:
        folder, _, name = member.name.rpartition("/")
        if member.isfile() and not name.startswith(HIDDEN):
            key, _, extension = name.partition(".")
            same_key = samples[folder, key]
            # Shards that were joined may use a name twice.
            if extension.lower() in same_key[-1]:
                same_key.append({})
            same_key[-1][extension.lower()] = member
    return [sample for same_key in samples.values() for sample in same_key]


def _image(sample: Sample, shard: Path) -> tarfile.TarInfo | None:
    """`1.jpg` goes before `1.mask.png`."""
    kinds = [kind for kind in sample if f".{kind}".endswith(LISTED_EXTENSIONS)]
    images = [sample[kind] for kind in [kind for kind in kinds if "." not in kind] or kinds]
    if len(images) > 1:
        raise InputError(
            f"The shard {shard} has the images {storable(images[0].name)} and {storable(images[1].name)} "
            "in one sample. Give each a name of its own before the first dot."
        )
    return images[0] if images else None


def _label(archive: tarfile.TarFile, sample: Sample, shard: Path) -> str | None:
    if not (member := sample.get("cls") or sample.get("json")):
        return None
    content = archive.extractfile(member)
    assert content is not None
    try:
        label: Any = content.read(MAX_JSON_BYTES).decode("utf-8-sig")
        if "cls" not in sample:
            fields = json.loads(label)
            if not isinstance(fields, dict) or (label := fields.get("label")) is None:
                return None
    except (ValueError, RecursionError):
        label = ""
    text = str(label).strip() if type(label) in (str, int) else ""
    if not text or has_control_characters(text) or "\n" in text or re.fullmatch("-[0-9]+", text):
        raise InputError(
            f"{storable(member.name)} in the shard {shard} holds no label. "
            "Write a class name or an index from 0 there, as text."
        )
    return sys.intern(text)
