"""The check that the test images can judge the model. It looks at the dense model alone, and chooses nothing.

A model that is already wrong on them has nothing to lose there, and so would meet any limit.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from vitprune.core.errors import InputError
from vitprune.core.intervals import mean_interval
from vitprune.evaluator.label_check import is_near_chance
from vitprune.pruning.batches import first, run_over
from vitprune.pruning.metrics import Reference, Score
from vitprune.workload import Workload

SAMPLE_IMAGES = 48
# To stop a run takes strong evidence.
CONFIDENCE = 0.999
# The share of its validation accuracy below which the dense model is far worse on the test images.
FAR_WORSE = 0.5


def check_test_sample(workload: Workload, selection: Reference) -> None:
    """Stops a run, before its long work, if the first test images already show a mismatch."""
    marks = None
    # A test image that cannot be read is for the final test to name and skip.
    with suppress(InputError):
        outputs, labels = run_over(
            workload.dense, first(workload.test, SAMPLE_IMAGES), workload.pruner.device
        )
        outputs = workload.task.canonical(outputs)
        marks = Reference(outputs, labels, task=workload.task).score(outputs)
    if marks and (fault := mismatch(workload, selection, marks)):
        raise InputError(f"{fault} --skip-accuracy-check goes on regardless.")


def mismatch(workload: Workload, selection: Reference, test: Score) -> str | None:
    """Describes the gap, if the dense model is far worse on test images than on the selection images.

    It may have been trained on selection images that were carved out of `train`, which explains a large gap.
    Only a test near chance counts then.
    """
    expected = replace(selection, metric=None).score(selection.dense_logits)
    if not (expected.has_labels and test.has_labels):
        return None
    if mean_interval(100 * test.correct.astype(np.float64), CONFIDENCE).high >= expected.accuracy:
        return None
    is_lost = test.accuracy <= 0
    if workload.card.task == "classify":
        is_lost = is_near_chance(test.accuracy, selection.dense_logits.shape[1])
    if not (
        is_lost or (workload.splits.holds_out_selection and test.accuracy < FAR_WORSE * expected.accuracy)
    ):
        return None
    scores = f"{test.accuracy:.1f}% on {len(test.correct):,} test images"
    return (
        f"The dense model scores a measured {scores}, and {expected.accuracy:.1f}% on the validation images. "
        "So the test images cannot show what it loses. Check that their labels are right, and that they are "
        "images of the same kind."
    )
