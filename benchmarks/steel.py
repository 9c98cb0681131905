"""ResNet-18, finetuned on the train split of the NEU steel surface defects."""

from pathlib import Path

import timm
import torch
from torch.nn import functional
from torch.utils.data import DataLoader

from vitprune.core.card import Preprocessing
from vitprune.core.progress import Progress
from vitprune.core.storage import atomic_path
from vitprune.inputs.images import ImageSet
from vitprune.inputs.sources import list_images
from vitprune.pruning.sizes import serialised

MODEL = "resnet18.a1_in1k"
EPOCHS, BATCH_SIZE, LEARNING_RATE = 3, 16, 1e-3


def finetune(data: Path, checkpoint: Path, progress: Progress) -> None:
    torch.manual_seed(0)
    splits = list_images(data, progress).split()
    model = timm.create_model(MODEL, pretrained=True, num_classes=len(splits.class_ids)).train()
    preprocessing = Preprocessing(**timm.data.resolve_model_data_config(model))
    loader = DataLoader(ImageSet(splits.calibration, preprocessing, splits.class_ids), BATCH_SIZE, True)
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, LEARNING_RATE, epochs=EPOCHS, steps_per_epoch=len(loader)
    )
    for _ in progress.track("Finetuning ResNet-18", range(EPOCHS)):
        for images, labels in loader:
            optimiser.zero_grad()
            logits = model(images.contiguous(memory_format=torch.channels_last))
            functional.cross_entropy(logits, labels).backward()
            optimiser.step()
            schedule.step()
    with atomic_path(checkpoint) as scratch:
        scratch.write_bytes(serialised(model))
