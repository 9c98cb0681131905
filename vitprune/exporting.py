"""`vitprune export`: a run's model as a file for serving, which is opened again and scored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import ModelProto
from torch import Tensor
from torch.utils.data import default_collate

from vitprune.artifacts.integrity import check_files, step_prefix
from vitprune.artifacts.model_files import read_any_card, read_model
from vitprune.core.card import CARD, ONNX, OPENVINO, WEIGHTS, ModelCard
from vitprune.core.config import Config
from vitprune.core.errors import InputError, first_line
from vitprune.core.progress import Progress
from vitprune.core.result import Result
from vitprune.core.scratch import utf8_path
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
from vitprune.runtimes.onnx import OnnxEngine, OnnxRuntime
from vitprune.runtimes.onnx_export import export, quiet
from vitprune.runtimes.onnx_preprocessing import PIXELS, with_preprocessing
from vitprune.runtimes.openvino import CALIBRATION_IMAGES, OpenVinoRuntime

PT2, EXPORT = "model.pt2", "export.json"

Model = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class ExportOptions:
    """The flags of `vitprune export`."""

    format: str
    out: Path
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
    file, model = {"onnx": exporter.onnx, "openvino": exporter.openvino, "pt2": exporter.pt2}[
        options.format
    ]()
    card, plan = exporter.card, exporter.card.plan
    precisions = sorted({*(plan.precisions or {}).values(), plan.linear_precision or ""} - {""})
    takes = f"float32 images of shape ({exporter.batch or 'batch'}, {', '.join(map(str, card.input_shape))})"
    if options.with_preprocessing:
        takes = f"uint8 {PIXELS} of shape (batch, height, width, {card.input_shape[0]}), at any size"
    accuracy = exporter.score(model, examples) if examples else None
    exported = Exported(
        file=file,
        precision=" and ".join(precisions) or exporter.dtype or "float32",
        takes=takes,
        metric=TASKS[card.task].metric_names[1],
        images=len(examples),
        accuracy=accuracy,
        split=exporter.split,
        dtype=exporter.dtype or "float32",
        is_timed=file == exporter.verified_file and not (options.in_float or options.with_preprocessing),
    )
    write_json(options.out / CARD, card)
    write_json(options.out / EXPORT, exported)
    return replace(exported, file=str(options.out / file))


class _Exporter:
    """A writer for each format, which returns the file's name and the model as it opens from that file.

    Attributes:
        split: The images that the file is scored on, in words.
        batch: The file's batch size, if that is fixed.
        dtype: The 16-bit float that the file was measured in, if any.
    """

    def __init__(self, run: Path, options: ExportOptions, progress: Progress) -> None:
        self._run, self._options, self._progress = run, options, progress
        card = read_any_card(run)
        if not (run / RESULT).exists():
            raise InputError(f"{run} has no {RESULT}. Finish the run with --resume.")
        self._config, self._result = read_json(run / CONFIG, Config), read_json(run / RESULT, Result)
        self.verified_file = self._result.verified_file
        if options.pick is not None:
            if options.pick not in (numbers := [each.number for each in self._result.steps]):
                offered = f"Give 1 to {len(numbers)}." if numbers else "Only --max-drop alone makes steps."
                raise InputError(f"--pick {options.pick} is no step of {run}. {offered}")
            self._run, self.verified_file = run / step_prefix(options.pick), None
            card = read_any_card(self._run)
        self._in_float = options.in_float or options.format == "pt2"
        self._is_copied = not self._in_float and (options.format == "onnx" or self.verified_file == OPENVINO)
        source = WEIGHTS if not self._is_copied else ONNX if options.format == "onnx" else OPENVINO
        check_files(run, (CARD, source), "" if options.pick is None else step_prefix(options.pick))
        self.card = replace(card, plan=card.plan.in_float) if self._in_float else card
        self._deployment = replace(self._result.deployment, device="cpu", tf32=None, dtype=None)
        self._prepares_images = isinstance(card, ModelCard) and not card.own_transform
        self.split = ""
        self.batch: int | None = None
        self.dtype: str | None = None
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

    def onnx(self) -> tuple[str, Model]:
        runtime, path = OnnxRuntime(replace(self._deployment, runtime="onnx")), self._options.out / ONNX
        graph = self._float_graph if self._in_float else self._stored_graph()
        if self._options.with_preprocessing:
            assert isinstance(self.card, ModelCard)
            graph = with_preprocessing(graph, self.card.preprocessing, self.card.floors_crop)
        OnnxEngine(runtime, graph).save(path, {CARD: to_json(self.card)})
        session = runtime.session(path)
        name = session.get_inputs()[0].name
        return ONNX, lambda images: torch.from_numpy(session.run(None, {name: images.numpy()})[0])

    def openvino(self) -> tuple[str, Model]:
        out, self.batch = self._options.out, self._deployment.batch_size
        is_verified = self.verified_file == OPENVINO and not self._in_float
        self.dtype = self._result.deployment.dtype if is_verified else None
        runtime = OpenVinoRuntime(replace(self._deployment, runtime="openvino", dtype=self.dtype))
        if is_verified:
            engine = runtime.open(self._run, partial(read_model, self._run))
        else:
            plan = self.card.plan
            # OpenVINO's one low precision is int8.
            plan = replace(plan, precisions=dict.fromkeys(plan.precisions or {}, "int8"))
            self.card = replace(
                self.card, plan=replace(plan, linear_precision=plan.linear_precision and "int8")
            )
            engine = runtime.convert(self._float_graph, self.card.input_shape)
            engine = engine.quantize(self.card.plan, self._calibration)
        engine.save(out / OPENVINO, {CARD: to_json(self.card)})
        return OPENVINO, runtime.open(out, partial(read_model, self._run))

    def pt2(self) -> tuple[str, Model]:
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
            return PT2, torch.export.load(scratch).module()

    def score(self, model: Model, examples: Sequence[Example]) -> float:
        assert isinstance(self.card, ModelCard)
        images, task, batch = (
            ImageSet.of(examples, self.card),
            TASKS[self.card.task],
            self._deployment.batch_size,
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

    @cached_property
    def _float_graph(self) -> ModelProto:
        model = read_model(self._run)
        if self.card.is_stock:
            # A plan's precisions go by these names.
            mark_layers(model)
        return export(model, self.card.input_shape, traceable=not self.card.is_stock)

    def _stored_graph(self) -> ModelProto:
        # The session names a file that is damaged.
        OnnxRuntime(replace(self._deployment, runtime="onnx")).session(self._run / ONNX)
        with utf8_path(self._run / ONNX) as opened:
            return onnx.load(opened)

    def _calibration(self) -> Tensor:
        assert isinstance(self.card, ModelCard)
        config = replace(self._config, data=self._options.data or self._config.data)
        examples = open_splits(config, self._progress, label_format_of(self.card)).calibration[
            :CALIBRATION_IMAGES
        ]
        return ImageSet.of(examples, self.card).batch(len(examples))

    def _check(self) -> None:
        options, out = self._options, self._options.out
        if options.with_preprocessing and not (options.format == "onnx" and self._prepares_images):
            raise InputError(
                "--with-preprocessing needs --format onnx, and a run with no transform of yours."
            )
        if self.card.custom_class and not self._is_copied:
            raise InputError(
                f"Only your code can make a {self.card.custom_class}, so only the run's own files can be "
                "exported. Give --format onnx, without --float."
            )
        if not self._is_copied and self.card.plan.is_quantized and not self._has_images:
            raise InputError("OpenVINO's int8 is calibrated on images. Give --data, or --float.")
        check_writable("--out", out)
        check_empty(out)
