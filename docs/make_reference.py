"""Writes reference.md from the parser and from the docstrings of `vitprune.__all__`."""

import argparse
import inspect
import re
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from pathlib import Path

import vitprune
from vitprune.cli import build_parser

PAGE = Path(__file__).with_name("reference.md")
FIELD = re.compile(r"^    (\w+): (.*(?:\n        .*)*)", re.MULTILINE)


def reference() -> str:
    intro = "`make docs` writes this page from the code. The [guide](guide.md) explains what it lists."
    return "\n\n".join(["# Reference", intro, "## Python", *_python(), "## Commands", *_commands()]) + "\n"


def _python() -> Iterator[str]:
    for name in sorted(vitprune.__all__, key=lambda name: (name[0].isupper(), name)):
        value = getattr(vitprune, name)
        text, *sections = re.split(r"\n\n(?:Args|Attributes):\n", inspect.getdoc(value) or "")
        yield f"### `{name}{_parameters(value) if inspect.isfunction(value) else ''}`"
        yield text
        described = dict(FIELD.findall("\n".join(sections)))
        if not is_dataclass(value) and inspect.isclass(value):
            methods = (each for each in vars(value).values() if inspect.isfunction(each) and each.__doc__)
            described = {each.__name__ + _parameters(each): each.__doc__ for each in methods}
        if described:
            yield _table("Name", {f"`{key}`": meaning for key, meaning in described.items()})
        if is_dataclass(value) and {each.name for each in fields(value)} - set(described):
            yield "[Formats](formats.md#resultjson) has its other fields."


def _parameters(function: object) -> str:
    own = inspect.signature(function).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in own if each.name != "self"]
    return re.sub(r"<[\w.]+\.(\w+) object at \w+>", r"\1()", str(inspect.Signature(plain)))


def _commands() -> Iterator[str]:
    (subparsers,) = build_parser()._subparsers._group_actions
    for name, parser in subparsers.choices.items():
        yield f"### `vitprune {name}`"
        yield " ".join(filter(None, (parser.description, parser.epilog)))
        shown = [each for each in parser._actions if each.help != argparse.SUPPRESS and each.dest != "help"]
        yield _table("Argument", {f"`{_usage(each)}`": (each.help or "") % {} for each in shown})


def _usage(action: argparse.Action) -> str:
    value = action.metavar or ("|".join(action.choices) if action.choices else action.dest.upper())
    value = "" if action.nargs == 0 else value + " ..." * (action.nargs == "+")
    return f"{', '.join(action.option_strings)} {value}".strip()


def _table(header: str, rows: dict[str, str]) -> str:
    cells = ([" ".join(cell.split()).replace("|", "\\|") for cell in row] for row in rows.items())
    return "\n".join([f"| {header} | Meaning |", "|---|---|", *(f"| {' | '.join(row)} |" for row in cells)])


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
