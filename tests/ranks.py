"""`python -m tests.ranks OUT FLAGS...`: a run that first stores what each heavy job gives."""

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

PART = 16
PLAN, SETTING = Plan((1, 3), (0, 2)), Plan((0,), (2,), 12, (0, 2), "ward")


def exact_effort(*arguments):
    """Whether bfloat16 is used follows a timing, and so could differ between two runs."""
    return replace(effort.choose_effort(*arguments), bfloat16=False)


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
    found["correct"] = torch.tensor([*repaired.score.correct, *trained.score.correct]).float()
    return found


if __name__ == "__main__":
    out, reads, read, profile = Path(sys.argv[1]), [], ImageSet.__getitem__, pipeline._Run.profile

    def with_jobs(this, lab, stored):
        save_file(jobs(lab), out / "jobs.safetensors")
        return profile(this, lab, stored)

    ImageSet.__getitem__ = lambda images, index: (reads.append(index), read(images, index))[1]
    effort.MOST_TIMING_SECONDS, paper.IMAGES_PER_PART, pipeline._Run.profile = 0.1, PART, with_jobs
    pipeline.choose_effort = exact_effort
    status = main([*sys.argv[2:], "--out", str(out / "run")])
    (out / f"reads-{os.environ['RANK']}").write_text(str(len(reads)))
    sys.exit(status)
