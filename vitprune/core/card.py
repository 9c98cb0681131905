"""What `model.json` holds: all that rebuilds a model and feeds it, apart from its weights."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

from vitprune.core.errors import InputError
from vitprune.core.limits import MAX_SIDE
from vitprune.core.plan import Plan

CARD, WEIGHTS, ONNX = "model.json", "model.safetensors", "model.onnx"
OPENVINO, FALLBACK = "model.xml", "fallback"

TaskName = Literal["classify", "multi-label", "regression", "embeddings", "features"]
Library = Literal["timm", "torchvision", "transformers", "custom"]
CropMode = Literal["center", "squash", "border"]
# timm's name for each choice of `--resize`.
CROP_MODES: dict[str, CropMode] = {"crop": "center", "squash": "squash", "pad": "border"}
# In the order of Pillow's numbers for them.
INTERPOLATIONS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
# Above 1, an image is padded.
MIN_CROP, MAX_CROP = 0.1, 2


@dataclass(frozen=True)
class HeadLayer:
    """A layer of `torch.nn`, by its class name and its arguments."""

    kind: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Head:
    """The submodule `name`, as a `Sequential` of named layers. A single layer named "" stands alone."""

    name: str
    layers: dict[str, HeadLayer]


@dataclass(frozen=True)
class Architecture:
    """The description that rebuilds a dense model.

    Attributes:
        name: The library's name for it. Only the user's code can make a `custom` one, of this class.
        arguments: Those of `timm.create_model` or torchvision's `get_model`, or a transformers configuration.
        norm_eps: The epsilon of all its LayerNorms.
        head: The head, where it is not the library's own.
        pooling: "token+avg" gives the head the class token beside the mean patch token.
    """

    name: str
    arguments: dict[str, Any]
    norm_eps: float | None = None
    library: Library = "timm"
    head: Head | None = None
    pooling: Literal["token+avg"] | None = None

    def __post_init__(self) -> None:
        if not 0 <= (self.norm_eps or 0) <= 1:
            raise InputError(f"A model's norm_eps is from 0 to 1, not {self.norm_eps}.")


@dataclass(frozen=True)
class Preprocessing:
    """The steps from an image to a model's input. All but the last two are timm's evaluation transform.

    Attributes:
        input_size: The channels, the height and the width.
        mean: Empty, as is `std`, if only the size is known and the user's own code makes the inputs.
        bgr: Whether the colours are reversed, before `mean` and `std` apply.
        white_level: The value of white in an image of over 8 bits, unless that is the format's greatest.
    """

    input_size: tuple[int, int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_pct: float = 1.0
    crop_mode: CropMode = "center"
    interpolation: str = "bicubic"
    bgr: bool | None = None
    white_level: float | None = None

    def __post_init__(self) -> None:
        channels = self.input_size[0]
        if {len(self.mean), len(self.std)} not in ({channels}, {0}) or min(self.std, default=1) <= 0:
            raise InputError(f"--mean and --std need 1 or {channels} values each, and --std must be above 0.")
        if self.white_level is not None and not 0 < self.white_level < math.inf:
            raise InputError(f"--white-level is a value above 0, such as 4095, not {self.white_level}.")
        if not all(map(math.isfinite, (*self.mean, *self.std))):
            raise InputError("--mean and --std must be finite numbers, such as 0.5.")
        if self.interpolation not in INTERPOLATIONS or min(self.input_size) < 1:
            raise InputError(f"Images cannot be resized to {self.input_size} by {self.interpolation!r}.")
        if not MIN_CROP <= self.crop_pct <= MAX_CROP:
            raise InputError(f"--crop-pct is a share, from {MIN_CROP} to {MAX_CROP}, not {self.crop_pct}.")
        if (side := max(self.input_size)) > MAX_SIDE or side / self.crop_pct > 2 * MAX_SIDE:
            raise InputError(
                f"The images would be {side:,} pixels wide, after a crop of {self.crop_pct:g}. A model may "
                f"take {MAX_SIDE:,} at most, and twice that before the crop. Check --img-size and --crop-pct."
            )

    @property
    def size_only(self) -> "Preprocessing":
        return Preprocessing(self.input_size, (), ())

    def at(self, image_size: int | None) -> "Preprocessing":
        return replace(self, input_size=(self.input_size[0], image_size, image_size)) if image_size else self


@dataclass(frozen=True)
class StudentSource:
    """The pretrained model that was distilled in the user's place, and the licence that it states."""

    name: str
    licence: str | None = None


@dataclass(frozen=True)
class ModelCard:
    """The card of a model whose images vitprune prepares.

    `class_ids` are folder names, in the order of the logits; `labels` are the names to show.
    `architecture` is the dense model's, and `preprocessing` has the plan's image size.
    With `own_transform`, the user's own code makes the inputs, and `preprocessing` has only their size.
    With `is_stock`, the model has its library's own layers, at the widths that its weights show.
    With `resizes_inside`, the model takes the dense model's images, and resizes them to the plan's size.
    With `floors_crop`, the centre crop's offset is rounded down, as in transformers.
    With `student`, the architecture is that model's, and not the user's.
    With `fallback_threshold`, an image with a smaller margin goes on to the model in the folder `FALLBACK`.
    """

    architecture: Architecture
    plan: Plan
    drops_dead_tokens: bool
    preprocessing: Preprocessing
    class_ids: tuple[str, ...]
    labels: tuple[str, ...]
    task: TaskName = "classify"
    own_transform: bool = False
    is_stock: bool = False
    floors_crop: bool = False
    resizes_inside: bool = False
    student: StudentSource | None = None
    fallback_threshold: float | None = None

    def __post_init__(self) -> None:
        if len(self.labels) != len(self.class_ids):
            raise InputError("A model needs as many labels as class_ids.")

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.preprocessing.input_size

    @property
    def custom_class(self) -> str | None:
        return self.architecture.name if self.architecture.library == "custom" else None

    def pruned(self, plan: Plan) -> "ModelCard":
        return replace(
            self,
            plan=plan,
            preprocessing=self.preprocessing.at(None if self.resizes_inside else plan.image_size),
        )

    def converted(self, plan: Plan) -> "ModelCard":
        """The card of the dense model itself, at the plan's precisions."""
        return replace(self, plan=plan, is_stock=True, drops_dead_tokens=False)


@dataclass(frozen=True)
class ModuleCard:
    """The card of a module that takes ready tensors. Only the user's code can make its class, `module`."""

    module: str
    input_shape: tuple[int, ...]
    plan: Plan
    class_ids: tuple[str, ...]
    task: TaskName = "classify"
    is_stock: bool = True

    # Such a module has neither.
    student: ClassVar[None] = None
    fallback_threshold: ClassVar[None] = None

    @property
    def drops_dead_tokens(self) -> bool:
        return False

    @property
    def custom_class(self) -> str:
        return self.module

    def pruned(self, plan: Plan) -> "ModuleCard":
        return replace(self, plan=plan)

    def converted(self, plan: Plan) -> "ModuleCard":
        return replace(self, plan=plan, is_stock=True)


Card = ModelCard | ModuleCard
