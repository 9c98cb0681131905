"""The flags of `vitprune export`, and what it records in `export.json`."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from vitprune.core.flags import option
from vitprune.report.wording import metric_name

EXPORT = "export.json"


@dataclass(frozen=True)
class ExportOptions:
    """The flags of `vitprune export`."""

    out: Path
    format: str | None = option(
        None,
        "pt2 is torch.export's (default: openvino if the run was measured on that, and else onnx)",
        choices=("onnx", "openvino", "pt2"),
    )
    in_float: bool = False
    with_preprocessing: bool = option(False, "a model that takes uint8 images of any size")
    data: Path | None = option(None, "images to calibrate and test on (default: the run's)", "PATH")
    pick: int | None = option(None, "the model of that step of the run")
    force: bool = option(False, "go on though the run missed its target, or did not finish")


@dataclass(frozen=True)
class Exported:
    """An exported file. Its figures are measured on the file as it was written.

    Attributes:
        dtype: The precision of the layers that are not quantized.
        is_timed: Whether the run timed this very file.
        target_met: Whether the run met its target, and this file keeps the limits on accuracy and size.
            None for a converted file that could not be measured.
        dense_accuracy: The dense model's, which is known for the run's own test images.
        drop_points: The points lost against the dense model: the run's, and those of the conversion.
        max_drop: The run's limit on those.
        warning: Why the target is not met.
        may_be_seen: Whether the model was probably trained on these images.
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
    target_met: bool | None = None
    dense_accuracy: float | None = None
    drop_points: float | None = None
    max_drop: float | None = None
    warning: str | None = None
    may_be_seen: bool = False

    def lines(self) -> Iterator[str]:
        """Describes the export for the terminal."""
        rest = f" and {self.dtype}" * (self.dtype != self.precision)
        yield f"Wrote {self.file}, with layers in {self.precision}{rest}. It takes {self.takes}."
        if not self.is_timed:
            yield "Its speed is not measured: the run timed another form, which its README.md names."
        images = f"({self.images:,} images, {self.split})"
        if not self.images:
            yield "Its accuracy is not measured, for lack of images. Give --data."
        elif self.accuracy is not None and not self.may_be_seen:
            dense = "" if self.dense_accuracy is None else f"; the dense model has {self.dense_accuracy:.2f}%"
            yield f"Measured {metric_name(self.metric)}: {self.accuracy:.2f}% {images}{dense}"
        if self.drop_points is not None:
            limit = "" if self.max_drop is None else f"; the limit is {self.max_drop:g}"
            yield f"Measured points lost by the run and this export together: {self.drop_points:z.2f}{limit}"
        if self.warning:
            yield f"Warning: {self.warning}"
