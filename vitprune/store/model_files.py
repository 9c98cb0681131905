"""The delivered model's files: writing them, and opening them again."""

from dataclasses import asdict, replace
from pathlib import Path

from torch import nn

from vitprune.core.card import CARD, FALLBACK, ONNX, OPENVINO, WEIGHTS, Card, ModelCard, ModuleCard
from vitprune.core.errors import InputError
from vitprune.core.plan import Plan
from vitprune.core.storage import read_json, read_object, write_json
from vitprune.models import sources as models
from vitprune.models.architecture import build
from vitprune.models.checkpoints import load_exactly
from vitprune.models.modules import keep_batch_axis
from vitprune.models.weight_files import read_file
from vitprune.pruning.fallback import WithFallback
from vitprune.pruning.families import mark_custom
from vitprune.pruning.families.backbone import Backbone
from vitprune.pruning.pruner import Pruner
from vitprune.pruning.width.channels import shaped_like
from vitprune.runtimes.eager import TorchEngine
from vitprune.store.card_check import (
    as_card_error,
    check_against_weights,
    check_outputs,
    stored_shapes,
)
from vitprune.store.integrity import check_files
from vitprune.store.run_folder import PLAN


def with_task(dense: nn.Module, card: ModelCard) -> nn.Module:
    return Backbone(dense) if card.task == "features" else dense


def write_weights(folder: Path, model: nn.Module, card: Card) -> None:
    """Writes all that `vitprune.load` needs. The card comes last, so it never describes other weights."""
    for outdated in (CARD, ONNX, OPENVINO):
        (folder / outdated).unlink(missing_ok=True)
    TorchEngine(model).save(folder / WEIGHTS, {})
    write_json(folder / PLAN, card.plan)
    write_json(folder / CARD, card)


def read_any_card(run: Path) -> Card:
    if not (run / CARD).is_file():
        fault = f"has no {CARD}" if run.is_dir() else "is not a folder"
        raise InputError(f"{run} {fault}. Give the folder of a finished run.")
    if "module" in read_object(run / CARD):
        return read_json(run / CARD, ModuleCard)
    return read_json(run / CARD, ModelCard)


def read_card(run: Path) -> ModelCard:
    if isinstance(card := read_any_card(run), ModuleCard):
        raise _needs_dense(run, card)
    return card


def read_model(run: Path, dense: nn.Module | None = None) -> nn.Module:
    """The delivered model. One that takes images carries its labels and preprocessing, as timm's do."""
    card, shapes = read_any_card(run), stored_shapes(run)
    if isinstance(card, ModelCard) and not card.custom_class:
        with as_card_error(run):
            check_against_weights(card, shapes)
            model = _with_weights(with_task(build(card.architecture), card), card, run)
            check_outputs(model, card)
    elif isinstance(dense, nn.Module):
        model = models.unfrozen_copy(dense := models.unwrapped(dense)).cpu().float()
        keep_batch_axis(model, card.input_shape)
        if not (card.is_stock or models.is_library_model(dense)):
            mark_custom(model, card.input_shape)
        models.refreeze(model := _with_weights(model, card, run), dense)
    elif dense is None:
        raise _needs_dense(run, card)
    else:
        raise InputError(f"dense must be a {card.custom_class}, not a {type(dense).__name__}.")
    if isinstance(card, ModelCard):
        _set_pretrained_cfg(model, card)
    return model


def read_delivered(run: Path, dense: nn.Module | None = None) -> nn.Module:
    """Returns `read_model`'s model, with the one that it passes images on to, if it has a fallback."""
    model, card = read_model(run, dense), read_any_card(run)
    if not (isinstance(card, ModelCard) and card.fallback_threshold):
        return model
    check_files(run, (CARD, WEIGHTS), f"{FALLBACK}/")
    pair = WithFallback(model, read_model(run / FALLBACK, dense), card.fallback_threshold).eval()
    _set_pretrained_cfg(pair, card)
    return pair


def _with_weights(model: nn.Module, card: Card, run: Path) -> nn.Module:
    # The widths follow from the weights, and the module is in float.
    if (plan := replace(card.plan.in_float, widths=None)) != Plan() or not card.is_stock:
        model = Pruner(model, card.drops_dead_tokens, input_shape=card.input_shape).prune(plan)
    weights = read_file(run / WEIGHTS)
    if card.plan.widths:
        model = shaped_like(model, weights)
    load_exactly(model, weights, run / WEIGHTS)
    return model


def _set_pretrained_cfg(model: nn.Module, card: ModelCard) -> None:
    """`timm.data.resolve_model_data_config` reads it, and would find the architecture's defaults."""
    inherited = getattr(model, "pretrained_cfg", {})
    config = {key: inherited[key] for key in ("architecture", "classifier", "first_conv") if key in inherited}
    config |= {key: each for key, each in asdict(card.preprocessing).items() if each is not None}
    config |= {"label_names": list(card.labels), "task": card.task}
    vars(model).update(pretrained_cfg=config, default_cfg=config)


def _needs_dense(run: Path, card: Card) -> InputError:
    return InputError(
        f"{run} holds a {card.custom_class}, which only your code can make. "
        f"Open it with vitprune.load(run, dense={card.custom_class}(...)), or run its {ONNX}."
    )
