"""`python -m tests.ranks OUT FLAGS...`: a run that first stores what each heavy job gives."""

import os
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.shortcuts import shorten_runs
from vitprune import Plan
from vitprune.cli import main
from vitprune.compression import cutting
from vitprune.data.images import ImageSet
from vitprune.pruning.recipes import paper, quick
from vitprune.pruning.trainer import TrainOptions

# Of 90 images, the last batch leaves one process none.
PART, BATCH_SIZE = 16, 89
WIDTHS = Plan((1,), (2,), widths={"blocks.0.mlp.fc1": 32, "patch_embed.proj": 20}, importance="l1")
PLAN, SETTING = Plan((1, 3), (0, 2)), Plan((0,), (2,), 12, (0, 2), "ward")


def jobs(evaluator):
    found = {}
    best = evaluator.score(Plan((3,)))
    found["quick"] = torch.tensor([*best.logit_errors, *evaluator.score(SETTING).logit_errors])
    for recipe in ("quick", "paper"):
        repaired = evaluator.candidate(PLAN)
        found["repair"] = torch.cat([each.detach().flatten() for each in repaired.model.parameters()])
        # Any trained weights beat this score.
        worst = replace(repaired.score, correct=np.zeros(1), logit_errors=np.full(1, 1e9))
        trained, _ = evaluator.train(repaired.model, PLAN, worst, TrainOptions(2, recipe=recipe))
        found[f"{recipe} training"] = torch.tensor(trained.logit_errors)
    found["repaired"] = torch.tensor(repaired.score.logit_errors)
    found["correct"] = torch.tensor([*repaired.score.correct, *trained.correct]).float()
    found["width"] = torch.tensor(evaluator.score(WIDTHS).logit_errors)
    trained, _ = evaluator.train(evaluator.candidate(WIDTHS).model, WIDTHS, worst, TrainOptions(2))
    found["width training"] = torch.tensor(trained.logit_errors)
    return found


if __name__ == "__main__":
    out, reads, read, profile = Path(sys.argv[1]), [], ImageSet.__getitem__, cutting.measure_profile

    def with_jobs(space, evaluator, run):
        save_file(jobs(evaluator), out / "jobs.safetensors")
        return profile(space, evaluator, run)

    ImageSet.__getitem__ = lambda images, index: (reads.append(index), read(images, index))[1]
    paper.IMAGES_PER_PART, quick.BATCH_SIZE, cutting.measure_profile = PART, BATCH_SIZE, with_jobs
    shorten_runs(pytest.MonkeyPatch())
    status = main([*sys.argv[2:], "--out", str(out / "run")])
    (out / f"reads-{os.environ['RANK']}").write_text(str(len(reads)))
    sys.exit(status)
