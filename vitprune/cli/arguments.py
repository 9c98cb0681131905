"""Turns the flags that a dataclass declares into arguments of a parser."""

import argparse
import ast
import re
from collections.abc import Iterable
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from vitprune.core.config import Config
from vitprune.core.flags import flag, flags_of, split_names
from vitprune.runtimes import RUNTIMES


def add_fields(parser: Any, kind: Any, names: Iterable[str] = (), **changes: dict[str, Any]) -> None:
    """Adds a dataclass's flags to a parser or to a group of one: those with these `names`, or else all.

    Each of the `changes` has the name of a field, and replaces arguments of its `add_argument`.
    """
    flags = flags_of(kind)
    for name in names or flags:
        declared, field = flags[name], kind.__dataclass_fields__[name]
        options = _parsing(field.type) | {"help": declared.text}
        if (default := getattr(kind, name, None)) is not None and default is not False:
            separator = " " if "nargs" in options else ","
            shown = separator.join(map(str, default)) if isinstance(default, tuple) else default
            options["help"] += f" (default: {shown})"
        stated = {"metavar": declared.metavar, "choices": declared.choices}
        options |= {key: value for key, value in stated.items() if value} | changes.get(name, {})
        parser.add_argument(*filter(None, (declared.short, flag(name))), **options)


def fields_from(first: str, last: str) -> list[str]:
    """Returns the names of a run's flags from one to another, in the order of `Config`."""
    names = list(flags_of(Config))
    return names[names.index(first) : names.index(last) + 1]


INPUTS, DEPLOYMENT = fields_from("model", "skip_accuracy_check"), fields_from("device", "num_threads")


def add_deployment(parser: argparse.ArgumentParser, *more_runtimes: str, **changes: dict[str, Any]) -> None:
    """Adds the flags that say where and how a model is timed."""
    changes["runtime"] = changes.get("runtime", {}) | {"choices": (*RUNTIMES, *more_runtimes)}
    add_fields(parser.add_argument_group("Deployment"), Config, DEPLOYMENT, **changes)


def _parsing(annotation: Any) -> dict[str, Any]:
    """Returns the arguments of `add_argument` that read a value of this type."""
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    kind, *others = (each for each in members if each is not NoneType)
    if get_origin(kind) is Literal:
        return {"choices": [choice for each in (kind, *others) for choice in get_args(each)]}
    if get_origin(kind) is dict:
        return {"nargs": "+", "action": _Pairs, "metavar": "K=V"}
    if kind == tuple[str, ...]:
        return {"type": split_names, "metavar": "A,B"}
    if get_origin(kind) is tuple:
        return _parsing(get_args(kind)[0]) | {"nargs": "+"}
    if kind in (int, float):
        return {"type": kind, "metavar": "N"}
    return {"action": "store_true"} if kind is bool else {"type": kind}


class _Pairs(argparse.Action):
    """Reads `key=value` as in timm, or `key:value` as in RL Baselines3 Zoo. No value is run as code."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: Any = None,
    ) -> None:
        pairs = vars(namespace).setdefault(self.dest, {})
        for pair in values:
            if not (parts := re.fullmatch(r"(\w+)[=:](.*)", pair)):
                parser.error(f"{option_string} takes key=value, not {pair}")
            key, text = parts.groups()
            try:
                pairs[key] = ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
            except (ValueError, SyntaxError):
                pairs[key] = text
