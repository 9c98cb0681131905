"""Labels that are not one class: the label sets of a multi-label task, and the targets of a regression.

An example keeps its label as text, which is a JSON list where a table gave it.
"""

import ast
import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from vitprune.core.card import TaskName
from vitprune.core.errors import InputError
from vitprune.inputs.tables import tidy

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
        return json.dumps([tidy(each) for each in self.items(text)])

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
        rows = [[tidy(item) for item in self.items(str(each))] for each in labels]
        if all(len(row) == self.size and all(item.lower() in FLAGS for item in row) for row in rows):
            return [torch.tensor([float(FLAGS[item.lower()]) for item in row]) for row in rows]
        index_of = {str(index): index for index in range(self.size)}
        index_of |= {spelling(name): index for index, name in enumerate(self.names)}
        vectors = torch.zeros(len(rows), self.size)
        for vector, row in zip(vectors, rows, strict=True):
            for item in row:
                if spelling(item) not in index_of:
                    raise InputError(
                        f"--data has the label '{item}', which is none of the model's {self.size}: "
                        f"{', '.join(self.names[:5])}, ... Correct it, or name them with --class-map."
                    )
                vector[index_of[spelling(item)]] = 1
        return list(vectors)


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
