"""The dense model of a run without arguments, trained on the digits' calibration split alone."""

from dataclasses import replace

import torch
from torch.nn import functional
from torch.utils.data import DataLoader

from vitprune.core.card import Architecture, Preprocessing
from vitprune.core.progress import Progress
from vitprune.data.images import ImageSet
from vitprune.data.splits import Splits
from vitprune.models.architecture import PLAIN_VIT, build
from vitprune.models.source_model import SourceModel
from vitprune.models.sources import with_new_head

EPOCHS, FINETUNING_EPOCHS = 20, 3
HEAD_LEARNING_RATE, FINETUNING_LEARNING_RATE = 1e-3, 5e-5
ARGUMENTS = {"img_size": 16, "patch_size": 4, "embed_dim": 96, "depth": 8, "num_heads": 3}


def finetune(backbone: SourceModel, digits: Splits, progress: Progress) -> SourceModel:
    """Every layer trains. Otherwise the pruned model would gain from its finetuning what pruning loses."""
    # Its own seed, so that a profile of this model serves every --seed.
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        source = replace(with_new_head(backbone, len(digits.class_ids)), has_head=True, original=None)
        title = "Finetuning the dense model"
        train(source, digits, FINETUNING_EPOCHS, FINETUNING_LEARNING_RATE, title, progress)
    return source


def train_small_vit(digits: Splits, progress: Progress, **changes: int) -> SourceModel:
    """Returns the model for a machine that cannot download the default one, with any of timm's `changes`."""
    arguments = ARGUMENTS | changes | {"num_classes": len(digits.class_ids)}
    model, side = build(Architecture(PLAIN_VIT, arguments)), arguments["img_size"]
    source = SourceModel(model, Preprocessing((3, side, side), mean=(0.3,) * 3, std=(0.35,) * 3))
    train(source, digits, EPOCHS, HEAD_LEARNING_RATE, "Training a small ViT", progress)
    return source


def train(
    source: SourceModel, digits: Splits, epochs: int, rate: float, title: str, progress: Progress
) -> None:
    """Trains a model in place on the calibration split, on the device that it is on."""
    model = source.module.requires_grad_()
    device = next(model.parameters()).device
    images = ImageSet(digits.calibration, source.preprocessing, digits.class_ids)
    loader = DataLoader(images, batch_size=32, shuffle=True)
    head = set(model.get_classifier().parameters())
    groups = [
        {"params": [each for each in model.parameters() if (each in head) == own]} for own in (False, True)
    ]
    optimiser = torch.optim.AdamW(groups, weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, [rate, HEAD_LEARNING_RATE], epochs * len(loader)
    )
    with progress.task(title, epochs * len(loader)) as advance:
        for pixels, labels in (batch for _ in range(epochs) for batch in loader):
            functional.cross_entropy(
                model(pixels.to(device)), labels.to(device), label_smoothing=0.1
            ).backward()
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
            advance(1)
