"""Versioned JSON files, and writes that appear whole or not at all."""

import json
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from vitprune.core.errors import InputError, VitpruneError, first_line
from vitprune.core.limits import MAX_JSON_BYTES, MAX_JSON_VALUES, MAX_PLAN_BYTES, read_limited
from vitprune.core.plan import Plan
from vitprune.core.scratch import utf8_path
from vitprune.core.text import UNPRINTABLE, storable

# The version of every stored format whose dataclass states no `format_version` of its own.
FORMAT_VERSION = 1
SCRATCH_PREFIX = ".writing-"

T = TypeVar("T")

# Building a schema takes far longer than using it, and every journal key is a plan's JSON.
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """A scratch path that is renamed to `path` when the block ends without an error."""
    try:
        with TemporaryDirectory(dir=path.parent, prefix=SCRATCH_PREFIX) as folder:
            with utf8_path(Path(folder, path.name)) as scratch:
                yield scratch
            # A very large ONNX model brings a second file, which must be there first.
            for written in sorted(Path(folder).iterdir(), key=lambda file: file.name == path.name):
                written.replace(path.with_name(written.name))
    except OSError as error:
        raise write_failure(path, error) from error


@contextmanager
def staged_folder(out: Path) -> Iterator[Path]:
    """A scratch folder, whose files move into `out` when the block ends without an error.

    Whatever others have put into `out` by then is left as it is.
    """
    real = out.resolve()
    nearest = next(folder for folder in (real, *real.parents) if folder.exists())
    try:
        with TemporaryDirectory(dir=nearest, prefix=SCRATCH_PREFIX) as folder:
            yield Path(folder)
            written = sorted(Path(folder).iterdir())
            if taken := [each.name for each in written if os.path.lexists(real / each.name)]:
                raise InputError(f"--out {out} has got a {taken[0]} in the meantime. Choose a new folder.")
            real.mkdir(parents=True, exist_ok=True)
            for each in written:
                each.rename(real / each.name)
    except OSError as error:
        raise write_failure(out, error) from error


def write_failure(path: object, error: OSError) -> VitpruneError:
    return VitpruneError(
        f"Cannot write {path}: {error.strerror or error}. Free some space, or choose another --out. "
        "A run continues with --resume."
    )


def as_fields(value: Any) -> dict[str, Any]:
    return _as_json(_adapter(type(value)).dump_python(value, exclude_none=True))


def _as_json(value: Any) -> Any:
    """pydantic's own conversion fails on a path with bytes that are no UTF-8. Here they are spelled out."""
    if isinstance(value, dict):
        return {key: _as_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    return (
        storable(str(value))
        if isinstance(value, str | Path)
        else to_jsonable_python(value, inf_nan_mode="null")
    )


def to_json(value: Any) -> str:
    """A dataclass as a versioned JSON document."""
    fields = {"format_version": version_of(value), **as_fields(value)}
    text = json.dumps(fields, indent=1, ensure_ascii=False)
    # JSON itself escapes only the first 32 control characters.
    lines = (UNPRINTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", line) for line in text.split("\n"))
    return "\n".join(lines) + "\n"


def write_json(path: Path, value: Any) -> None:
    with atomic_path(path) as scratch:
        scratch.write_text(to_json(value), encoding="utf-8")


def read_document(path: Path, most_bytes: int = MAX_JSON_BYTES) -> Any:
    """Any JSON file."""
    raw = read_limited(path, most_bytes)
    if raw.count(b",") > MAX_JSON_VALUES:
        raise InputError(f"{path} has over {MAX_JSON_VALUES:,} values. Check that it is the right file.")
    try:
        return json.loads(raw, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {first_line(error)}.") from error


def read_object(path: Path, most_bytes: int = MAX_JSON_BYTES) -> dict[str, Any]:
    fields = read_document(path, most_bytes)
    if not isinstance(fields, dict):
        raise InputError(f"{path} must hold a JSON object, between braces.")
    return fields


def read_json(path: Path, kind: type[T], retired: Collection[str] = ()) -> T:
    """Returns the dataclass that `write_json` stored. A wrong type is an error, as is an unknown field.

    The `retired` fields, which an earlier release stored, are passed over.
    """
    fields = read_object(path, MAX_PLAN_BYTES if kind is Plan else MAX_JSON_BYTES)
    check_version(path, fields.pop("format_version", None), version_of(kind))
    return validated(path, kind, {name: each for name, each in fields.items() if name not in retired})


def validated(path: Path, kind: type[T], fields: dict[str, Any]) -> T:
    """Returns a dataclass from the fields of a file."""
    try:
        return _adapter(kind).validate_json(json.dumps(fields), strict=True, extra="forbid")
    except ValidationError as error:
        raise InputError(f"{path} is not a valid {kind.__name__}: {_first_fault(error)}.") from None


def version_of(kind: object) -> int:
    return getattr(kind, "format_version", FORMAT_VERSION)


def coerce(kind: type[T], fields: dict[str, Any]) -> T:
    """A dataclass from a caller's keyword arguments, with strings for paths and lists for tuples allowed."""
    try:
        return _adapter(kind).validate_python(fields, extra="forbid")
    except ValidationError as error:
        raise InputError(f"{_first_fault(error)}.") from None


def check_version(path: Path, version: object, current: int = FORMAT_VERSION) -> None:
    if type(version) is int and version > current:
        raise InputError(f"{path} has format version {version}, from a newer vitprune. Upgrade to open it.")
    if version != current:
        raise InputError(f'{path} needs the field "format_version": {current}.')


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Python's reader would keep the last value, and drop the other without a word."""
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if fields.setdefault(name, value) is not value and fields[name] != value:
            raise ValueError(f'"{name}" stands twice')
    return fields


def _first_fault(error: ValidationError) -> str:
    fault = error.errors()[0]
    field = ".".join(map(str, fault["loc"]))
    if fault["type"] in ("unexpected_keyword_argument", "extra_forbidden"):
        return f'"{field}" is an unknown field'
    message = fault["msg"].removeprefix("Value error, ").rstrip(".")
    return f"{field}: {message}" if field else message
