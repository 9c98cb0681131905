import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vitprune import InputError, Plan, Target
from vitprune.core.config import Config
from vitprune.core.storage import atomic_path, read_json, write_json

blocks = st.sets(st.integers(0, 11)).map(tuple)


@given(blocks, blocks)
@settings(derandomize=True, deadline=None)
def test_any_plan_survives_a_mask_and_a_file(tmp_path_factory, attention, gelu):
    plan, path = Plan(attention, gelu), tmp_path_factory.getbasetemp() / "plan.json"
    write_json(path, plan)
    assert read_json(path, Plan) == Plan.from_mask(plan.mask(12)) == plan


def test_plan_file_has_the_documented_form(tmp_path):
    write_json(tmp_path / "plan.json", Plan(attention=(7, 3), gelu=(2, 8)))
    stored = json.loads((tmp_path / "plan.json").read_text())
    assert stored == {"format_version": 1, "attention": [3, 7], "gelu": [2, 8]}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format_version": 1, "gelus": [1]}', '"gelus" is an unknown field'),
        ('{"format_version": 1, "gelu": [1.5]}', "gelu.0"),
        ('{"format_version": 1, "gelu": [true]}', "gelu.0"),
        ('{"format_version": 1, "gelu": [1, 1]}', "each block once"),
        ('{"format_version": 1, "attention": [-1]}', "counting from 0"),
        ('{"format_version": 99}', "newer vitprune"),
        ('{"gelu": [1]}', "format_version"),
        ("[1, 2]", "JSON object"),
        ("{", "not valid JSON"),
    ],
)
def test_bad_plan_file_is_refused_by_name(tmp_path, text, cause):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(InputError, match=rf"bad\.json.*{cause}"):
        read_json(tmp_path / "bad.json", Plan)


def test_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "result.json"
    path.write_text("old")
    with pytest.raises(RuntimeError), atomic_path(path) as scratch:
        scratch.write_text("half")
        raise RuntimeError
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("result.json", "old")]


@pytest.mark.parametrize(
    ("field", "value"),
    [("speedup", 0.5), ("speedup", math.nan), ("max_drop", -1), ("budget", 1.5), ("max_size_mb", 0)],
)
def test_senseless_target_names_its_flag(field, value):
    with pytest.raises(InputError, match="--" + field.replace("_", "-")):
        Target(**{field: value})


def test_default_speedup_applies_only_where_nothing_else_is_asked(tmp_path):
    assert Config().target == Target(speedup=1.5)
    assert Config(budget=0).target == Target(budget=0)
    assert Config(plan=tmp_path / "plan.json").target == Target()
