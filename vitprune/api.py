"""The functions that `import vitprune` offers."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from vitprune.core.card import CARD, WEIGHTS, ModelCard
from vitprune.core.config import METRIC_CHOICES, OWN_SEARCHER, Config
from vitprune.core.copying import copy_module
from vitprune.core.errors import InputError, first_line
from vitprune.core.flags import split_names
from vitprune.core.leaderboard import Leaderboard, LeaderboardFlags
from vitprune.core.plan import Plan
from vitprune.core.progress import SILENT, Progress
from vitprune.core.result import Result
from vitprune.core.storage import coerce
from vitprune.data.images import Transform, resize
from vitprune.models.architecture import input_size
from vitprune.models.sources import as_prunable, is_library_model
from vitprune.pruning.families import adapt, has_family, mark_custom
from vitprune.pruning.metrics import Metric
from vitprune.pruning.pruner import Pruner
from vitprune.pruning.repair.residual import dense_trace, fit_replacements, repair_stream
from vitprune.pruning.unfused import fuse_pairs, unfuse
from vitprune.pruning.width.selection import ChannelSelector
from vitprune.report.doubt import doubt_about
from vitprune.runtimes.global_state import preserved_state
from vitprune.store.integrity import check_files
from vitprune.store.model_files import read_any_card, read_delivered
from vitprune.workload import Objects

PathLike = str | os.PathLike[str]
NAME_LISTS = ("levers", "compare")


def compress(
    model: nn.Module | PathLike,
    data: Dataset[Any] | PathLike,
    *,
    transform: Transform | None = None,
    metric: str | Metric = "top1",
    progress: Progress = SILENT,
    **options: Any,
) -> Result:
    """A whole run. It searches, prunes, finetunes and verifies, and writes the folder `result.folder`.

    Bad input raises `InputError`. A missed target does not raise: check `result.target_met`.

    Args:
        model: A module, which is left as it is, or anything that `--model` takes. A module is a timm,
            transformers or torchvision model, or your own. One without a vision transformer in it needs
            `env="JointCompress-v0"`.
        data: Anything that `--data` takes, or a Dataset of (image, label) with PIL images or float tensors.
        transform: A function from an image to a tensor, in place of the model's preprocessing. It gets RGB
            images, but those of over 8 bits as they are.
        metric: "top1", "f1", "balanced-accuracy", or a function from the labels and the probabilities of
            all classes, as NumPy arrays, to a number from 0 to 1.
        progress: The receiver of notes, curves and progress.
        options: The flags of `vitprune run`, such as `speedup=1.5` or `batch_size=1`. Beside names,
            `algo` and `compare` take a subclass of `Searcher`, or a trained Stable-Baselines3 agent.
    """
    from vitprune import pipeline

    options |= {name: split_names(options[name]) for name in NAME_LISTS if isinstance(options.get(name), str)}
    agents: dict[str, Any] = {}
    if "algo" in options:
        (options["algo"],) = _searcher_names([options["algo"]], agents)
    if isinstance(options.get("compare"), list | tuple):
        options["compare"] = _searcher_names(options["compare"], agents)
    if isinstance(options.get("plan"), Plan):
        raise InputError("plan is the path of a plan.json here. vitprune.apply takes a Plan itself.")
    module = dataset = None
    if isinstance(model, str | os.PathLike):
        options["model"] = os.fspath(model)
    elif isinstance(model, nn.Module):
        module, options["in_memory_model"] = model, True
    else:
        raise InputError(f"The model must be a name, a path or an nn.Module, not a {type(model).__name__}.")
    if transform is not None and not callable(transform):
        raise InputError(f"transform must be a function from an image to a tensor, not {transform!r}.")
    options["in_memory_transform"] = transform is not None
    if isinstance(data, str | os.PathLike):
        options["data"] = data
    elif data is None:
        raise InputError("The data must be a path or a Dataset, not None.")
    else:
        dataset, options["in_memory_data"] = data, True
    if not (callable(metric) or metric in METRIC_CHOICES):
        raise InputError(f"metric must be a function or one of {METRIC_CHOICES}, not {metric!r}.")
    given = Objects(module, dataset, transform, metric if callable(metric) else None, agents)
    # The default is left out, so that a replay keeps its run's metric.
    options |= {} if metric == "top1" else {"metric": "custom" if given.metric else metric}
    config = Config.of(options)
    if config.metric == "custom" and not given.metric:
        raise InputError("The run to replay had a metric of your own. Give that function again.")
    return pipeline.run(config, progress, given)


def optimize(model: nn.Module | PathLike, data: Dataset[Any] | PathLike, **options: Any) -> Result:
    """`compress` with the defaults of `vitprune optimize`, for the fastest model within 1 point.

    It measures the free conversions first, and delivers one if that meets the target.

    Args:
        model: As for `compress`.
        data: As for `compress`.
        options: Those of `compress`, such as `speedup=3`, `latency_ms=5` or `max_drop=2`.
    """
    return compress(model, data, **options, optimize=True)


@preserved_state()
def leaderboard(
    searchers: Sequence[Any], out: PathLike, *, progress: Progress = SILENT, **options: Any
) -> Leaderboard:
    """Compares searchers on the tables of measured plans, as `vitprune leaderboard` does.

    Args:
        searchers: Names, subclasses of `Searcher`, or Stable-Baselines3 agents that were trained on
            ViTPrune-v0. The first is compared with each other one.
        out: The folder for `leaderboard.json` and its plot.
        progress: The receiver of the progress.
        options: The command's other flags, such as `seeds=10`.
    """
    from vitprune.analysis.leaderboard import run_leaderboard

    agents: dict[str, Any] = {}
    names = split_names(searchers) if isinstance(searchers, str) else _searcher_names(searchers, agents)
    return run_leaderboard(
        coerce(LeaderboardFlags, options | {"searchers": names}), Path(out), progress, agents
    )


@preserved_state()
def load(run: PathLike, dense: nn.Module | None = None, *, as_transformers: bool = False) -> nn.Module:
    """The model that a run delivered, on the CPU, in float32 and in eval mode.

    Its `pretrained_cfg` has the `label_names`, and the preprocessing that timm's `data` module reads.
    It warns of a model that missed its target, or was never tested.

    Args:
        run: The run's folder.
        dense: For a module of your own, one like the original with any weights, which is left as it is.
        as_transformers: Whether to return a `PreTrainedModel`, for `pipeline("image-classification",
            model=model, image_processor=model.image_processor)`.
    """
    check_files(Path(run), (CARD, WEIGHTS))
    model, card = read_delivered(Path(run), dense), read_any_card(Path(run))
    if doubt := doubt_about(Path(run)):
        warnings.warn(f"{run}: {doubt}", stacklevel=3)
    if isinstance(card, ModelCard):
        if card.own_transform:
            text = (
                f"{run} was made with your own transform or tensors. Use those: it stores no preprocessing."
            )
            warnings.warn(text, stacklevel=3)
        elif not as_transformers and (card.preprocessing.bgr or card.preprocessing.white_level):
            warnings.warn(
                f"timm's transform would ignore the bgr or white_level in the pretrained_cfg of {run}. Apply "
                "that first, or give as_transformers=True and use the model's image_processor.",
                stacklevel=3,
            )
    if not as_transformers:
        return model
    if not isinstance(card, ModelCard) or card.own_transform or not card.labels:
        raise InputError(f"as_transformers needs labels and a stored preprocessing, and {run} lacks them.")
    from vitprune.store.transformers_form import PrunedForImageClassification

    return PrunedForImageClassification(model, card, model(torch.zeros(1, *card.input_shape)).numel()).eval()


@preserved_state()
@torch.no_grad()
def apply(dense: nn.Module, plan: Plan, images: Tensor | None = None, *, fuse: bool = True) -> nn.Module:
    """A copy of a model with a plan of either environment applied, in eval mode and in float.

    It keeps the tokens that the head does not read. A plan's precisions apply only in a run's `model.onnx`.

    Args:
        dense: Any module that `compress` takes. A vision transformer of another library becomes timm's.
        plan: The plan, such as `result.plan`.
        images: A few hundred, preprocessed for the dense model, which select the channels and repair the
            copy. Without them the identity replaces each removed GELU, and the model needs finetuning.
        fuse: With False, an FFN without a GELU keeps both its layers, until `vitprune.fuse` joins them.
    """
    if not isinstance(plan, Plan):
        raise InputError(
            f"plan must be a vitprune.Plan, such as Plan(gelu=(2,)), not a {type(plan).__name__}."
        )
    if not isinstance(dense, nn.Module):
        raise InputError(f"The model must be an nn.Module, not a {type(dense).__name__}.")
    model = as_prunable(dense)
    if not (has_family(model) or is_library_model(dense)) and (shape := _input_shape(model, images)):
        mark_custom(model, shape)
    pruner = Pruner(model, input_shape=_input_shape(model, images))
    pruner.check(plan)
    if plan.in_float == Plan():
        return pruner.dense
    pruned = _unrepaired(pruner, plan) if images is None else _repaired(pruner, plan, images)
    if not fuse:
        unfuse(pruned, pruner, plan)
    pruned.eval()
    return pruned


def fuse(model: nn.Module) -> nn.Module:
    """A copy of a model from `apply(..., fuse=False)`, or of one that holds it, with the same outputs.

    Each FFN without a GELU becomes one linear layer, which is where its time is saved.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be an nn.Module, not a {type(model).__name__}.")
    fused = copy_module(model)
    fuse_pairs(fused)
    fused.eval()
    return fused


