"""An export refuses a failed run, writes the file elsewhere, judges it, and moves it into place."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from vitprune.core.card import CARD, ModelCard
from vitprune.core.config import Config
from vitprune.core.errors import InputError
from vitprune.core.progress import Progress
from vitprune.core.result import Result
from vitprune.core.storage import staged_folder, write_json
from vitprune.core.target import BYTES_PER_MB
from vitprune.core.verdict import measured_figures
from vitprune.data.images import Example, ImageSet
from vitprune.pruning.batches import run_over
from vitprune.pruning.metrics import METRICS, Reference
from vitprune.pruning.tasks import TASKS
from vitprune.report import wording
from vitprune.runtimes.base import open_runtime
from vitprune.serving.inference import SAME_SPLIT, Images, check_classes, choose_images, open_delivered
from vitprune.serving.record import EXPORT, Exported, ExportOptions
from vitprune.serving.writer import PT2, Model, Writer
from vitprune.store.model_files import read_any_card, read_card
from vitprune.store.run_folder import SCRIPT, check_empty, check_writable, read_config, read_result
from vitprune.store.script import has_script, inputs_in_words, script_for


class Measured(NamedTuple):
    """An exported model's figures. The last two are None where they cannot be tied to the dense model."""

    metric: str
    accuracy: float | None = None
    drop_points: float | None = None
    class_drop_points: float | None = None


def export_run(run: Path, options: ExportOptions, progress: Progress) -> tuple[Exported, bool]:
    """Exports a run's model. Also tells whether the file breaks a limit that the run had kept."""
    config, result = _open_run(run, options)
    writer = Writer(run, config, result, options, progress)
    check_writable("--out", options.out)
    check_empty(options.out)
    examples, split, may_be_seen = _test_examples(writer, config, result, options, progress)
    with staged_folder(options.out) as folder:
        model = writer.write(folder)
        size_mb = sum(each.stat().st_size for each in folder.iterdir()) / BYTES_PER_MB
        measured = _measure(model, examples, run, result, writer, options, progress)
        broken = {} if writer.is_timed else _broken_limits(result, measured, size_mb, options)
        # A step is judged by itself, and not by the model that its run delivered.
        inherited = wording.doubt(result) if options.pick is None or result.unverified else None
        warning = " ".join(filter(None, (inherited, *broken.values()))) or None
        card, deployment = writer.card, writer.deployment
        precisions = card.plan.low_precisions
        knows_dense = (
            split == SAME_SPLIT and measured.metric == result.metric and measured.accuracy is not None
        )
        exported = Exported(
            file=writer.file,
            precision=" and ".join(sorted(precisions)) or deployment.dtype or "float32",
            takes=inputs_in_words(card, writer.file, deployment.batch_size, options.with_preprocessing),
            metric=measured.metric,
            images=len(examples),
            accuracy=measured.accuracy,
            split=split,
            dtype=deployment.dtype or "float32",
            is_timed=writer.is_timed,
            target_met=False if warning else None if measured.drop_points is None else True,
            dense_accuracy=result.dense.accuracy if knows_dense and result.dense else None,
            drop_points=measured.drop_points,
            max_drop=result.target.max_drop,
            warning=warning,
            may_be_seen=may_be_seen,
        )
        write_json(folder / CARD, card)
        write_json(folder / EXPORT, exported)
        if writer.file != PT2 and has_script(card):
            script = script_for(
                writer.file, deployment, warning, result.on_target if writer.is_timed else None
            )
            (folder / SCRIPT).write_text(script, encoding="utf-8")
    return replace(exported, file=str(options.out / writer.file)), bool(broken)


def _open_run(run: Path, options: ExportOptions) -> tuple[Config, Result]:
    """Returns the run's settings and its result, which is blank if the run did not finish."""
    read_any_card(run)
    config = read_config(run)
    if not (result := read_result(run)):
        on_cpu = Config(batch_size=config.batch_size, num_threads=config.num_threads)
        result = Result(config.env, config.metric, config.target, open_runtime(on_cpu).deployment)
    if options.pick is not None and options.pick not in (numbers := [each.number for each in result.steps]):
        offered = (
            f"Give 1 to {len(numbers)}."
            if numbers
            else "Only a run with --max-drop or a smaller image has steps."
        )
        raise InputError(f"--pick {options.pick} is no step of {run}. {offered}")
    if (doubt := wording.doubt(result)) and options.pick is None and not options.force:
        raise InputError(f"{run}: {doubt} To export it all the same, add --force.")
    return config, result


