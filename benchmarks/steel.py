"""The dense models that are finetuned on the train split of the NEU steel surface defects."""

from pathlib import Path

import timm
import torch
from sklearn.linear_model import LogisticRegression
from torch.nn import functional
from torch.utils.data import DataLoader
from torchvision.transforms import v2

from vitprune.core.card import Preprocessing
from vitprune.core.progress import Progress
from vitprune.core.storage import atomic_path
from vitprune.data.images import ImageSet
from vitprune.data.sources import list_images
from vitprune.pruning.sizes import serialised

MODEL = "resnet18.a1_in1k"
EPOCHS, BATCH_SIZE, LEARNING_RATE = 3, 16, 1e-3
DINOV2 = "facebook/dinov2-small"
HEAD_IMAGES, BODY_RATE, HEAD_RATE = 240, 1e-5, 3e-4


def finetune_resnet(data: Path, checkpoint: Path, progress: Progress) -> None:
    """Finetunes every layer of a pretrained ResNet-18, and writes its weights."""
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


def finetune_dinov2(data: Path, folder: Path, progress: Progress) -> None:
    """Finetunes DINOv2-small for one epoch, as a user of transformers would, and saves it to the folder."""
    # Imported here, so that the other benchmarks run without it.
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    torch.manual_seed(0)
    splits = list_images(data, progress).split()
    names, processor = list(splits.class_ids), AutoImageProcessor.from_pretrained(DINOV2)
    model = AutoModelForImageClassification.from_pretrained(
        DINOV2, id2label=dict(enumerate(names)), label2id={name: names.index(name) for name in names}
    )
    examples = [splits.calibration[index] for index in torch.randperm(len(splits.calibration))]
    pixels = processor([each.read() for each in examples], return_tensors="pt").pixel_values
    labels = torch.tensor([names.index(str(each.class_id)) for each in examples])

    features: list[torch.Tensor] = []
    with torch.no_grad():
        with model.classifier.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0])):
            for images in pixels[:HEAD_IMAGES].split(BATCH_SIZE):
                model(images)
        head = LogisticRegression(max_iter=1_000).fit(torch.cat(features), labels[:HEAD_IMAGES])
        model.classifier.weight.copy_(torch.tensor(head.coef_))
        model.classifier.bias.copy_(torch.tensor(head.intercept_))

    rates = {model.dinov2: BODY_RATE, model.classifier: HEAD_RATE}
    optimiser = torch.optim.AdamW([{"params": part.parameters(), "lr": lr} for part, lr in rates.items()])
    augment = v2.Compose([v2.RandomResizedCrop(pixels.shape[2:], (0.5, 1)), v2.RandomHorizontalFlip()])
    batches = torch.arange(len(labels)).split(BATCH_SIZE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, len(batches))
    for batch in progress.track("Finetuning DINOv2", batches):
        optimiser.zero_grad()
        images = torch.stack([augment(each) for each in pixels[batch]])
        model.train()(images, labels=labels[batch]).loss.backward()
        optimiser.step()
        schedule.step()
    with atomic_path(folder) as scratch:
        model.save_pretrained(scratch)
        processor.save_pretrained(scratch)
