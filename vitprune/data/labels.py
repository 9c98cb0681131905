"""Labels that are not one class: the label sets of a multi-label task, and the targets of a regression.

An example keeps its label as text, which is a JSON list where a table gave it.
"""

import ast
import json
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from vitprune.core.card import TaskName
from vitprune.core.errors import InputError
from vitprune.data.tables import tidy

NO_LABEL = -1
SEPARATORS = ";|,"
FLAGS = {"0": False, "1": True, "false": False, "true": True}


@dataclass(frozen=True)
class LabelFormat:
    """The task, with the number of the model's outputs and their names, as far as they are known."""

    task: TaskName = "classify"
    size: int = 0
    names: tuple[str, ...] = ()

    @property
    def has_vectors(self) -> bool:
        return self.task in ("multi-label", "regression")

    def items(self, text: str) -> list[str]:
        """The labels or numbers in a cell: a list in brackets, or items between separators."""
        text = text.strip()
        if text in self.names:
            return [text]
        # One number in parentheses is an accountant's negative, and no list.
        if re.fullmatch(r"\[.*\]|\(.*,.*\)", text, re.DOTALL):
            with suppress(ValueError, SyntaxError, TypeError):
                return [str(each) for each in ast.literal_eval(text)]
            # NumPy prints an array without commas, and a whole number with a bare point.
            text = re.sub(r"(?<=\d)\.(?!\d)", "", text[1:-1])
        elif self.task == "regression" and self.size <= 1:
            return [text]
        separator = next((each for each in SEPARATORS if each in text), None)
        # Spaces separate only what is not one name.
        if separator or all(word in self.names or _is_number(word) for word in text.split()):
            return [item.strip() for item in text.split(separator) if item.strip()]
        return [text]

    def from_cell(self, text: str, place: str) -> str:
        if self.task == "regression":
            return self.from_columns(self.items(text), place)
        return json.dumps(self.items(text))

    def from_columns(self, cells: Sequence[str], place: str) -> str:
        """The label that a cell for each output gives."""
        if self.task == "regression":
            if len(cells) != (self.size or len(cells)):
                raise InputError(f"{place} has {len(cells)} targets, and the model {self.size} outputs.")
            return json.dumps([_number(cell, place) for cell in cells])
        flags = [FLAGS.get(tidy(cell).lower()) for cell in cells]
        if None in flags:
            raise InputError(f"{place}: a label's column holds 0 or 1, not '{cells[flags.index(None)]}'.")
        return json.dumps([name for name, flag in zip(self.names, flags, strict=True) if flag])

    def encode(self, labels: Sequence[str | None]) -> list[int] | list[Tensor]:
        """Each example's class index or its vector; `NO_LABEL` without either."""
        if not self.has_vectors:
            index_of: dict[str | None, int] = {name: index for index, name in enumerate(self.names)}
            return [index_of.get(label, NO_LABEL) for label in labels]
        if None in labels:
            return [NO_LABEL] * len(labels)
        if self.task == "regression":
            return [torch.tensor(json.loads(self.from_cell(str(each), "--data"))) for each in labels]
        rows = [self.items(str(each)) for each in labels]
        flags = [[FLAGS.get(tidy(item).lower()) for item in row] for row in rows]
        if all(len(row) == self.size and None not in row for row in flags):
            return [torch.tensor(row, dtype=torch.float32) for row in flags]
        by_spelling = {str(index): index for index in range(self.size)}
        by_spelling |= {spelling(name): index for index, name in enumerate(self.names)}
        vectors = torch.zeros(len(rows), self.size)
        for vector, row in zip(vectors, rows, strict=True):
            for item in row:
                if (
                    index := self.names.index(item) if item in self.names else by_spelling.get(spelling(item))
                ) is None:
                    raise InputError(
                        f"--data has the label '{item}', which is none of the model's {self.size}: "
                        f"{', '.join(self.names[:5])}, ... Correct it, or name them with --class-map."
                    )
                vector[index] = 1
        return list(vectors)


def paired(data_ids: Iterable[str], names: Sequence[str]) -> dict[str, str]:
    """Returns the name for each of the data's classes: the same one, or the only one spelled alike."""
    data_ids, known = list(data_ids), set(names)
    pairs = {name: name for name in data_ids if name in known}
    alike = defaultdict(list)
    for name in known - pairs.keys():
        alike[spelling(name)].append(name)
    for name in data_ids:
        if name not in known and len(alike[spelling(name)]) == 1:
            pairs[name] = alike[spelling(name)].pop()
    return pairs


def check_one_spelling(labels: Iterable[str], names: Collection[str], source: object) -> None:
    """Refuses two labels that are one class typed twice, unless the model's `names` tell them apart.

    Single letters that differ in case may well be two classes.
    """
    first_with: dict[str, str] = {}
    for label in sorted(labels):
        key = tidy(label).rstrip(".") or label
        other = first_with.setdefault(key.lower() if len(key) > 1 else key, label)
        if other != label and not (other in names and label in names):
            raise InputError(
                f"{source} has the labels {other!r} and {label!r}. Spell each class one way, or name both "
                "with --class-map if they are two classes."
            )


def has_control_characters(label: str) -> bool:
    return any(unicodedata.category(character) == "Cc" for character in tidy(label))


def spelling(name: str) -> str:
    """A class's name, without the differences in case and spacing that folder names bring."""
    return tidy(name).casefold().replace("_", " ").replace("-", " ")


def _is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False


def _number(text: str, place: str) -> float:
    if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):
        raise InputError(
            f"{place}: the comma in {text} may mark decimals or thousands. Write a point, or none."
        )
    if not _is_number(number := text.replace(",", ".").replace("\N{MINUS SIGN}", "-")):
        raise InputError(f"{place}: a regression's target is a plain number, not '{text}'.")
    return float(number)
