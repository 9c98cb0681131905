"""The delivered model's files: writing them, and opening them again."""

from pathlib import Path

from torch import nn

from vitprune.core.card import ModelCard
from vitprune.core.errors import InputError
from vitprune.core.storage import atomic_path, read_json, to_json, write_json
from vitprune.inputs.architecture import build
from vitprune.inputs.checkpoints import load_exactly, read_weights
from vitprune.outputs.run_folder import CARD, ONNX, PLAN, WEIGHTS, RunFolder
from vitprune.pruning.cut import Surgeon
from vitprune.pruning.sizes import serialised
from vitprune.runtimes import onnx


def write_model(folder: RunFolder, model: nn.Module, card: ModelCard) -> None:
    folder.write_bytes(WEIGHTS, serialised(model))
    write_json(folder.path / CARD, card)
    write_json(folder.path / PLAN, card.plan)
    with atomic_path(folder.path / ONNX) as scratch:
        onnx.export(read_model(folder.path), card.preprocessing.input_size, scratch, {CARD: to_json(card)})


def read_card(run: Path) -> ModelCard:
    if not (run / CARD).is_file():
        fault = f"has no {CARD}" if run.is_dir() else "is not a folder"
        raise InputError(f"{run} {fault}. Give the folder of a finished run.")
    return read_json(run / CARD, ModelCard)


def read_model(run: Path) -> nn.Module:
    card = read_card(run)
    model = Surgeon(build(card.architecture), card.drops_dead_tokens).blank(card.plan)
    load_exactly(model, read_weights(run / WEIGHTS), run / WEIGHTS)
    return model