def _test_examples(
    writer: Writer, config: Config, result: Result, options: ExportOptions, progress: Progress
) -> Images:
    """Returns the images to score the file on, if any are at hand."""
    if not (isinstance(card := writer.card, ModelCard) and writer.has_images) or card.task == "features":
        return Images()
    images = choose_images(config, card, result, options.data, progress)
    if card.task == "classify":
        check_classes(images.examples, card, options.data)
    return images


def _measure(
    model: Model,
    examples: Sequence[Example],
    run: Path,
    result: Result,
    writer: Writer,
    options: ExportOptions,
    progress: Progress,
) -> Measured:
    """Scores the file beside the model that the run measured, since a run does not keep the dense model.

    The points that the file loses against that model add to those that the run measured.
    """
    card, known_drop = writer.card, result.drop_points.measured if result.drop_points else None
    task = TASKS[card.task]
    if not (examples and isinstance(card, ModelCard)):
        return Measured(task.metric_names[1], drop_points=known_drop if writer.is_timed else None)
    images, batch_size = ImageSet.of(examples, card), writer.deployment.batch_size
    # A file with its own preprocessing takes RGB images, whatever its model does.
    given = images.using(replace(card.preprocessing, bgr=None)) if options.with_preprocessing else images
    outputs = task.canonical(_outputs(model, given, batch_size, options.with_preprocessing, progress))
    reference = Reference(outputs, default_collate(images.labels), task=task)
    has_labels = reference.score(outputs).has_labels
    if options.pick is not None and not has_labels:
        # Disagreements with two different models do not add up.
        run, known_drop = writer.source, result.steps[options.pick - 1].drop_points
    if known_drop is not None and not writer.is_timed:
        known = open_delivered(run, own_card := read_card(run))
        title = "Testing the run's own model"
        known_outputs, _ = run_over(
            known, ImageSet.of(examples, own_card), "cpu", progress, title, batch_size
        )
        reference = replace(reference, dense_logits=task.canonical(known_outputs))
    metric = result.metric if has_labels and result.metric in METRICS else task.metric_names[has_labels]
    reference = replace(reference, metric=METRICS.get(metric))
    score = reference.score(outputs)
    accuracy = score.accuracy if has_labels else None
    if known_drop is None or (result.metric == "custom" and not writer.is_timed):
        return Measured(metric, accuracy)
    added = reference.score(reference.dense_logits).accuracy - score.accuracy
    return Measured(metric, accuracy, known_drop + added, score.class_drop_points)


def _outputs(
    model: Model, images: ImageSet, batch_size: int, takes_pixels: bool, progress: Progress
) -> Tensor:
    title = "Testing the exported file"
    if not takes_pixels:
        return run_over(model, images, "cpu", progress, title, batch_size)[0]
    # Images of different sizes make no batch.
    decoded = images.transformed_by(lambda image: torch.from_numpy(np.atleast_3d(np.array(image))))
    return torch.cat([model(decoded[index][0][None]) for index in progress.track(title, range(len(images)))])


def _broken_limits(
    result: Result, measured: Measured, size_mb: float, options: ExportOptions
) -> dict[str, str]:
    """Returns a sentence for each of the run's limits that the file breaks, by the limit's name.

    `--force` accepts what the run itself missed a limit by, and no more than the limit again beyond that.
    """
    accepted = {name: measured_figures(result)[name] for name in result.missed if options.force}
    figures = {
        "max_drop": measured.drop_points,
        "max_class_drop": measured.class_drop_points,
        "max_size_mb": size_mb,
    }
    phrases, forms = result.target.phrases(), wording.FIGURE_FORMS
    return {
        name: f"This file missed a limit: {phrases[name]}. Measured: {forms[name].format(figure)}."
        for name, figure in figures.items()
        if name in phrases
        and figure is not None
        and round(figure, 9) > getattr(result.target, name) + accepted.get(name, 0)
    }
