"""Trains a linear segmentation head on backbones, with boxes for masks.

python examples/segment.py IMAGES BOXES.csv runs/dense runs/pruned

BOXES.csv has the columns path,label,xmin,ymin,xmax,ymax. A path is relative to IMAGES, and begins with
train/ or test/. docs/guide.md says how to make the two runs.
"""

import csv
import json
import sys
from collections import defaultdict
from pathlib import Path

import timm.data
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import jaccard_score
from torch import Tensor
from torch.nn import functional

import vitprune

MASK_SIDE = 64


def read_masks(root: Path, boxes: Path) -> dict[str, Tensor]:
    """Each pixel has the number of its box's class, or 0 for the background."""
    rows = list(csv.DictReader(boxes.read_text(encoding="utf-8").splitlines()))
    classes = sorted({row["label"] for row in rows})
    masks: dict[str, Tensor] = defaultdict(lambda: torch.zeros(MASK_SIDE, MASK_SIDE, dtype=torch.uint8))
    for row in rows:
        with Image.open(root / row["path"]) as image:
            left, right = (round(MASK_SIDE * float(row[edge]) / image.width) for edge in ("xmin", "xmax"))
            top, bottom = (round(MASK_SIDE * float(row[edge]) / image.height) for edge in ("ymin", "ymax"))
        masks[row["path"]][top:bottom, left:right] = 1 + classes.index(row["label"])
    return masks


@torch.no_grad()
def feature_maps(run: Path, paths: list[Path]) -> Tensor:
    # A crop would shift the image against its mask.
    settings = json.loads((run / "model.json").read_bytes())["preprocessing"]
    transform = timm.data.create_transform(**settings | {"crop_pct": 1.0, "crop_mode": "squash"})
    backbone, maps = vitprune.load(run), []
    for start in range(0, len(paths), 16):
        batch = torch.stack(
            [transform(Image.open(path).convert("RGB")) for path in paths[start : start + 16]]
        )
        maps += backbone.forward_intermediates(batch, indices=1, norm=True, intermediates_only=True)
    return torch.cat(maps)


def main(root: Path, boxes: Path, *runs: Path) -> None:
    masks = read_masks(root, boxes)
    train, test = ([path for path in masks if path.startswith(split)] for split in ("train/", "test/"))
    train_masks, test_masks = (torch.stack([masks[path] for path in paths]) for paths in (train, test))
    for run in runs:
        maps = feature_maps(run, [root / path for path in train])
        labels = functional.interpolate(train_masks[:, None], maps.shape[2:], mode="nearest-exact")
        head = LogisticRegression(C=0.01, max_iter=500).fit(
            maps.movedim(1, 3).flatten(0, 2), labels.flatten()
        )

        maps = feature_maps(run, [root / path for path in test]).movedim(1, 3)
        scores = torch.tensor(head.predict_log_proba(maps.flatten(0, 2))).unflatten(0, maps.shape[:3])
        picks = functional.interpolate(scores.movedim(3, 1), MASK_SIDE, mode="bilinear").argmax(dim=1)
        overlap = jaccard_score(test_masks.flatten(), head.classes_[picks.flatten()], average="macro")
        print(f"{run}: {overlap:.1%} mean IoU, measured on {len(test)} test images")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
