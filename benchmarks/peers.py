"""What an engineer would try instead. Every peer drops dead tokens too, and gets the same finetuning."""

import copy
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any

import torch
import torch_pruning
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader

from vitprune.core.plan import Plan
from vitprune.core.profile import Profile
from vitprune.predictor.settings import SCHEDULES, least_merging
from vitprune.pruning.cut import Surgeon
from vitprune.pruning.families import adapt
from vitprune.pruning.head import fit_head
from vitprune.pruning.repair import correct_head
from vitprune.pruning.score import first, run_over
from vitprune.stages.lab import Lab
from vitprune.stages.trials import AIM_MARGIN

WIDTH_STEPS = 16
IMPORTANCE_IMAGES = 128


@dataclass(frozen=True)
class Draft:
    """A faster model before its recovery."""

    description: str
    model: nn.Module
    image_size: int | None = None
    needs_head: bool = False


def last_blocks(lab: Lab, profile: Profile, speedup: float) -> Draft:
    return _drop_blocks(lab, speedup, list(reversed(range(profile.layout.depth))))


def idlest_blocks(lab: Lab, profile: Profile, speedup: float) -> Draft:
    """Drops the blocks whose output is nearest their input by cosine, which is ShortGPT's criterion."""
    trace = lab.judge.calibration_trace
    likeness = [float(functional.cosine_similarity(*pair, dim=2).mean()) for pair in pairwise(trace)]
    return _drop_blocks(lab, speedup, sorted(range(len(likeness)), key=lambda block: -likeness[block]))


def resolution(lab: Lab, profile: Profile, speedup: float) -> Draft:
    def draft(size: int) -> Draft:
        return Draft(f"{size} px", lab.workload.surgeon.blank(Plan(image_size=size)), size, needs_head=True)

    patch = profile.layout.patch_size
    return _mildest(lab, speedup, draft, range(lab.workload.input_size[1] - patch, 0, -patch))


def tome(lab: Lab, profile: Profile, speedup: float) -> Draft:
    """With the best of our token schedules, among them the published one."""
    plan_for = partial(least_merging, profile.layout, profile.latency, None, "tome")
    aims = [speedup * AIM_MARGIN**step for step in range(8)]
    drafts = []
    for schedule in SCHEDULES:
        plans = [plan_for(schedule, aim) for aim in aims]
        drafts.append(
            _mildest(lab, speedup, lambda plan: Draft(str(plan), lab.workload.surgeon.blank(plan)), plans)
        )
    fast_enough = [draft for draft in drafts if _speedup(lab, draft) >= speedup]
    return max(fast_enough or drafts[:1], key=lambda draft: lab.teacher.score(draft.model).rank)


def width(lab: Lab, profile: Profile, speedup: float) -> Draft:
    """Torch-Pruning on every FFN and attention head, by first-order Taylor importance."""

    def draft(step: int) -> Draft:
        model = _narrowed(lab, step / WIDTH_STEPS)
        return Draft(f"{step}/{WIDTH_STEPS} of the inner channels gone", Surgeon(model, True).blank(Plan()))

    return _mildest(lab, speedup, draft, range(1, WIDTH_STEPS))


PEERS: dict[str, Callable[[Lab, Profile, float], Draft]] = {
    "last blocks": last_blocks,
    "idlest blocks": idlest_blocks,
    "resolution": resolution,
    "tome": tome,
    "width": width,
}


@torch.no_grad()
def refit_head(lab: Lab, draft: Draft) -> None:
    """On the labels where those may be used, and otherwise toward the dense model's logits."""
    lessons, model = lab.teacher.lessons, draft.model
    images = first(lab.workload.calibration.at(draft.image_size), len(lessons.features))
    features = run_over(adapt(model).features, images, "cpu")[0]
    if lessons.labels is not None:
        fit_head(model, features, lessons.labels)
    else:
        assert lessons.logits is not None
        correct_head(model, features, lessons.logits - adapt(model).heads[0](features))


def _mildest(lab: Lab, speedup: float, draft: Callable[[Any], Draft], ladder: Sequence[Any]) -> Draft:
    """The first rung that is measured to be fast enough, or else the last."""
    rung = bisect_left(ladder[:-1], speedup, key=lambda each: _speedup(lab, draft(each)))
    return draft(ladder[rung])


def _speedup(lab: Lab, draft: Draft) -> float:
    return lab.stopwatch.speedup_of(lab.stopwatch.open(draft.model, draft.image_size)).measured


def _drop_blocks(lab: Lab, speedup: float, order: list[int]) -> Draft:
    dense = lab.workload.surgeon.dense

    def draft(count: int) -> Draft:
        kept = [block for index, block in enumerate(adapt(dense).blocks) if index not in order[:count]]
        model = Surgeon(adapt(dense).with_blocks(kept), drop_dead_tokens=True).blank(Plan())
        return Draft(f"blocks {sorted(order[:count])} gone", model, needs_head=True)

    return _mildest(lab, speedup, draft, range(1, len(order)))


@lru_cache(maxsize=1)
def _gradients(lab: Lab) -> list[Tensor | None]:
    """Of the dense model's loss, for each of its parameters. They take minutes, and serve every width."""
    model = copy.deepcopy(lab.workload.surgeon.dense).requires_grad_()
    answers = lab.judge.calibration.answers[:IMPORTANCE_IMAGES]
    loader = DataLoader(first(lab.workload.calibration, len(answers)), batch_size=16)
    for (images, _), wanted in zip(loader, answers.split(16), strict=True):
        functional.cross_entropy(model(images), wanted).backward()
    return [parameter.grad for parameter in model.parameters()]


def _narrowed(lab: Lab, share: float) -> nn.Module:
    # Torch-Pruning passes silently over frozen weights.
    model: Any = copy.deepcopy(lab.workload.surgeon.dense).requires_grad_()
    for parameter, gradient in zip(model.parameters(), _gradients(lab), strict=True):
        parameter.grad = gradient
    inner = [layer for block in model.blocks for layer in (block.attn.qkv, block.mlp.fc1)]
    outer = [
        layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d) and layer not in inner
    ]
    torch_pruning.pruner.BasePruner(
        model,
        lab.workload.calibration.batch(1),
        torch_pruning.importance.GroupTaylorImportance(),
        pruning_ratio=share,
        ignored_layers=outer,
        num_heads={block.attn.qkv: block.attn.num_heads for block in model.blocks},
    ).step()
    for block in model.blocks:
        block.attn.attn_dim = block.attn.qkv.out_features // 3
        block.attn.head_dim = block.attn.attn_dim // block.attn.num_heads
    model.zero_grad()
    return model
