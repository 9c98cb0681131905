"""The delivered model's files: writing them, and opening them again."""

import copy
from dataclasses import replace
from pathlib import Path

from torch import nn

from vitprune.core.card import Card, ModelCard, ModuleCard
from vitprune.core.errors import InputError
from vitprune.core.storage import atomic_path, read_json, read_object, to_json, write_json
from vitprune.inputs.architecture import build
from vitprune.inputs.checkpoints import load_exactly
from vitprune.inputs.weight_files import read_file
from vitprune.outputs.run_folder import CARD, ONNX, PLAN, WEIGHTS, RunFolder
from vitprune.pruning.cut import Surgeon
from vitprune.pruning.families.backbone import Backbone
from vitprune.pruning.sizes import serialised
from vitprune.pruning.width.narrow import shrink_to
from vitprune.runtimes import onnx


def surgeon_for(dense: nn.Module, card: ModelCard) -> Surgeon:
    return Surgeon(Backbone(dense) if card.task == "features" else dense, card.drops_dead_tokens)


def write_weights(folder: RunFolder, model: nn.Module, card: Card) -> None:
    """All that `vitprune.load` needs. The card comes last, so that it never describes other weights."""
    for outdated in (CARD, ONNX):
        (folder.path / outdated).unlink(missing_ok=True)
    folder.write_bytes(WEIGHTS, serialised(model))
    write_json(folder.path / PLAN, card.plan)
    write_json(folder.path / CARD, card)


def write_model(folder: RunFolder, model: nn.Module, card: ModelCard) -> None:
    write_weights(folder, model, card)
    input_size, output = card.preprocessing.input_size, "features" if card.task == "features" else "logits"
    with atomic_path(folder.path / ONNX) as scratch:
        onnx.export(read_model(folder.path), input_size, scratch, {CARD: to_json(card)}, output)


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
        model = build(card.architecture)
        if not card.is_stock:
            model = surgeon_for(model, card).blank(replace(card.plan, widths=None, precisions=None))
    elif isinstance(dense, nn.Module):
        model = copy.deepcopy(dense).cpu().float().eval()
    else:
        raise InputError(f"dense must be a {card.module}, not a {type(dense).__name__}.")
    weights = read_file(run / WEIGHTS)
    if card.plan.widths:
        shrink_to(model, weights)
    load_exactly(model, weights, run / WEIGHTS)
    return model
