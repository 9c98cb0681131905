"""Class maps, and the check that the dense model and the labels agree."""

import copy
import json
import re

import pytest
import torch
from safetensors.torch import save_file

from tests.helpers import randomise
from tests.models.trained import ACCURACY, NAMES, Notes, dense_accuracy, open_evaluator, trained, write_folder
from vitprune import InputError
from vitprune.data.class_maps import read_class_map

NUMBERS_AS_TEXT = sorted(map(str, range(12)))
# torchvision puts capitals first, so only two classes change places.
ONE_CAPITAL = ["Bee", "ant", *NAMES[2:]]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (NUMBERS_AS_TEXT, "sorted as text"),
        (ONE_CAPITAL, "sorted as text"),
        (NAMES[::-1], "its answers suggest"),
    ],
)
def test_wrong_order_stops_the_run_and_the_advice_mends_it(tmp_path, names, cause):
    data = write_folder(tmp_path / "data", names)
    with pytest.raises(InputError, match=cause) as error:
        dense_accuracy(data)
    advised = re.search(r"one name a line: (.*?)\. ", str(error.value))[1]
    (tmp_path / "classes.txt").write_text(advised.replace(", ", "\n"))
    assert dense_accuracy(data, class_map=tmp_path / "classes.txt") == ACCURACY


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_a_new_head_on_published_weights_names_the_checkpoint_flag(tmp_path, has_checkpoint):
    save_file(trained().state_dict(), weights := tmp_path / "mine.safetensors")
    data = write_folder(tmp_path / "data", NAMES[:3])
    open_evaluator(data, notes := Notes(), **{"checkpoint": weights} if has_checkpoint else {})
    assert "is fitted" in notes.text
    assert ("--checkpoint" in notes.text) != has_checkpoint


def test_order_that_the_user_gave_is_not_doubted_far_above_chance(tmp_path):
    data = write_folder(tmp_path / "data", ONE_CAPITAL)
    (tmp_path / "classes.txt").write_text("\n".join(["ant", "Bee", *NAMES[2:]]))
    assert dense_accuracy(data, class_map=tmp_path / "classes.txt") == pytest.approx(100 * 9 / 12)


def test_wrong_normalisation_stops_the_run_and_the_right_one_is_named(clean):
    with pytest.raises(InputError, match=r"near chance.*with --mean 0.5 0.5 0.5 --std 0.5 0.5 0.5\."):
        dense_accuracy(clean, mean=[100], std=[50])


def test_model_that_knows_nothing_is_given_no_false_hope(clean, tmp_path):
    model = randomise(copy.deepcopy(trained()))
    torch.save(
        model.state_dict() | {"patch_embed.proj.weight": 0 * model.patch_embed.proj.weight}, tmp_path / "a.pt"
    )
    with pytest.raises(InputError, match="No other class order"):
        dense_accuracy(clean, checkpoint=tmp_path / "a.pt")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "owl\nfée\n3\n".encode()),
        ("a.names", "owl \r\nfée\r\n3\r\n\r\n".encode("utf-16")),
        ("a.json", json.dumps(["owl", "fée", 3]).encode()),
        ("a.json", json.dumps({"3": 2, "fée": 1, "owl": 0}).encode()),
        ("a.json", json.dumps({"2": "3", "0": "owl", "1": "fée"}).encode("utf-8-sig")),
        ("a.json", json.dumps({"0": ["owl", "Owl"], "1": ["fée", "Fairy"], "2": ["3", "Three"]}).encode()),
        ("a.csv", "Classes\nID;Class name\n2.0;3\n0;owl\n1;fée\n".encode("cp1252")),
    ],
)
def test_class_map_reads_as_people_save_it(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_class_map(tmp_path / name) == ("owl", "fée", "3")


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.txt", "\n".join(NAMES[1:]), "names 11 classes"),
        ("a.txt", "\n".join(["other", *NAMES[1:]]), "'class_a'"),
        ("a.txt", "\n".join([NAMES[1], *NAMES[1:]]), "2 times"),
        ("a.txt", "a\n\nb", "no name for class 1"),
        ("a.json", '{"a": 1, "b": 2}', "no name for class 0"),
        ("a.csv", "name,rank\na,1\nb,0", "column rank"),
        ("a.pkl", "", "pickle"),
    ],
)
def test_class_map_that_does_not_fit_is_refused(clean, tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=cause):
        dense_accuracy(clean, class_map=tmp_path / name)
