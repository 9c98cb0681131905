"""Using a finished run's model: classifying files, and measuring it again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from vitprune.core.card import ModelCard
from vitprune.core.config import Config
from vitprune.core.errors import InputError
from vitprune.core.profile import Deployment
from vitprune.core.progress import Progress
from vitprune.core.storage import read_json
from vitprune.inputs.images import NO_LABEL, Example, ImageSet, read_image
from vitprune.inputs.sources import list_images
from vitprune.outputs.run_folder import CONFIG, ONNX
from vitprune.pruning.score import run_over
from vitprune.runtimes import onnx
from vitprune.runtimes.runners import resolve_deployment, torch_runner, torch_threads
from vitprune.runtimes.timing import Repeats, time_side_by_side
from vitprune.stages.load import read_splits
from vitprune.stages.saved import read_card, read_model

EVAL_REPEATS = Repeats(seconds=3)


@dataclass(frozen=True)
class Prediction:
    image: str
    index: int
    label: str
    probability: float


@dataclass(frozen=True)
class Evaluation:
    accuracy: float | None
    images: int
    split: str
    latency_ms: float
    deployment: Deployment


def classify_files(run: Path, paths: Sequence[Path]) -> list[Prediction]:
    card = _card_for_files(run)
    if card.task == "features":
        raise InputError(f"{run} holds a backbone, which has no classes. Open it with vitprune.load.")
    images = ImageSet([Example(partial(read_image, path)) for path in paths], card.preprocessing, ())
    probabilities, indices = run_over(read_model(run), images, "cpu")[0].softmax(dim=1).max(dim=1)
    picks = zip(paths, indices.tolist(), probabilities.tolist(), strict=True)
    return [
        Prediction(str(path), index, card.labels[index], probability) for path, index, probability in picks
    ]


def evaluate_run(
    run: Path, data: Path | None, deployment_flags: dict[str, Any], progress: Progress
) -> Evaluation:
    card = _card_for_files(run)
    config = replace(read_json(run / CONFIG, Config), **deployment_flags)
    deployment = resolve_deployment(config.device, config.runtime, config.batch_size, config.num_threads)
    examples, split = _choose_images(config, data, progress)
    if card.task == "classify":
        _check_classes(examples, card, data)
    images = ImageSet(examples, card.preprocessing, card.class_ids)
    with torch_threads(deployment.threads):
        if deployment.runtime == "onnx":
            runner = onnx.open_session(run / ONNX, deployment)
        else:
            runner = torch_runner(read_model(run).to(deployment.device))
        accuracy = None
        if NO_LABEL not in images.labels:
            logits, labels = run_over(runner, images, "cpu", progress, "Classifying", deployment.batch_size)
            accuracy = 100 * float((logits.argmax(dim=1) == labels).double().mean())
        batch = images.batch(deployment.batch_size).to(deployment.device)
        latency_ms = float(np.median(time_side_by_side([partial(runner, batch)], EVAL_REPEATS)))
    return Evaluation(accuracy, len(images), split, latency_ms, deployment)


def _card_for_files(run: Path) -> ModelCard:
    card = read_card(run)
    if card.own_transform:
        raise InputError(
            f"{run} was made with a transform of yours, which it cannot store. "
            "Open it with vitprune.load, and apply that transform."
        )
    return card


def _choose_images(config: Config, data: Path | None, progress: Progress) -> tuple[Sequence[Example], str]:
    if data is None and config.in_memory_data:
        raise InputError("This run was given its images as a Dataset. Name a folder with --data.")
    # The model was fitted to the other splits of its own data.
    if data is None or data.resolve() == config.data:
        return read_splits(config, progress).test, "the run's test split"
    listing = list_images(data, progress)
    for split in ("test", "val"):
        if listing.examples[split]:
            return listing.examples[split], f"the {split} split"
    return listing.examples["train"], "the whole folder"


def _check_classes(examples: Sequence[Example], card: ModelCard, data: Path | None) -> None:
    unknown = {example.class_id for example in examples if example.class_id is not None} - set(card.class_ids)
    if unknown:
        raise InputError(
            f"{data or 'The data'} has the class {min(unknown)}, which the model does not know. "
            f"Name the folders as its classes are named: {', '.join(card.class_ids[:5])}, ..."
        )
