"""Load: the dense model, and its images in three splits."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from torch import nn

from vitprune.core.card import ModelCard, Preprocessing
from vitprune.core.config import DEFAULT_MODEL, Config
from vitprune.core.errors import DownloadError, InputError
from vitprune.core.plan import Plan
from vitprune.core.profile import Deployment, Layout
from vitprune.core.progress import Progress
from vitprune.core.result import ImageCounts
from vitprune.inputs import architecture, models
from vitprune.inputs.checking import Stream
from vitprune.inputs.checkpoints import class_count
from vitprune.inputs.classes import Classes, classes_for
from vitprune.inputs.datasets import read_dataset, read_digits
from vitprune.inputs.images import ImageSet, Transform
from vitprune.inputs.sources import list_images
from vitprune.inputs.splits import Splits
from vitprune.pruning.cut import NO_SETTINGS, Surgeon
from vitprune.pruning.families import adapt, has_family, supported
from vitprune.pruning.metrics import Metric
from vitprune.pruning.sizes import describe_layout, fingerprint
from vitprune.stages.demo import train_small_vit
from vitprune.stages.saved import surgeon_for

# The digits have 8 by 8 pixels, so more tokens would only cost time.
DEMO_IMAGE_SIZE = 56
DIGESTED_IMAGES = 16


@dataclass(frozen=True)
class Inputs:
    """`card` describes the dense model. With `needs_head`, its head is sized but not yet fitted."""

    model_name: str
    data_name: str
    fingerprint: str
    data_digest: str
    dense: nn.Module
    card: ModelCard
    deployment: Deployment
    needs_head: bool
    order_is_assumed: bool
    calibration: ImageSet
    selection: ImageSet
    test: ImageSet
    counts: ImageCounts
    splits: Splits

    @property
    def metric(self) -> str:
        if self.card.task == "features":
            return "similarity"
        return "top1" if self.test.labels[0] >= 0 else "agreement"

    @property
    def has_own_classes(self) -> bool:
        """A head that is fitted to the labels cannot have them in another order."""
        return self.metric == "top1" and not self.needs_head

    @property
    def inputs_digest(self) -> str:
        """Of the weights, the images and the order of the classes."""
        inputs = ascii((self.fingerprint, self.data_digest, self.card.class_ids))
        return hashlib.sha256(inputs.encode()).hexdigest()[:16]

    @property
    def input_size(self) -> tuple[int, int, int]:
        return self.card.preprocessing.input_size


@dataclass(frozen=True)
class Workload(Inputs):
    """The inputs of ViTPrune-v0."""

    surgeon: Surgeon
    layout: Layout


SomeInputs = TypeVar("SomeInputs", bound=Inputs)


@dataclass(frozen=True)
class Objects:
    """What a caller in Python gives in place of flags. The benchmarks give `dataset` as ready `Splits`."""

    module: nn.Module | None = None
    dataset: Any = None
    transform: Transform | None = None
    metric: Metric | None = None


def load(config: Config, deployment: Deployment, progress: Progress, given: Objects = Objects()) -> Workload:
    inputs = read_inputs(config, deployment, progress, given, supported)
    if config.varies_setting and not adapt(inputs.dense).takes_settings:
        raise InputError(f"{NO_SETTINGS} Leave out --levers.")
    surgeon = surgeon_for(inputs.dense, inputs.card)
    layout = describe_layout(surgeon, inputs.input_size)
    return Workload(**vars(replace(inputs, dense=surgeon.dense)), surgeon=surgeon, layout=layout)


def given_splits(config: Config, progress: Progress, given: Objects) -> Splits:
    splits = _open_splits(config, progress) if given.dataset is None else given.dataset
    return splits if isinstance(splits, Splits) else read_dataset(splits)


def read_inputs(
    config: Config, deployment: Deployment, progress: Progress, given: Objects, check: models.Check
) -> Inputs:
    splits = as_read = given_splits(config, progress, given)
    name, source = _load_model(config, given.module, splits, progress, check)
    if config.img_size:
        source = models.resized(source, config.img_size)
    preprocessing = _override(source.preprocessing, config)
    if transform := given.transform:
        splits = splits.mapped(lambda example: example.transformed(transform, preprocessing.input_size[0]))

    dense, weights_id = source.module, fingerprint(source.module)
    classes = _classes(config, source, splits, progress)
    if classes.needs_new_head or not classes.ids:
        dense.reset_classifier(len(classes.ids))
    card = ModelCard(
        architecture.describe(dense),
        Plan(),
        drops_dead_tokens=config.task == "classify",
        preprocessing=preprocessing,
        class_ids=classes.ids,
        labels=classes.labels,
        task=config.task,
        own_transform=bool(transform),
    )
    calibration, selection, test = (ImageSet(part, preprocessing, classes.ids) for part in splits.parts)
    return Inputs(
        model_name=name,
        data_name=splits.name,
        fingerprint=weights_id,
        data_digest=splits.digest
        + (_pixels_digest(selection) if given.dataset is not None or transform else ""),
        dense=dense.to(deployment.device).requires_grad_(False),
        card=card,
        deployment=deployment,
        needs_head=classes.needs_new_head,
        order_is_assumed=classes.order_is_assumed,
        calibration=calibration,
        selection=selection,
        test=test,
        counts=ImageCounts(len(calibration), len(selection), len(test), len(splits.skipped)),
        splits=as_read,
    )


def read_splits(config: Config, progress: Progress) -> Splits:
    """With every test image checked, however large the data."""
    splits = _open_splits(config, progress)
    places = _check_test(splits, progress)
    return splits if places is None else replace(splits, test=[splits.test[place] for place in places])


def with_checked_test(workload: SomeInputs, progress: Progress) -> SomeInputs:
    """Of a large data set, leaves out the damaged test images, and counts all that were met so far."""
    if (places := _check_test(workload.splits, progress)) is None:
        return workload
    counts = replace(workload.counts, test=len(places), skipped=len(workload.splits.skipped))
    return replace(workload, test=workload.test.only(places), counts=counts)


def _open_splits(config: Config, progress: Progress) -> Splits:
    splits = list_images(config.data, progress).split() if config.data else read_digits()
    _note_repeats(splits, progress)
    return splits


def _check_test(splits: Splits, progress: Progress) -> list[int] | None:
    """The places of the readable test images, or None if all were checked at the start."""
    if not isinstance(splits.test, Stream):
        return None
    places = splits.test.readable_places()
    _note_repeats(splits, progress, "Of the images read so far, ")
    return places


def _note_repeats(splits: Splits, progress: Progress, opening: str = "") -> None:
    if repeats := splits.repeats():
        progress.note(
            f"{opening}{len(repeats)} image(s) stand in two splits, such as {repeats[0][0].name} and "
            f"{repeats[0][1].name}. That flatters the measured accuracy: remove the copies."
        )


def _pixels_digest(images: ImageSet) -> str:
    """Of the first few images as the model gets them; empty if they are augmented at random."""
    once, again = (images.batch(DIGESTED_IMAGES).detach().cpu().numpy().tobytes() for _ in range(2))
    return hashlib.sha256(once).hexdigest()[:16] if once == again else ""


def _classes(config: Config, source: models.SourceModel, splits: Splits, progress: Progress) -> Classes:
    if config.task == "features":
        return Classes((), ())
    if has_family(source.module) and not adapt(source.module).pools:
        raise InputError(
            "The model pools no tokens, so it cannot classify. Set global_pool to token or avg, "
            "or give --task features."
        )
    head_size = class_count(source.module.state_dict(), source.module)
    return classes_for(splits, head_size, source.label_names, progress.note, config.class_map)


def _load_model(
    config: Config, module: nn.Module | None, splits: Splits, progress: Progress, check: models.Check
) -> tuple[str, models.SourceModel]:
    if module is not None:
        return type(module).__name__, models.adopt(module, check)
    name, is_demo = config.model or DEFAULT_MODEL, not config.names_inputs
    request = models.ModelRequest(
        name, config.checkpoint, config.model_kwargs, config.img_size, config.use_ema
    )
    try:
        source = models.load_model(request, check, progress.note)
    except DownloadError:
        if not is_demo:
            raise
        progress.note(f"{name} cannot be downloaded, so a small ViT is trained on the digits instead.")
        return "small-vit", train_small_vit(splits, progress)
    if is_demo:
        source = source if config.img_size else models.resized(source, DEMO_IMAGE_SIZE)
        source = replace(source, preprocessing=replace(source.preprocessing, crop_pct=1.0))
    return name, source


def _override(preprocessing: Preprocessing, config: Config) -> Preprocessing:
    def per_channel(given: tuple[float, ...] | None, default: tuple[float, ...]) -> tuple[float, ...]:
        return default if given is None else given * len(default) if len(given) == 1 else given

    return replace(
        preprocessing,
        crop_pct=preprocessing.crop_pct if config.crop_pct is None else config.crop_pct,
        mean=per_channel(config.mean, preprocessing.mean),
        std=per_channel(config.std, preprocessing.std),
    )
