"""A label is the user's string, in every reader."""

import csv
import io
import json
import random
import tarfile
import unicodedata

import pyarrow
import pytest
from PIL import Image
from pyarrow import parquet

from tests.helpers import tiny_vit
from tests.models.trained import ACCURACY, dense_accuracy, write_folder
from vitprune import InputError
from vitprune.core.config import Config
from vitprune.core.progress import SILENT
from vitprune.data.sources import list_images
from vitprune.loading.load import load
from vitprune.workload import Objects

# Each is changed by a normalisation, a number format or a CSV reader.
PIECES = [
    *(
        "1,000",
        "1.000",
        "2.0",
        "007",
        "1e+03",
        "m\xb2",
        "\xb5m",
        "\xbd",
        "\u2161",
        "\ufb01",
        "\uff21",
        "\u212b",
    ),
    *(
        "\u0e19\u0e49\u0e33",
        "e\u0301",
        "a\xa0b",
        "a  b",
        "\u0645\u06cc\u200c\u0634",
        "\U0001f408",
        '"',
        ";",
        "x",
    ),
]


def random_names(seed, count=4):
    rng, names = random.Random(seed), {}
    while len(names) < count:
        name = "".join(rng.choices(PIECES, k=rng.choice([1, 1, 2, 3])))
        names.setdefault(unicodedata.normalize("NFKC", name).lower(), name)
    return list(names.values())


def png(index):
    Image.new("RGB", (8, 8), (9 * index, 255 - 7 * index, 0)).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def as_files(root, labels):
    for index in range(len(labels)):
        (root / f"{index}.png").write_bytes(png(index))
    return [{"file_name": f"{index}.png", "label": label} for index, label in enumerate(labels)]


def as_folders(root, labels):
    for index, label in enumerate(labels):
        (root / label).mkdir(exist_ok=True)
        (root / label / f"{index}.png").write_bytes(png(index))
    return root


def as_csv(root, labels, name="images.csv"):
    with (root / name).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, ["file_name", "label"])
        writer.writeheader(), writer.writerows(as_files(root, labels))
    return root / name


def as_metadata(root, labels):
    return as_csv(root, labels, "metadata.csv").parent


def as_json_lines(root, labels):
    (root / "a.jsonl").write_text("\n".join(map(json.dumps, as_files(root, labels))))
    return root / "a.jsonl"


def as_parquet(root, labels, names=None):
    table = pyarrow.table({"image": list(map(png, range(len(labels)))), "label": labels})
    features = {"info": {"features": {"label": {"names": names}}}}
    parquet.write_table(
        table.replace_schema_metadata(names and {"huggingface": json.dumps(features)}), root / "a.parquet"
    )
    return root / "a.parquet"


def as_class_label(root, labels):
    names = list(dict.fromkeys(labels))
    return as_parquet(root, list(map(names.index, labels)), names)


def as_shard(root, labels):
    with tarfile.open(root / "a.tar", "w") as archive:
        for index, label in enumerate(labels):
            for name, content in ((f"{index}.png", png(index)), (f"{index}.cls", label.encode())):
                (member := tarfile.TarInfo(name)).size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return root / "a.tar"


class Pictures(list):
    def __init__(self, labels):
        self.classes = list(dict.fromkeys(labels))
        super().__init__(
            (Image.open(io.BytesIO(png(index))), self.classes.index(each))
            for index, each in enumerate(labels)
        )


def workload_of(data, classes, dataset=None, **options):
    return load(
        Config(data=data, in_memory_model=True, **options),
        given=Objects(tiny_vit(depth=1, num_classes=classes), dataset),
    )


@pytest.mark.parametrize(
    "write", [as_folders, as_csv, as_metadata, as_json_lines, as_parquet, as_class_label, as_shard, None]
)
@pytest.mark.slow
def test_every_reader_delivers_the_strings_that_it_was_given(write, tmp_path):
    for seed in range(8):
        names, root = random_names(seed), tmp_path / str(seed)
        root.mkdir()
        workload = workload_of(write and write(root, names * 5), 4, None if write else Pictures(names * 5))
        assert sorted(workload.card.labels) == sorted(names) and not workload.needs_head


@pytest.mark.parametrize("suffix", [".txt", ".json", ".csv"])
def test_every_class_map_delivers_its_strings_in_its_order(suffix, tmp_path):
    for seed in range(8):
        names, root = random_names(seed), tmp_path / str(seed)
        root.mkdir()
        csv.writer(rows := io.StringIO()).writerows([["name"], *zip(names)])
        text = {".txt": "\n".join(names), ".json": json.dumps(names), ".csv": rows.getvalue()}[suffix]
        (path := root / f"classes{suffix}").write_text(text, encoding="utf-8", newline="")
        assert list(workload_of(as_csv(root, names * 5), 4, class_map=path).card.labels) == names


def test_a_thousand_is_not_one(tmp_path):
    assert list_images(as_csv(tmp_path, ["1", "1,000", "1.000"] * 2), SILENT).class_ids == (
        "1",
        "1,000",
        "1.000",
    )


@pytest.mark.parametrize("write", [as_csv, as_folders, as_parquet])
@pytest.mark.parametrize(
    "pair", [("m2", "m\xb2"), ("1", "1.0"), ("a b", "a\xa0b"), ("Cat", "cat")], ids=ascii
)
def test_two_spellings_of_one_class_get_a_message_unless_a_class_map_names_both(write, pair, tmp_path):
    (tmp_path / "data").mkdir()
    data = write(tmp_path / "data", list(pair) * 5)
    with pytest.raises(InputError, match="Spell each class one way"):
        workload_of(data, 2)
    (tmp_path / "map.json").write_text(json.dumps(pair))
    assert workload_of(data, 2, class_map=tmp_path / "map.json").card.class_ids == pair


def test_digits_keep_the_order_that_the_data_states(tmp_path):
    names = sorted(map(str, range(12)))
    assert list(workload_of(None, 12, Pictures(names * 2)).card.labels) == names
    assert list(workload_of(as_class_label(tmp_path, names * 2), 12).card.labels) == names


@pytest.mark.parametrize("kind", [int, float, str])
def test_minus_one_is_no_class_in_any_parquet_column(kind, tmp_path):
    workload = workload_of(as_parquet(tmp_path, list(map(kind, [0, 1, -1] * 6))), 2)
    assert (workload.card.labels, sum(map(len, workload.splits.parts))) == (("0", "1"), 12)


@pytest.mark.parametrize(
    "splits", [("Training", "dev", "Testing"), ("train", "validation", "eval"), ("train", "eval", "test")]
)
def test_the_split_names_of_the_datasets_library_are_splits(splits, tmp_path):
    assert dense_accuracy(write_folder(tmp_path, splits=splits)) == ACCURACY
