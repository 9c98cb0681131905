"""`python -m tests.ranks OUT FLAGS...`: a run that also stores what each heavy job gave."""

import os
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from vitprune import Plan, pipeline
from vitprune.cli import main
from vitprune.inputs.images import ImageSet
from vitprune.pruning import paper
from vitprune.pruning.distil import DistilOptions
from vitprune.stages import effort

PLAN, SETTING = Plan((1, 3), (0, 2)), Plan((0,), (2,), 12, (0, 2), "ward")


def jobs(lab):
    teacher, found = lab.teacher, {}
    best = lab.score(Plan((3,)))
    found["quick"] = torch.tensor([*best.logit_errors, *lab.score(SETTING).logit_errors])
    found["given up"] = torch.tensor([lab.score(Plan((0, 1, 2), (0, 1, 2)), best) is None]).float()
    for recipe in ("quick", "paper"):
        repaired = teacher.repair(PLAN)
        found["repair"] = torch.cat([each.detach().flatten() for each in repaired.model.parameters()])
        # Any trained weights beat this score. Of 90 images, the last batch leaves one process none.
        worst = replace(repaired.score, correct=np.zeros(1), logit_errors=np.full(1, 1e9))
        trained = teacher.train(repaired.model, None, worst, DistilOptions(2, batch_size=89, recipe=recipe))
        found[f"{recipe} training"] = torch.tensor(trained.score.logit_errors)
    found["repaired"] = torch.tensor(repaired.score.logit_errors)
    return found


def run(out, flags, patch=setattr):
    reads, read, follow = [], ImageSet.__getitem__, pipeline._Run.follow

    def with_jobs(this, lab, plan):
        save_file(jobs(lab), out / "jobs.safetensors")
        return follow(this, lab, plan)

    def counted(images, index):
        reads.append(index)
        return read(images, index)

    patch(ImageSet, "__getitem__", counted)
    patch(paper, "IMAGES_PER_PART", 16)
    patch(pipeline._Run, "follow", with_jobs)
    status = main([*flags, "--out", str(out / "run")])
    (out / f"reads-{os.environ.get('RANK', 0)}").write_text(str(len(reads)))
    return status


if __name__ == "__main__":
    effort.MOST_TIMING_SECONDS = 0.3
    sys.exit(run(Path(sys.argv[1]), sys.argv[2:]))
