"""Tries the usual alternatives to an assumed preprocessing, on a small sample of the selection images."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np
from timm import data
from torch import Tensor

from vitprune.core.card import CROP_MODES, ModelCard, Preprocessing
from vitprune.core.intervals import drop_interval
from vitprune.data.images import ImageSet
from vitprune.models.timm_models import per_channel
from vitprune.pruning.batches import run_over
from vitprune.pruning.metrics import Reference
from vitprune.workload import Workload

NORMALISATIONS = (
    (data.IMAGENET_DEFAULT_MEAN, data.IMAGENET_DEFAULT_STD),
    (data.IMAGENET_INCEPTION_MEAN, data.IMAGENET_INCEPTION_STD),
    (data.OPENAI_CLIP_MEAN, data.OPENAI_CLIP_STD),
    ((0, 0, 0), (1, 1, 1)),
)
SAMPLE_IMAGES = 128
# Every choice runs on the sample's worst images, and only the best few on all of it.
WORST_IMAGES, FINALISTS = 12, 3
CONFIDENCE = 0.99


def promising_choices(
    workload: Workload, selection: Reference, tries_all: bool
) -> Iterator[tuple[str, Tensor]]:
    """Yields the flags of each choice that may beat the present one, and the dense outputs on the sample.

    Args:
        tries_all: Whether the model is known to fail. What the user gave is then in doubt too, and each
            normalisation is yielded, since a wrong class order would hide the right one.
    """
    card, images = workload.card, workload.selection
    if not (isinstance(card, ModelCard) and isinstance(images, ImageSet)) or card.own_transform:
        return
    sample = replace(selection.first(SAMPLE_IMAGES), metric=None)
    marks = sample.score(sample.dense_logits).correct
    if not tries_all and drop_interval(np.ones_like(marks), marks, CONFIDENCE).low <= 0:
        # Not even a choice that is always right could be shown to be better.
        return

    def outputs(choice: Preprocessing, places: np.ndarray) -> Tensor:
        chosen = images.using(choice).only(places.tolist())
        return workload.task.canonical(run_over(workload.dense, chosen, workload.pruner.device)[0])

    worst = np.argsort(marks, kind="stable")[:WORST_IMAGES]
    hardest = replace(sample, dense_logits=sample.dense_logits[worst], labels=sample.labels[worst])

    def rank(flags: str) -> tuple[float, int, bool, float]:
        """Prefers more hits, then fewer changes, and then more confidence.

        CLIP's normalisation is so near ImageNet's that it must win by hits.
        """
        found = outputs(choices[flags], worst)
        return (
            -hardest.score(found).accuracy,
            flags.count("--"),
            choices[flags].mean == data.OPENAI_CLIP_MEAN,
            float(workload.task.loss(found, hardest.labels)),
        )

    choices = dict(
        _choices(card.preprocessing, workload.assumed | ({"normalisation"} if tries_all else set()))
    )
    finalists = sorted(choices, key=rank)[:FINALISTS]
    if tries_all:
        finalists += [flags for flags in choices if flags.startswith("--mean") and flags.count("--") == 2]
    for flags in dict.fromkeys(finalists):
        yield flags, outputs(choices[flags], np.arange(len(marks)))


def _choices(own: Preprocessing, assumed: frozenset[str]) -> Iterator[tuple[str, Preprocessing]]:
    """Yields each combination of the usual values of the assumed parts, but for the present one."""
    channels = own.input_size[0]
    parts: dict[str, dict[str, dict]] = {"normalisation": {}, "resize": {}, "colours": {}}
    for mean, std in ((per_channel(each, channels) for each in pair) for pair in NORMALISATIONS):
        if not np.allclose([mean, std], [own.mean, own.std], atol=1e-3):
            flags = f"--mean {_spaced(mean)} --std {_spaced(std)}"
            parts["normalisation"][flags] = {"mean": mean, "std": std}
    for name, mode in CROP_MODES.items():
        whole = {"crop_pct": 1.0} if mode != "center" and "crop" in assumed else {}
        if mode != own.crop_mode:
            parts["resize"][f"--resize {name}"] = {"crop_mode": mode} | whole
    if channels == 3 and not own.bgr:
        parts["colours"]["--bgr"] = {"bgr": True}
    options = ([("", {}), *parts[name].items()] for name in parts if name in assumed)
    for combination in product(*options):
        if flags := " ".join(text for text, _ in combination if text):
            changed = {key: each for _, changes in combination for key, each in changes.items()}
            yield flags, replace(own, **changed)


def _spaced(numbers: tuple[float, ...]) -> str:
    return " ".join(f"{number:g}" for number in numbers)
