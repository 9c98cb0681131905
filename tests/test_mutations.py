"""Seeded property tests: a damaged file is either understood, or refused with one of our own errors."""

import json
import os
import shutil
from contextlib import suppress

import gymnasium
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import vitprune
from tests.helpers import ROOT, write_images
from vitprune import InputError, Plan, Result
from vitprune.core import storage
from vitprune.core.config import Config
from vitprune.core.plan import MERGE_KINDS
from vitprune.core.profile import Profile
from vitprune.core.progress import SILENT
from vitprune.core.storage import read_json, write_json
from vitprune.data.class_maps import read_class_map
from vitprune.data.map_table import read_map_table
from vitprune.data.sources import list_images

RUN = ROOT / "tests" / "fixtures" / "run-v1"
EXAMPLES = int(os.environ.get("VITPRUNE_EXAMPLES", 60))
seeded = settings(
    max_examples=EXAMPLES,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
ODD_VALUES = st.sampled_from([None, True, -1, 0, 3, 0.5, 10**12, 1e308, float("nan"), "", "x", [], [0], {}])
BLOCKS = st.sets(st.integers(0, 200)).map(tuple)


def play(path):
    env = gymnasium.make("ViTPrune-v0", profile=path)
    env.reset(seed=0)
    while not env.step(1)[2]:
        pass


READERS = {
    "plan.json": lambda path: read_json(path, Plan),
    "config.json": lambda path: read_json(path, Config),
    "result.json": lambda path: read_json(path, Result),
    "profile.json": play,
    "model.json": lambda path: vitprune.load(path.parent),
}


def mutate(parent, data):
    key = data.draw(st.sampled_from(list(parent) if isinstance(parent, dict) else range(len(parent))))
    if parent[key] and isinstance(parent[key], dict | list) and data.draw(st.integers(0, 5)):
        mutate(parent[key], data)
    elif data.draw(st.integers(0, 4)):
        parent[key] = data.draw(ODD_VALUES)
    else:
        del parent[key]


@seeded
@given(
    st.builds(
        Plan,
        BLOCKS,
        BLOCKS,
        st.none() | st.integers(1, 4_096),
        st.none() | st.lists(st.integers(0, 500)).map(tuple),
        st.sampled_from([None, *MERGE_KINDS]),
    )
)
def test_any_plan_saves_and_loads_unchanged(tmp_path, plan):
    write_json(tmp_path / "plan.json", plan)
    assert read_json(tmp_path / "plan.json", Plan) == plan


@pytest.mark.parametrize("name", READERS)
@seeded
@given(st.data())
def test_mutated_json_raises_only_our_errors(tmp_path, name, data):
    shutil.copy(RUN / "model.safetensors", tmp_path)
    document = json.loads((RUN / name).read_text())
    mutate(document, data)
    (tmp_path / name).write_text(json.dumps(document))
    with suppress(InputError):
        READERS[name](tmp_path / name)


@pytest.mark.parametrize(
    ("name", "text", "read"),
    [
        (
            "m.csv",
            "path,label,split\n" + "".join(f"{index}.png,{index % 2},val\n" for index in range(6)),
            lambda path: list_images(path, SILENT).split(),
        ),
        ("c.csv", "index,name\n0,owl\n1,ant\n", read_class_map),
        ("c.json", '{"owl": 0, "ant": 1}', read_class_map),
        (
            "t.csv",
            "attention_removed,gelu_removed,accuracy\n1,2,80.5\n",
            lambda path: read_map_table(path, 4),
        ),
    ],
    ids=["manifest", "class table", "class json", "map table"],
)
@seeded
@given(st.data())
def test_mutated_text_raises_only_our_errors(tmp_path, name, text, read, data):
    write_images(tmp_path, 6)
    content = bytearray(text.encode())
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(content)))
        inserted = st.binary(max_size=3) | st.sampled_from(
            [b'"', b",", b"\n", b"\r", b"\0", b"/", b"x" * 300]
        )
        content[start : start + data.draw(st.integers(0, 8))] = data.draw(inserted)
    (tmp_path / name).write_bytes(content)
    with suppress(InputError):
        read(tmp_path / name)


@pytest.mark.parametrize(("kind", "megabytes"), [(Plan, 1), (Profile, 64)])
def test_json_file_past_the_limit_is_refused_unread(kind, megabytes, tmp_path):
    with (tmp_path / "large.json").open("wb") as file:
        file.truncate(storage.MAX_JSON_BYTES + 1)
    with pytest.raises(InputError, match=f"may have {megabytes} MB"):
        read_json(tmp_path / "large.json", kind)


def test_field_that_stands_twice_is_refused(tmp_path):
    (tmp_path / "plan.json").write_text('{"format_version": 1, "gelu": [1], "gelu": [2]}')
    with pytest.raises(InputError, match='"gelu" stands twice'):
        read_json(tmp_path / "plan.json", Plan)