def _searcher_names(searchers: Sequence[Any], agents: dict[str, Any]) -> tuple[str, ...]:
    """Returns a name for each searcher.

    One that is an object is put into `agents`, under its class's name.
    """

    def name_of(searcher: Any) -> str:
        stem = OWN_SEARCHER + getattr(searcher, "__name__", type(searcher).__name__).lower()
        agents[name := f"{stem}-{len(agents) + 1}" if stem in agents else stem] = searcher
        return name

    return tuple(each if isinstance(each, str) else name_of(each) for each in searchers)


def _input_shape(module: nn.Module, images: Tensor | None) -> tuple[int, ...] | None:
    if isinstance(images, Tensor):
        return tuple(images.shape[1:])
    return next((input_size(each) for each in module.modules() if has_family(each)), None)


def _unrepaired(pruner: Pruner, plan: Plan) -> nn.Module:
    if plan.widths and not (plan.importance == "l1" and is_library_model(pruner.dense)):
        raise InputError("This plan's channels are selected by running the model. Pass images.")
    selector = ChannelSelector(
        pruner, lambda: torch.zeros(2, *input_size(pruner.dense), device=pruner.device)
    )
    return pruner.prune(plan, pruner.identity_replacements(), selector.kept(plan))


def _repaired(pruner: Pruner, plan: Plan, images: Tensor) -> nn.Module:
    if not (torch.is_tensor(images) and images.ndim > 1 and images.is_floating_point() and len(images)):
        raise InputError("images must be a float tensor of shape (images, channels, height, width).")
    images = images.to(next(pruner.dense.parameters()))
    try:
        pruner.dense(images[:1])
    except (AssertionError, RuntimeError, ValueError) as error:
        raise InputError(
            f"The model does not take images of shape {tuple(images.shape)}: {first_line(error)}."
        ) from error
    kept = ChannelSelector(pruner, lambda: images).kept(plan)
    if not (pruner.blocks and (plan.attention or plan.gelu or plan.image_size or plan.merge)):
        return pruner.prune(plan, (), kept, images)
    tokens, size, resized = pruner.family.embed(images), plan.image_size, None
    pruned = pruner.prune(plan, fit_replacements(pruner, tokens), kept, images)
    if size:
        resized = dense_trace(pruner, adapt(pruner.family.stem(size)).embed(resize(images, [size] * 2)))
    repair_stream(pruned, pruner, plan, kept, dense_trace(pruner, tokens), resized)
    return pruned
