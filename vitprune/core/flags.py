"""The declaration of a command-line flag, as a field of the dataclass that receives its value."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

from vitprune.core.errors import InputError


@dataclass(frozen=True)
class Flag:
    """What the command line needs to know of a field, beside its name, its type and its default.

    Attributes:
        text: The flag's line in `--help`, which gets the default appended, if there is one.
        metavar: The name of the value in `--help`.
        least: The least value that is allowed.
        choices: The values on offer, where the field's type does not list them.
        short: Another spelling, such as `-b`.
    """

    text: str
    metavar: str | None = None
    least: float | None = None
    choices: tuple[str, ...] = ()
    short: str | None = None


def option(
    default: Any, text: str, metavar: str | None = None, is_secret: bool = False, **details: Any
) -> Any:
    """Returns a dataclass field that is also a flag. The `details` are the other attributes of `Flag`.

    A field that `is_secret` may hold a password, and is left out of the dataclass's `repr`.
    """
    metadata = {Flag.__name__: Flag(text, metavar, **details)}
    if default == {}:
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, repr=not is_secret, metadata=metadata)


def flags_of(kind: Any) -> dict[str, Flag]:
    """Returns the flags that a dataclass declares, by the names of their fields."""
    return {each.name: each.metadata[Flag.__name__] for each in fields(kind) if each.metadata}


def check_ranges(values: Any) -> None:
    """Refuses a dataclass in which a flag's value is below its least, or is not finite."""
    for name, declared in flags_of(values).items():
        value, least = getattr(values, name), declared.least
        if least is not None and value is not None and not least <= value < math.inf:
            raise InputError(f"{flag(name)} must be {least} or more, not {value}.")


def flag(name: str) -> str:
    """Returns the spelling of a field on the command line."""
    return "--" + name.replace("_", "-")


def split_names(text: str) -> tuple[str, ...]:
    """Splits a list at its commas. Names become lower case, but for a class, which is module:Class."""
    names = (each.strip() if ":" in each else each.strip().lower() for each in text.split(","))
    return tuple(name for name in names if name not in ("", "none"))
