"""The dense model of a run, with the preprocessing that its flags set."""

from dataclasses import replace

from torch import distributed, nn

from vitprune.core.card import CROP_MODES, ModelCard, Preprocessing
from vitprune.core.config import AUTO, DEFAULT_MODEL, DEPTH_ENV, Config
from vitprune.core.errors import DownloadError, InputError
from vitprune.core.progress import Progress
from vitprune.data.datasets import read_digits
from vitprune.models import sources as models
from vitprune.models.demo import finetune, train_small_vit
from vitprune.models.source_model import ModelRequest, SourceModel
from vitprune.models.timm_models import resized
from vitprune.pruning.families import adapt, check_unpruned
from vitprune.store.bundled import open_profile

# The digits have 8 by 8 pixels, so more tokens would only cost time.
DEMO_IMAGE_SIZE = 56


def open_model(config: Config, module: nn.Module | None, progress: Progress) -> tuple[str, SourceModel]:
    """A library's model and its name."""
    name = (config.model or DEFAULT_MODEL) if module is None else type(module).__name__
    request = ModelRequest(
        name=name,
        checkpoint=config.checkpoint,
        arguments=config.model_kwargs,
        image_size=config.img_size,
        use_ema=config.use_ema,
        head_activation=config.head_activation,
        needs_processor=not (config.in_memory_transform or (config.mean and config.std)),
    )
    is_demo = not config.names_inputs
    try:
        if module is None:
            source = models.load_model(
                request, lambda model: check_prunable(model, name, config), progress.note
            )
        else:
            check_unpruned(module)
            source = models.adopt(module, request, progress.note)
    except DownloadError:
        if not is_demo:
            raise
        progress.note(f"{name} cannot be downloaded, so a small ViT is trained on the digits instead.")
        name, source, is_demo = "small-vit", train_small_vit(read_digits(), progress), False
    check_prunable(source.module, name, config)
    if size := config.img_size or (DEMO_IMAGE_SIZE if is_demo else None):
        source = resized(source, size)
    if is_demo:
        source = replace(source, preprocessing=replace(source.preprocessing, crop_pct=1.0))
    source = with_flags(source, config)
    if is_demo and _finetunes_demo(config):
        return f"{name}, finetuned", finetune(source, read_digits(), progress)
    return name, source


def _finetunes_demo(config: Config) -> bool:
    """Not where flags choose the model, nor where other processes or a profile need the published weights."""
    chooses_model = config.checkpoint or config.img_size or config.task not in (AUTO, "classify")
    profile = config.profile and open_profile(config.profile, config.env)
    is_shared = config.storage or distributed.is_torchelastic_launched()
    needs_published = is_shared or (profile and profile.model == DEFAULT_MODEL)
    return not (chooses_model or needs_published)


def check_prunable(model: nn.Module, name: str, config: Config) -> None:
    check_unpruned(model)
    if config.env == DEPTH_ENV and not config.student:
        try:
            adapt(model).check()
        except InputError as error:
            raise InputError(f"{config.env} cannot prune {name}. {error}") from error


def with_flags(source: SourceModel, config: Config) -> SourceModel:
    """The model with the preprocessing that the flags give, which is then no longer assumed."""

    def per_channel(given: tuple[float, ...] | None, default: tuple[float, ...]) -> tuple[float, ...]:
        return default if given is None else given * len(default) if len(given) == 1 else given

    own = source.preprocessing
    # A squashed or padded image is not cropped as well, unless that is asked for.
    usual_crop = 1.0 if config.resize in ("squash", "pad") else own.crop_pct
    preprocessing = replace(
        own,
        crop_pct=usual_crop if config.crop_pct is None else config.crop_pct,
        crop_mode=CROP_MODES[config.resize] if config.resize else own.crop_mode,
        mean=per_channel(config.mean, own.mean),
        std=per_channel(config.std, own.std),
        bgr=config.bgr or own.bgr,
        white_level=config.white_level,
    )
    given = {
        "size": config.img_size,
        "crop": config.crop_pct or config.resize in ("squash", "pad"),
        "resize": config.resize,
        "colours": config.bgr,
        "normalisation": config.mean and config.std,
    }
    assumed = frozenset(part for part in source.assumed if not given[part])
    return replace(source, preprocessing=preprocessing, assumed=assumed)


def preprocessing_note(card: ModelCard, assumed: frozenset[str]) -> str:
    if card.own_transform:
        return "Preprocessing: your own, which cannot be stored, so the run has no predict.py."
    parts = _in_words(card.preprocessing)
    listed = "; ".join(text + " (assumed)" * (part in assumed) for part, text in parts.items())
    return f"Preprocessing: {listed}."


def _in_words(preprocessing: Preprocessing) -> dict[str, str]:
    channels, height, width = preprocessing.input_size
    mean, std = (
        " ".join(f"{each:.4g}" for each in values) for values in (preprocessing.mean, preprocessing.std)
    )
    resize = {"center": "of the shorter side", "squash": "of both sides", "border": "of the longer side"}
    colours = {1: "grey", 3: "BGR" if preprocessing.bgr else "RGB"}[channels]
    return {
        "size": f"{height}x{width}",
        "colours": colours,
        **({"range": f"white at {preprocessing.white_level:g}"} if preprocessing.white_level else {}),
        "resize": f"{preprocessing.interpolation} resize {resize[preprocessing.crop_mode]}",
        "crop": f"centre crop {preprocessing.crop_pct:.3g}",
        "normalisation": f"mean {mean}, std {std}",
    }
