"""Transfers backbones to other images with a linear probe. docs/guide.md says how to make the two runs.

python examples/transfer.py PHOTOS runs/dense runs/pruned    # PHOTOS holds train/ and test/
"""

import json
import sys
from pathlib import Path

import timm.data
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

import vitprune


@torch.no_grad()
def pooled_features(backbone: torch.nn.Module, images: ImageFolder) -> torch.Tensor:
    return torch.cat([backbone(batch).mean(dim=1) for batch, _ in DataLoader(images, batch_size=16)])


def main(data: Path, *runs: Path) -> None:
    for run in runs:
        backbone, card = vitprune.load(run), json.loads((run / "model.json").read_bytes())
        transform = timm.data.create_transform(**card["preprocessing"])
        train, test = (ImageFolder(data / split, transform) for split in ("train", "test"))
        probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1_000))
        probe.fit(pooled_features(backbone, train), train.targets)
        accuracy = probe.score(pooled_features(backbone, test), test.targets)
        print(f"{run}: {accuracy:.1%} top-1, measured on {len(test)} test images")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
