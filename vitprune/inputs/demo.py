"""The model of a run without arguments, for a machine that cannot download the default one."""

import torch
from torch.nn import functional
from torch.utils.data import DataLoader

from vitprune.core.card import Architecture, Preprocessing
from vitprune.core.progress import Progress
from vitprune.inputs.architecture import PLAIN_VIT, build
from vitprune.inputs.images import ImageSet
from vitprune.inputs.source_model import SourceModel
from vitprune.inputs.splits import Splits

EPOCHS = 20
ARGUMENTS = {"img_size": 16, "patch_size": 4, "embed_dim": 96, "depth": 8, "num_heads": 3}


def train_small_vit(digits: Splits, progress: Progress) -> SourceModel:
    """Trains on the calibration split alone."""
    model = build(Architecture(PLAIN_VIT, {**ARGUMENTS, "num_classes": len(digits.class_ids)}))
    side = ARGUMENTS["img_size"]
    preprocessing = Preprocessing((3, side, side), mean=(0.3,) * 3, std=(0.35,) * 3)
    loader = DataLoader(
        ImageSet(digits.calibration, preprocessing, digits.class_ids), batch_size=32, shuffle=True
    )
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, max_lr=1e-3, total_steps=EPOCHS * len(loader))
    for _ in progress.track("Training a small ViT", range(EPOCHS)):
        for images, labels in loader:
            functional.cross_entropy(model(images), labels, label_smoothing=0.1).backward()
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
    return SourceModel(model, preprocessing)
