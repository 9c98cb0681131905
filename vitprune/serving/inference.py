"""A finished run's model in use: its predictions for files, and its measurement on another machine."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from vitprune import budget
from vitprune.core.card import CARD, ModelCard
from vitprune.core.config import Config
from vitprune.core.deployment import Deployment
from vitprune.core.errors import InputError
from vitprune.core.predict_script import prediction, range_fault
from vitprune.core.progress import SILENT, Progress
from vitprune.core.result import Estimate, Result
from vitprune.data.classes import are_names
from vitprune.data.images import Example, ImageSet, check_deep_range, names_digest, read_image, resize
from vitprune.data.labels import LabelFormat, paired
from vitprune.data.sources import list_images
from vitprune.evaluator.fallback import TIMED_IMAGES
from vitprune.evaluator.verification import VERDICT_MIN_ROUNDS, VERDICT_WINDOWS
from vitprune.loading.data import read_splits
from vitprune.models import architecture
from vitprune.pruning.batches import reader_count, run_over
from vitprune.pruning.metrics import accuracy_of
from vitprune.pruning.tasks import TASKS
from vitprune.pruning.tasks.base import has_labels
from vitprune.runtimes.base import Engine, Runtime, open_runtime
from vitprune.runtimes.devices import deployed_as
from vitprune.runtimes.timing import InOrder, Repeats, Timing, time_side_by_side
from vitprune.store.card_check import as_card_error, check_against_weights, check_outputs, stored_shapes
from vitprune.store.integrity import advice, check_files, faults
from vitprune.store.model_files import read_card, read_delivered, with_task
from vitprune.store.run_folder import read_config, read_result

EVAL_REPEATS = Repeats(seconds=3)
SAME_SPLIT = "the run's test split"


class Images(NamedTuple):
    """Images to score a model on, their description, and whether it was probably trained on them."""

    examples: Sequence[Example] = ()
    split: str = ""
    may_be_seen: bool = False


@dataclass(frozen=True)
class Evaluation:
    """The figures of `vitprune eval`.

    `speedup` and `speed_target_met` are for a run that was searched on a latency table. With `may_be_seen`,
    the model was probably trained on these images.
    """

    accuracy: float | None
    images: int
    split: str
    latency_ms: float
    deployment: Deployment
    metric: str
    may_be_seen: bool = False
    speedup: Estimate | None = None
    speed_target_met: bool | None = None


def predict_files(run: Path, paths: Sequence[Path], progress: Progress = SILENT) -> list[dict[str, Any]]:
    if read_card(run).task == "features":
        raise InputError(f"{run} holds a backbone, which has no classes. Open it with vitprune.load.")
    card = _card_for_files(run)

    def read(path: Path) -> Image.Image:
        if fault := range_fault(image := read_image(path), asdict(card.preprocessing)):
            progress.note(f"Warning: {path} {fault}.")
        return image

    images = ImageSet.of([Example(partial(read, path), name=str(path)) for path in paths], card)
    model = open_delivered(run, card)
    # An int8 linear layer scales a whole batch at once, which would let one file change another's answer.
    outputs = run_over(model, images, "cpu", batch_size=1)[0].numpy()
    return [
        {"image": str(path), **prediction(row, card.task, card.labels)}
        for path, row in zip(paths, outputs, strict=True)
    ]


def evaluate_run(
    run: Path, data: Path | None, deployment_flags: dict[str, Any], progress: Progress
) -> Evaluation:
    card, config, result = _card_for_files(run), read_config(run), read_result(run)
    on_target = result and result.on_target
    if result:
        config = config.deployed_as(on_target.deployment if on_target else result.deployment)
    if card.custom_class and not on_target and config.runtime != "openvino":
        config = replace(config, runtime="onnx", dtype=None)
    if "runtime" in deployment_flags:
        config = replace(config, dtype=None)
    config = replace(config, **deployment_flags)
    runtime = open_runtime(replace(config, plan=None))
    deployment = runtime.deployment
    # The target device need not hold the images to have its speed verified.
    examples, split, may_be_seen = (
        Images(split="give --data")
        if on_target and config.lacks_data and not data
        else choose_images(config, card, result, data, progress)
    )
    if card.task == "classify":
        check_classes(examples, card, data)
    images, task = ImageSet.of(examples, card), TASKS[card.task]
    metric = task.metric_names[1]
    with deployed_as(deployment), reader_count(None, deployment.device):
        engine = _open(runtime, run, card)
        if result and (damaged := faults(run, result)):
            progress.note(f"In {run}, {' and '.join(damaged.values())}. {advice(damaged)}")
        accuracy = None
        if len(images) and has_labels(images.labels[0]):
            outputs, labels = run_over(engine, images, "cpu", progress, "Scoring", deployment.batch_size)
            accuracy = accuracy_of(outputs, labels, task)
        size = deployment.batch_size
        batch = images.batch(size) if len(images) else torch.randn(size, *card.preprocessing.input_size)
        if not on_target:
            if card.fallback_threshold:
                # The time depends on the image, so it is the mean over a sample of them.
                places = range(0, len(images), math.ceil(len(images) / TIMED_IMAGES))
                timer = InOrder(
                    [engine.timer(images.only(range(each, len(images))).batch(size)) for each in places]
                )
                latency_ms = timer.per_image(time_side_by_side([timer], EVAL_REPEATS), 0).latency_ms()
            else:
                latency_ms = time_side_by_side([engine.timer(batch)], EVAL_REPEATS).latency_ms()
            return Evaluation(accuracy, len(images), split, latency_ms, deployment, metric, may_be_seen)
        if not card.custom_class:
            with as_card_error(run):
                check_against_weights(card, stored_shapes(run))
        timing = _time_beside_dense(engine, batch, card, runtime, progress)
    speedup = replace(timing.speedup(), predicted=on_target.predicted_speedup)
    target, latency_ms = config.target, timing.latency_ms(1)
    # The best baseline is not at hand, so its speed-up over the dense model is taken from the table.
    asked = speedup.low * on_target.asked_speedup(target) / on_target.predicted_speedup
    limits = [asked >= target.speedup] if target.speedup else []
    limits += [latency_ms <= target.latency_ms] if target.latency_ms else []
    is_met = all(limits) if limits else None
    return Evaluation(
        accuracy, len(images), split, latency_ms, deployment, metric, may_be_seen, speedup, is_met
    )


def open_delivered(run: Path, card: ModelCard) -> Engine:
    return _open(_runtime_to_predict(run, card), run, card)


def _open(runtime: Runtime, run: Path, card: ModelCard) -> Engine:
    check_files(run, (CARD, runtime.file))
    engine = runtime.open(run, partial(read_delivered, run))
    with as_card_error(run):
        check_outputs(engine, card)
    return engine


def _time_beside_dense(
    pruned: Engine, batch: Tensor, card: ModelCard, runtime: Runtime, progress: Progress
) -> Timing:
    """Speed does not depend on the weights, so the dense model is rebuilt without them."""
    if card.custom_class:
        raise InputError(f"Only your code can make the dense {card.custom_class} to time this model beside.")
    model = architecture.build(card.architecture)
    is_smaller = card.plan.image_size and not card.resizes_inside
    input_size = architecture.input_size(model) if is_smaller else card.input_shape
    dense = runtime.build(with_task(model, card), input_size, not card.is_stock)
    timers = dense.timer(resize(batch, input_size[1:])), pruned.timer(batch)
    repeats = Repeats(budget.MAX_TIMING_SECONDS, VERDICT_MIN_ROUNDS)
    return time_side_by_side(timers, repeats, progress, windows=VERDICT_WINDOWS)


def _runtime_to_predict(run: Path, card: ModelCard) -> Runtime:
    """Returns the runtime that the model was measured on, or else the nearest that this CPU can run.

    Only an exported file has the quantized layers that were measured, and needs no user's code.
    """
    if result := read_result(run):
        measured = result.deployment
        for dtype in (measured.dtype, None) if measured.runtime in ("onnx", "openvino") else ():
            with suppress(InputError):
                return open_runtime(Config(runtime=measured.runtime, dtype=dtype))
    return open_runtime(Config(runtime="onnx" if card.plan.is_quantized or card.custom_class else "torch"))


def _card_for_files(run: Path) -> ModelCard:
    card = read_card(run)
    if card.own_transform:
        raise InputError(
            f"{run} was made with a transform or tensors of yours, which it cannot store. "
            "Open it with vitprune.load, and apply that transform."
        )
    return card


def label_format_of(card: ModelCard) -> LabelFormat:
    return LabelFormat(card.task, len(card.labels), card.labels if are_names(card.labels) else ())


def choose_images(
    config: Config, card: ModelCard, result: Result | None, data: Path | None, progress: Progress
) -> Images:
    label_format = label_format_of(card)
    if data is None and config.in_memory_data:
        raise InputError("This run was given its images as a Dataset. Name a folder with --data.")
    # The model was fitted to the other splits of its own data.
    if data is None or (config.data and data.resolve() == config.data.resolve()):
        splits = read_splits(config, progress, label_format)
        test = _as_in(card, splits.test)
        digests = [names_digest(_as_in(card, each.test)) for each in (splits, splits.with_copies) if each]
        if not result or result.test_digest in (None, *digests):
            return Images(test, SAME_SPLIT, splits.may_be_seen)
        progress.note(
            f"The images of {config.data} have changed since the run, and so has its test split. "
            "The model may have been trained on some of these. Give other images with --data."
        )
        return Images(test, "a changed test split", splits.may_be_seen)
    listing = list_images(data, progress, label_format)
    split = next((each for each in ("test", "val") if listing.examples(each)), "train")
    check_deep_range(examples := listing.examples(split), card.preprocessing.white_level, is_new_run=False)
    return Images(_as_in(card, examples), "the whole folder" if split == "train" else f"the {split} split")


def _as_in(card: ModelCard, examples: Sequence[Example]) -> list[Example]:
    """Returns the examples with their classes spelled as the model's are."""
    names = paired({each.class_id for each in examples if each.class_id}, card.class_ids)
    return [replace(each, class_id=names.get(each.class_id or "", each.class_id)) for each in examples]


def check_classes(examples: Sequence[Example], card: ModelCard, data: Path | None) -> None:
    unknown = {example.class_id for example in examples if example.class_id is not None} - set(card.class_ids)
    if unknown:
        raise InputError(
            f"{data or 'The data'} has the class {min(unknown)}, which the model does not know. "
            f"Name the folders as its classes are named: {', '.join(card.class_ids[:5])}, ..."
        )
