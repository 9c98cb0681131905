"""The delivered model's files: writing them, and opening them again."""

import copy
from dataclasses import replace
from pathlib import Path

from torch import nn

from vitprune.core.card import CARD, ONNX, WEIGHTS, Card, ModelCard, ModuleCard
from vitprune.core.errors import InputError
from vitprune.core.storage import read_json, read_object, write_json
from vitprune.inputs.architecture import build
from vitprune.inputs.checkpoints import load_exactly
from vitprune.inputs.weight_files import read_file
from vitprune.outputs.run_folder import PLAN
from vitprune.pruning.families.backbone import Backbone
from vitprune.pruning.pruner import Pruner
from vitprune.pruning.width.channels import shaped_like
from vitprune.runtimes.eager import TorchEngine


def with_task(dense: nn.Module, card: ModelCard) -> nn.Module:
    return Backbone(dense) if card.task == "features" else dense


def write_weights(folder: Path, model: nn.Module, card: Card) -> None:
    """Writes all that `vitprune.load` needs. The card comes last, so it never describes other weights."""
    for outdated in (CARD, ONNX):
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
        raise InputError(
            f"{run} holds a {card.module}, which only your code can make. "
            f"Open it with vitprune.load(run, dense={card.module}(...)), or run its {ONNX}."
        )
    return card


def read_model(run: Path, dense: nn.Module | None = None) -> nn.Module:
    card = read_card(run) if dense is None else read_any_card(run)
    if isinstance(card, ModelCard):
        model = with_task(build(card.architecture), card)
        if not card.is_stock:
            model = Pruner(model, card.drops_dead_tokens).prune(replace(card.plan, widths=None))
    elif isinstance(dense, nn.Module):
        model = copy.deepcopy(dense).cpu().float().eval()
    else:
        raise InputError(f"dense must be a {card.module}, not a {type(dense).__name__}.")
    weights = read_file(run / WEIGHTS)
    if card.plan.widths:
        model = shaped_like(model, weights)
    load_exactly(model, weights, run / WEIGHTS)
    return model
