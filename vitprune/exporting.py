"""`vitprune export`: a run's model as a file for serving, which is opened again and scored."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from vitprune.artifacts.integrity import PARTS, check_files, step_prefix
from vitprune.artifacts.model_files import read_any_card, read_model
from vitprune.artifacts.serving import has_script, inputs_in_words, served_file, write_script
from vitprune.core.card import CARD, ONNX, OPENVINO, WEIGHTS, ModelCard
from vitprune.core.config import Config
from vitprune.core.errors import InputError, first_line
from vitprune.core.plan import Precision
from vitprune.core.progress import Progress
from vitprune.core.result import Result
from vitprune.core.storage import atomic_path, read_json, to_json, write_json
from vitprune.inference import check_classes, choose_images, label_format_of
from vitprune.inputs.images import Example, ImageSet
from vitprune.loading.data import open_splits
from vitprune.outputs.run_folder import CONFIG, RESULT, check_empty, check_writable
from vitprune.pruning.batches import run_over
from vitprune.pruning.layers import mark_layers
from vitprune.pruning.metrics import accuracy_of
from vitprune.pruning.tasks import TASKS
from vitprune.pruning.tasks.base import has_labels
from vitprune.runtimes.base import Engine, Runtime, runtime_for
from vitprune.runtimes.onnx_export import quiet
from vitprune.runtimes.openvino import CALIBRATION_IMAGES

PT2, EXPORT = "model.pt2", "export.json"
FILES = {"onnx": ONNX, "openvino": OPENVINO, "pt2": PT2}

Model = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class ExportOptions:
    """The flags of `vitprune export`."""

    out: Path
    format: str | None = None
    in_float: bool = False
    with_preprocessing: bool = False
    data: Path | None = None
    pick: int | None = None


@dataclass(frozen=True)
class Exported:
    """What `export.json` holds. The accuracy is measured on the file as written, given labels.

    `dtype` is the precision of the layers that are not quantized. `is_timed` if the run timed this model.
    """

    file: str
    precision: str
    takes: str
    metric: str
    images: int
    accuracy: float | None = None
    split: str = ""
    dtype: str = "float32"
    is_timed: bool = False


def export_run(run: Path, options: ExportOptions, progress: Progress) -> Exported:
    exporter = _Exporter(run, options, progress)
    examples = exporter.test_examples()
    options.out.mkdir(parents=True, exist_ok=True)
    try:
        return _write(exporter, examples, options)
    except BaseException:
        # The folder was empty, and must be so again for the next try.
        for path in options.out.iterdir():
            path.unlink()
        raise


def _write(exporter: "_Exporter", examples: Sequence[Example], options: ExportOptions) -> Exported:
    file = exporter.file
    model = exporter.write_pt2() if file == PT2 else exporter.write_engine()
    card, plan = exporter.card, exporter.card.plan
    precisions = sorted({*(plan.precisions or {}).values(), plan.linear_precision or ""} - {""})
    deployment = exporter.deployment
    takes = inputs_in_words(card, file, deployment.batch_size, options.with_preprocessing)
    accuracy = exporter.score(model, examples) if examples else None
    exported = Exported(
        file=file,
        precision=" and ".join(precisions) or deployment.dtype or "float32",
        takes=takes,
        metric=TASKS[card.task].metric_names[1],
        images=len(examples),
        accuracy=accuracy,
        split=exporter.split,
        dtype=deployment.dtype or "float32",
        is_timed=exporter.is_timed,
    )
    write_json(options.out / CARD, card)
    if file != PT2 and has_script(card):
        write_script(options.out, file, deployment)
    write_json(options.out / EXPORT, exported)
    return replace(exported, file=str(options.out / file))


class _Exporter:
    """Writes a run's model in one format, and opens it again from that file.

    Attributes:
        file: The name of the file.
        is_timed: Whether the run timed this very file.
        deployment: The settings that the file runs with here.
        split: The images that the file is scored on, in words.
    """

    def __init__(self, run: Path, options: ExportOptions, progress: Progress) -> None:
        self._run, self._options, self._progress = run, options, progress
        card = read_any_card(run)
        if not (run / RESULT).exists():
            raise InputError(f"{run} has no {RESULT}. Finish the run with --resume.")
        self._config, self._result = read_json(run / CONFIG, Config), read_json(run / RESULT, Result)
        verified = self._result.verified_file
        # `--float` is for any ONNX runtime, and so does not follow the run's.
        self.file = (
            FILES[options.format]
            if options.format
            else ONNX
            if options.in_float
            else served_file(self._result)
        )
        if options.pick is not None:
            if options.pick not in (numbers := [each.number for each in self._result.steps]):
                offered = f"Give 1 to {len(numbers)}." if numbers else "Only --max-drop alone makes steps."
                raise InputError(f"--pick {options.pick} is no step of {run}. {offered}")
            self._run, verified = run / step_prefix(options.pick), None
            card = read_any_card(self._run)
        self._in_float = options.in_float or self.file == PT2
        self._is_copied = not self._in_float and self.file in (ONNX, verified)
        self.is_timed = self._is_copied and self.file == verified and not options.with_preprocessing
        source = self.file if self._is_copied else WEIGHTS
        check_files(run, (CARD, source), "" if options.pick is None else step_prefix(options.pick))
        self.card = replace(card, plan=card.plan.in_float) if self._in_float else card
        measured = self._result.deployment
        runtime = "openvino" if self.file == OPENVINO else "onnx"
        dtype = measured.dtype if runtime == measured.runtime == "openvino" and not self._in_float else None
        self.deployment = replace(measured, device="cpu", runtime=runtime, tf32=None, dtype=dtype)
        self._prepares_images = isinstance(card, ModelCard) and not card.own_transform
        self.split = ""
        self._check()

    def test_examples(self) -> Sequence[Example]:
        """No examples where they have no labels, or are not at hand."""
        if not (isinstance(self.card, ModelCard) and self._has_images and self.card.class_ids):
            return ()
        examples, self.split = choose_images(
            self._config, self.card, self._result, self._options.data, self._progress
        )
        if self.card.task == "classify":
            check_classes(examples, self.card, self._options.data)
        return examples if has_labels(torch.as_tensor(ImageSet.of(examples[:1], self.card).labels[0])) else ()

    def write_engine(self) -> Engine:
        """Writes the file for onnxruntime or OpenVINO. One that the run wrote is copied byte for byte."""
        out, runtime = self._options.out, runtime_for(self.deployment)
        if self._is_copied and not self._options.with_preprocessing:
            for name in (self.file, *PARTS[self.file]):
                if (self._run / name).exists():
                    with atomic_path(out / name) as scratch:
                        shutil.copyfile(self._run / name, scratch)
        else:
            load_model = partial(read_model, self._run)
            engine = runtime.open(self._run, load_model) if self._is_copied else self._convert(runtime)
            if self._options.with_preprocessing:
                assert isinstance(self.card, ModelCard)
                engine = engine.with_preprocessing(self.card)
            engine.save(out / self.file, {CARD: to_json(self.card)})
        return runtime.open(out, partial(read_model, self._run))

    def write_pt2(self) -> Model:
        model, path = read_model(self._run), self._options.out / PT2
        example = torch.zeros(2, *self.card.input_shape)
        try:
            with quiet(), torch.no_grad():
                program = torch.export.export(model, (example,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
        # Its errors share no narrower base class.
        except Exception as error:
            raise InputError(
                f"torch.export fails on this model: {first_line(error)}. Give --format onnx."
            ) from error
        # The stack traces would ship this machine's paths inside the file.
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)
        with atomic_path(path) as scratch, quiet():
            torch.export.save(program, scratch, extra_files={CARD: to_json(self.card)})
            # The format holds pickles, so only this file of our own is ever opened.
            return torch.export.load(scratch).module()

    def score(self, model: Model, examples: Sequence[Example]) -> float:
        assert isinstance(self.card, ModelCard)
        images, task, batch = (
            ImageSet.of(examples, self.card),
            TASKS[self.card.task],
            self.deployment.batch_size,
        )
        title = "Testing the exported file"
        if self._options.with_preprocessing:
            # Images of different sizes make no batch.
            decoded = images.transformed_by(lambda image: torch.from_numpy(np.atleast_3d(np.array(image))))
            outputs = torch.cat(
                [model(decoded[index][0][None]) for index in self._progress.track(title, range(len(images)))]
            )
            labels = default_collate(images.labels)
        else:
            outputs, labels = run_over(model, images, "cpu", self._progress, title, batch)
        return accuracy_of(outputs, labels, task)

    @property
    def _has_images(self) -> bool:
        return self._prepares_images and bool(self._options.data or not self._config.lacks_data)

    def _convert(self, runtime: Runtime) -> Engine:
        """Builds an engine from the weights. A float ONNX file keeps to the standard operators."""
        model, plan = read_model(self._run), self.card.plan
        if self.card.is_stock:
            # A plan's precisions go by these names.
            mark_layers(model)
        # Only OpenVINO is quantized here, and its one low precision is int8.
        in_int8: dict[str, Precision] = dict.fromkeys(plan.precisions or {}, "int8")
        plan = replace(plan, precisions=in_int8, linear_precision=plan.linear_precision and "int8")
        self.card, runtime = replace(self.card, plan=plan), runtime if self.file == ONNX else runtime.tuned()
        engine = runtime.build(model, self.card.input_shape, traceable=not self.card.is_stock)
        return engine.quantize(plan, self._calibration)

    def _calibration(self) -> Tensor:
        assert isinstance(self.card, ModelCard)
        config = replace(self._config, data=self._options.data or self._config.data)
        examples = open_splits(config, self._progress, label_format_of(self.card)).calibration[
            :CALIBRATION_IMAGES
        ]
        return ImageSet.of(examples, self.card).batch(len(examples))

    def _check(self) -> None:
        options, out = self._options, self._options.out
        if options.with_preprocessing and not (self.file != PT2 and self._prepares_images):
            raise InputError(
                "--with-preprocessing needs --format onnx or openvino, and a run with no transform of yours."
            )
        if self.card.custom_class and not self._is_copied:
            raise InputError(
                f"Only your code can make a {self.card.custom_class}, so only the run's own files can be "
                "exported. Leave out --format and --float."
            )
        if not self._is_copied and self.card.plan.is_quantized and not self._has_images:
            raise InputError("OpenVINO's int8 is calibrated on images. Give --data, or --float.")
        check_writable("--out", out)
        check_empty(out)
