"""Reads profiles and latency tables of any format version."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from vitprune.core.profile import LatencyTable, Profile
from vitprune.core.storage import check_version, read_object, validated, version_of
from vitprune.store import profiles_v1

T = TypeVar("T")


def read_profile(path: Path) -> Profile:
    return _read(path, Profile, profiles_v1.migrated_profile)


def read_latency_table(path: Path) -> LatencyTable:
    return _read(path, LatencyTable, profiles_v1.migrated_table)


def _read(path: Path, kind: type[T], from_version_1: Callable[[Path, dict[str, Any]], T]) -> T:
    fields = read_object(path)
    if (version := fields.pop("format_version", None)) == 1:
        return from_version_1(path, fields)
    check_version(path, version, version_of(kind))
    return validated(path, kind, fields)
