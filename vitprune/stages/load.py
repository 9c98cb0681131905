"""Load: the dense model, and its images in three splits."""

from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from vitprune.core.card import ModelCard, Preprocessing
from vitprune.core.config import DEFAULT_MODEL, Config
from vitprune.core.errors import DownloadError
from vitprune.core.plan import Plan
from vitprune.core.profile import Deployment, Layout
from vitprune.core.progress import Progress
from vitprune.core.result import ImageCounts
from vitprune.inputs import architecture, models
from vitprune.inputs.classes import classes_for
from vitprune.inputs.datasets import read_dataset, read_digits
from vitprune.inputs.folders import read_folder
from vitprune.inputs.images import ImageSet
from vitprune.inputs.splits import Splits
from vitprune.pruning.cut import Surgeon
from vitprune.pruning.families import vit
from vitprune.pruning.sizes import describe_layout, fingerprint
from vitprune.stages.demo import train_small_vit

# The digits have 8 by 8 pixels, so more tokens would only cost time.
DEMO_IMAGE_SIZE = 56
SKIPPED_FILES_NAMED = 5


@dataclass(frozen=True)
class Workload:
    """`card` describes the dense model. With `needs_head`, its head is sized but not yet fitted."""

    model_name: str
    data_name: str
    fingerprint: str
    surgeon: Surgeon
    layout: Layout
    card: ModelCard
    deployment: Deployment
    needs_head: bool
    calibration: ImageSet
    selection: ImageSet
    test: ImageSet
    counts: ImageCounts

    @property
    def metric(self) -> str:
        return "top1" if self.test.labels[0] >= 0 else "agreement"

    @property
    def input_size(self) -> tuple[int, int, int]:
        return self.card.preprocessing.input_size


def load(
    config: Config, deployment: Deployment, module: nn.Module | None, dataset: Any, progress: Progress
) -> Workload:
    """`module` and `dataset`, where given, take the place of the config's model and data.

    The benchmarks give `dataset` as ready `Splits`.
    """
    splits = read_splits(config, progress) if dataset is None else dataset
    splits = splits if isinstance(splits, Splits) else read_dataset(splits)
    name, source = _load_model(config, module, splits, progress)
    if config.img_size:
        source = models.resized(source, config.img_size)
    preprocessing = _override(source.preprocessing, config)

    dense = source.module
    weights_id = fingerprint(dense)
    head_size = vit.heads(dense)[0].out_features if vit.heads(dense) else 0
    classes = classes_for(splits, head_size, source.label_names, progress.note)
    if classes.needs_new_head:
        dense.reset_classifier(len(classes.ids))
    card = ModelCard(architecture.describe(dense), Plan(), True, preprocessing, classes.ids, classes.labels)
    surgeon = Surgeon(dense.to(deployment.device).requires_grad_(False), card.drops_dead_tokens)

    sets = [
        ImageSet(split, preprocessing, classes.ids)
        for split in (splits.calibration, splits.selection, splits.test)
    ]
    calibration, selection, test = sets
    return Workload(
        model_name=name,
        data_name=splits.name,
        fingerprint=weights_id,
        surgeon=surgeon,
        layout=describe_layout(surgeon, preprocessing.input_size),
        card=card,
        deployment=deployment,
        needs_head=classes.needs_new_head,
        calibration=calibration,
        selection=selection,
        test=test,
        counts=ImageCounts(len(calibration), len(selection), len(test), len(splits.skipped)),
    )


def read_splits(config: Config, progress: Progress) -> Splits:
    splits = read_folder(config.data, progress) if config.data else read_digits()
    note_skipped(splits.skipped, progress)
    return splits


def note_skipped(skipped: tuple[str, ...], progress: Progress) -> None:
    if skipped:
        more = ", ..." if len(skipped) > SKIPPED_FILES_NAMED else ""
        progress.note(
            f"Skipped {len(skipped)} unreadable image(s): {', '.join(skipped[:SKIPPED_FILES_NAMED])}{more}"
        )


def _load_model(
    config: Config, module: nn.Module | None, splits: Splits, progress: Progress
) -> tuple[str, models.SourceModel]:
    if module is not None:
        return type(module).__name__, models.adopt(vit.supported(module))
    name, is_demo = config.model or DEFAULT_MODEL, not config.names_inputs
    try:
        source = models.load_model(name, config.checkpoint, config.model_kwargs, vit.supported, progress.note)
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
