"""Writes a run's model in one format, and opens it again from that file."""

import io
import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from vitprune.core.card import CARD, ONNX, OPENVINO, WEIGHTS, ModelCard
from vitprune.core.config import Config
from vitprune.core.errors import InputError, first_line
from vitprune.core.plan import Precision
from vitprune.core.progress import Progress
from vitprune.core.result import Result
from vitprune.core.storage import to_json
from vitprune.data.images import ImageSet
from vitprune.loading.data import open_splits
from vitprune.pruning.layers import mark_layers
from vitprune.runtimes.base import Engine, Runtime, runtime_for
from vitprune.runtimes.onnx_export import quiet
from vitprune.runtimes.openvino import CALIBRATION_IMAGES
from vitprune.serving.inference import label_format_of
from vitprune.serving.record import ExportOptions
from vitprune.store.integrity import PARTS, check_files, step_prefix
from vitprune.store.model_files import read_any_card, read_model
from vitprune.store.script import served_file

PT2 = "model.pt2"
FILES = {"onnx": ONNX, "openvino": OPENVINO, "pt2": PT2}

Model = Callable[[Tensor], Tensor]


class Writer:
    """The constructor refuses what cannot be exported, before any work.

    Attributes:
        source: The folder of the model: the run's, or a step's.
        card: The card of the exported model.
        file: The name of its file.
        is_timed: Whether the run timed this very file.
        deployment: The settings that the file runs with here.
        has_images: Whether there are images at hand that vitprune can prepare for the model.
    """

    def __init__(
        self, run: Path, config: Config, result: Result, options: ExportOptions, progress: Progress
    ) -> None:
        self._config, self._options, self._progress = config, options, progress
        prefix = "" if options.pick is None else step_prefix(options.pick)
        self.source, timed = run / prefix, None if prefix else result.verified_file
        # `--float` is for any ONNX runtime, and so does not follow the run's.
        self.file = FILES.get(options.format or "", ONNX if options.in_float else served_file(result))
        # A run that did not finish has only its weights.
        in_float = options.in_float or self.file == PT2 or not result.verified_file
        self._is_copied = not in_float and self.file in (ONNX, timed)
        self.is_timed = self._is_copied and self.file == timed and not options.with_preprocessing
        card = read_any_card(self.source)
        check_files(run, (CARD, self.file if self._is_copied else WEIGHTS), prefix)
        self.card = replace(card, plan=card.plan.in_float) if in_float else card
        measured, runtime = result.deployment, "openvino" if self.file == OPENVINO else "onnx"
        dtype = measured.dtype if runtime == measured.runtime == "openvino" and not in_float else None
        self.deployment = replace(measured, device="cpu", runtime=runtime, tf32=None, dtype=dtype)
        prepares_images = isinstance(card, ModelCard) and not card.own_transform
        self.has_images = prepares_images and bool(options.data or not config.lacks_data)
        if options.with_preprocessing and not (self.file != PT2 and prepares_images):
            raise InputError(
                "--with-preprocessing needs --format onnx or openvino, and a run with no transform of yours."
            )
        if (config.fallback and prefix) or (result.fallback and not self._is_copied):
            raise InputError(
                "A model with a fallback is exported only as its run wrote it. Leave out --float and --pick, "
                "and any --format but onnx."
            )
        if card.custom_class and not self._is_copied:
            raise InputError(
                f"Only your code can make a {card.custom_class}, so only the run's own files can be "
                "exported. Leave out --format and --float."
            )
        if not self._is_copied and self.card.plan.is_quantized and not self.has_images:
            raise InputError("OpenVINO's int8 is calibrated on images. Give --data, or --float.")

    def write(self, folder: Path) -> Model:
        """Writes the file and returns its model. A file that the run wrote is copied byte for byte."""
        if self.file == PT2:
            return self._write_pt2(folder)
        runtime, load_model = runtime_for(self.deployment), partial(read_model, self.source)
        if self._is_copied and not self._options.with_preprocessing:
            for name in (self.file, *PARTS[self.file]):
                if (self.source / name).exists():
                    shutil.copyfile(self.source / name, folder / name)
        else:
            engine = runtime.open(self.source, load_model) if self._is_copied else self._convert(runtime)
            if self._options.with_preprocessing:
                assert isinstance(self.card, ModelCard)
                engine = engine.with_preprocessing(self.card)
            engine.save(folder / self.file, {CARD: to_json(self.card)})
        return runtime.open(folder, load_model)

    def _write_pt2(self, folder: Path) -> Model:
        model, example = read_model(self.source), torch.zeros(2, *self.card.input_shape)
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
        with quiet():
            # torch's own writer aborts the process on a full disk.
            torch.export.save(program, content := io.BytesIO(), extra_files={CARD: to_json(self.card)})
            (folder / PT2).write_bytes(content.getbuffer())
            # The format holds pickles, so only these bytes of our own are ever opened.
            return torch.export.load(content).module()

    def _convert(self, runtime: Runtime) -> Engine:
        """Builds an engine from the weights. A float ONNX file keeps to the standard operators."""
        model, plan = read_model(self.source), self.card.plan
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
        splits = open_splits(config, self._progress, label_format_of(self.card))
        examples = splits.calibration[:CALIBRATION_IMAGES]
        return ImageSet.of(examples, self.card).batch(len(examples))
