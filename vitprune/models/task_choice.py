"""The task of a model whose configuration states none."""

import re

from vitprune.core.card import TaskName
from vitprune.core.errors import InputError
from vitprune.data.splits import Splits

LABEL_SET = re.compile(r"\[.*\]|.*[;|].*")
FRACTION = re.compile(r"-?\d*[.,]\d+")


def infer_task(head_size: int, has_projection: bool, splits: Splits) -> TaskName:
    """Classification, unless the head is a projection. Where the outputs may mean something else, it asks."""
    classes = splits.class_ids
    if has_projection and not classes:
        return "embeddings"
    if head_size == 1 and len(classes) != 2:
        raise InputError(
            f"The model has one output, and --data has {len(classes) or 'no'} distinct labels. Give --task "
            "regression if the output is a number, or --task classify if it is the logit of two classes."
        )
    if head_size and len(classes) != max(head_size, 2):
        for pattern, task, kind in (
            (LABEL_SET, "multi-label", "a set"),
            (FRACTION, "regression", "a number"),
        ):
            if label := next(filter(pattern.fullmatch, classes), None):
                raise InputError(
                    f"--data has the label '{label}', which looks like {kind}. "
                    f"Give --task {task}, or --task classify if it is a class."
                )
    return "classify"
