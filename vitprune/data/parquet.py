"""Parquet files, as the Hugging Face Hub stores image data sets.

Parquet reads whole row groups, so the encoded images are copied to a temporary file for random access.
"""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import parquet

from vitprune.core.errors import InputError, first_line
from vitprune.core.progress import Progress
from vitprune.core.scratch import ScratchFolder, writing_scratch
from vitprune.data.checking import ImageFile
from vitprune.data.images import Member
from vitprune.data.labels import NO_LABEL, LabelFormat
from vitprune.data.listing import Listing
from vitprune.data.manifests import columns_for, label_of, note_unread, split_of
from vitprune.data.shards import shard_splits
from vitprune.data.tables import column_names, record_row

ROWS_AT_ONCE = 64
NO_CLASS = (NO_LABEL, str(NO_LABEL))


def list_parquet(
    data: Path, shards: Sequence[Path], label_format: LabelFormat, progress: Progress
) -> Listing:
    scratch, splits = ScratchFolder(), shard_splits(data, shards)
    archive, files, class_names = Path(scratch.name, "images"), [], list[str]()
    with writing_scratch(), archive.open("wb") as copies:
        for shard in progress.track("Reading Parquet files", shards):
            reader = _Reader(shard, label_format)
            class_names = reader.class_names
            if shard == shards[0]:
                note_unread(shard, reader.unread, progress)
            for name, image, split, label in reader.rows(splits[shard]):
                member = None
                if isinstance(image, bytes):
                    member = Member(archive, copies.tell(), len(image), scratch)
                    copies.write(image)
                files.append(ImageFile(f"{shard}/{name}" if member else str(image), split, label, member))
    labelled = [file for file in files if file.class_id is not None]
    if 0 < len(labelled) < len(files):
        progress.note(f"{len(files) - len(labelled)} images of {data} have no label, and are left out.")
    class_ids = {str(file.class_id) for file in labelled}
    if labelled and class_ids <= set(class_names):
        return Listing(data, labelled, class_names, progress, is_ordered=True)
    return Listing(data, labelled or files, class_ids, progress)


class _Reader:
    """One file's columns. `class_names` are those of its `ClassLabel`, in the order of their indices."""

    def __init__(self, path: Path, label_format: LabelFormat) -> None:
        self._path, self._format = path, label_format
        try:
            self._file = parquet.ParquetFile(path)
            schema = self._file.schema_arrow
            features = (
                json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
                .get("info", {})
                .get("features", {})
            )
        except (OSError, ValueError) as error:
            raise self._damaged(error) from error
        images = [field.name for field in schema if _holds_images(field.type)]
        if len(images) != 1:
            raise InputError(
                f"{path} has {len(images)} image columns among {', '.join(schema.names)}. Keep one."
            )
        self._image = images[0]
        columns = {
            name: each for name, each in columns_for(label_format, is_hub=True).items() if name != "path"
        }
        others = [name for name in schema.names if name != self._image]
        self._names = column_names(others, columns, path)
        self.unread = [name for name in others if name not in self._names]
        self._label = next((key for key, name in self._names.items() if name == "label"), "")
        feature = features.get(self._label, {})
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        # Indices are all that tie a label set to a model whose outputs have no names.
        self.class_names = (
            [] if label_format.has_vectors and not label_format.names else feature.get("names", [])
        )

    def rows(self, split: str) -> Iterator[tuple[str, bytes | Path, str, str | None]]:
        """Each image's name, its content or its path, its split and its label."""
        try:
            batches = self._file.iter_batches(ROWS_AT_ONCE, columns=[self._image, *self._names])
            for number, record in enumerate(row for batch in batches for row in batch.to_pylist()):
                image = record[self._image] or b""
                if isinstance(image, dict):
                    image = image["bytes"] or self._path.parent / (image.get("path") or "")
                # The Hub's test splits often hide their labels so.
                label = record.get(self._label, "")
                is_hidden = label is None or (self._format.task != "regression" and label in NO_CLASS)
                if isinstance(label, list) and self._format.task != "regression":
                    record[self._label] = [each for each in label if each not in NO_CLASS]
                if self.class_names and not is_hidden:
                    record[self._label] = self._named(record[self._label])
                row = record_row(f"{self._path}, row {number}", record, self._names)
                yield (
                    f"row {number}",
                    image,
                    split_of(row, split),
                    None if is_hidden else label_of(row, self._format),
                )
        except (OSError, IndexError, pyarrow.ArrowException) as error:
            raise self._damaged(error) from error

    def _named(self, label: Any) -> Any:
        return list(map(self._named, label)) if isinstance(label, list) else self.class_names[label]

    def _damaged(self, error: Exception) -> InputError:
        return InputError(f"{self._path} is no whole Parquet file: {first_line(error)}. Download it again.")


def _holds_images(kind: Any) -> bool:
    if pyarrow.types.is_struct(kind):
        return "bytes" in [field.name for field in kind]
    return pyarrow.types.is_binary(kind) or pyarrow.types.is_large_binary(kind)
