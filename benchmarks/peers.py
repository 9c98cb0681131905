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

from benchmarks.schedules import SCHEDULES, Schedule, merging
from vitprune.compression.space import RULES
from vitprune.core.layout import Layout
from vitprune.core.plan import MergeKind, Plan
from vitprune.core.profile import Profile
from vitprune.evaluator.evaluator import Evaluator
from vitprune.predictor.problem import Problem
from vitprune.pruning.batches import first, run_over
from vitprune.pruning.families import adapt
from vitprune.pruning.head import fit_heads
from vitprune.pruning.pruner import Pruner
from vitprune.pruning.repair.residual import correct_head

WIDTH_STEPS, STRENGTH_STEPS = 16, 400
IMPORTANCE_IMAGES = 128


@dataclass(frozen=True)
class Draft:
    """A faster model before its recovery."""

    description: str
    model: nn.Module
    image_size: int | None = None
    needs_head: bool = False


def last_blocks(evaluator: Evaluator, profile: Profile, speedup: float) -> Draft:
    return _drop_blocks(evaluator, speedup, list(reversed(range(profile.depth))))


def idlest_blocks(evaluator: Evaluator, profile: Profile, speedup: float) -> Draft:
    """Drops the blocks whose output is nearest their input by cosine, which is ShortGPT's criterion."""
    trace = evaluator.teacher.worker.activations().calibration_trace
    similarity = [float(functional.cosine_similarity(*pair, dim=2).mean()) for pair in pairwise(trace)]
    return _drop_blocks(
        evaluator, speedup, sorted(range(len(similarity)), key=lambda block: -similarity[block])
    )


def resolution(evaluator: Evaluator, profile: Profile, speedup: float) -> Draft:
    def draft(size: int) -> Draft:
        return Draft(
            f"{size} px", evaluator.workload.pruner.prune(Plan(image_size=size)), size, needs_head=True
        )

    assert profile.layout
    patch = profile.layout.patch_size
    return _mildest(
        evaluator, speedup, draft, range(evaluator.workload.card.input_shape[1] - patch, 0, -patch)
    )


def tome(evaluator: Evaluator, profile: Profile, speedup: float) -> Draft:
    """With the best of our token schedules, among them the published one."""
    assert profile.layout
    plan_for = partial(least_merging, profile.layout, Problem.of(profile).latency_model.speedup, None, "tome")
    aims = [speedup * RULES[profile.env].aim_margin ** step for step in range(8)]
    drafts = []
    for schedule in SCHEDULES:
        plans = [plan_for(schedule, aim) for aim in aims]
        drafts.append(
            _mildest(
                evaluator,
                speedup,
                lambda plan: Draft(str(plan), evaluator.workload.pruner.prune(plan)),
                plans,
            )
        )
    fast_enough = [draft for draft in drafts if _speedup(evaluator, draft) >= speedup]
    return max(fast_enough or drafts[:1], key=lambda draft: evaluator.teacher.score(draft.model).rank)


def least_merging(
    layout: Layout,
    predict: Callable[[Plan], float],
    image_size: int | None,
    kind: MergeKind,
    schedule: Schedule,
    speedup: float,
) -> Plan:
    """The weakest setting that is predicted to give the speed-up, or else the strongest."""

    def setting(step: int) -> Plan:
        return merging(layout, image_size, kind, schedule, step / STRENGTH_STEPS)

    # A light merge costs more time than it saves, so the bisection could pass over no merge at all.
    if predict(setting(0)) >= speedup:
        return setting(0)
    steps = range(STRENGTH_STEPS)
    return setting(bisect_left(steps, speedup, key=lambda step: predict(setting(step))))


def width(evaluator: Evaluator, profile: Profile, speedup: float) -> Draft:
    """Torch-Pruning on every FFN and attention head, by first-order Taylor importance."""

    def draft(step: int) -> Draft:
        model = _pruned(evaluator, step / WIDTH_STEPS)
        return Draft(f"{step}/{WIDTH_STEPS} of the inner channels gone", Pruner(model, True).prune(Plan()))

    return _mildest(evaluator, speedup, draft, range(1, WIDTH_STEPS))


PEERS: dict[str, Callable[[Evaluator, Profile, float], Draft]] = {
    "last blocks": last_blocks,
    "idlest blocks": idlest_blocks,
    "resolution": resolution,
    "tome": tome,
    "width": width,
}


@torch.no_grad()
def refit_head(evaluator: Evaluator, draft: Draft) -> None:
    """On the labels where those may be used, and otherwise toward the dense model's logits."""
    targets, family = evaluator.teacher.targets({}), adapt(draft.model)
    images = first(evaluator.workload.calibration.at(draft.image_size), len(targets.features))
    features = run_over(lambda batch: family.features_and_logits(batch)[0], images, "cpu")[0]
    if targets.labels is not None:
        fit_heads(family.heads, features, targets.labels)
    else:
        assert targets.logits is not None
        dense_logits = targets.logits[torch.arange(len(features))]
        correct_head(draft.model, features, dense_logits - family.heads[0](features))


def _mildest(
    evaluator: Evaluator, speedup: float, draft: Callable[[Any], Draft], options: Sequence[Any]
) -> Draft:
    """The mildest option that is measured to be fast enough, or else the last."""
    index = bisect_left(options[:-1], speedup, key=lambda each: _speedup(evaluator, draft(each)))
    return draft(options[index])


def _speedup(evaluator: Evaluator, draft: Draft) -> float:
    return evaluator.speedup_of(
        evaluator.engine(draft.model, Plan(image_size=draft.image_size)), draft.image_size
    ).measured


def _drop_blocks(evaluator: Evaluator, speedup: float, order: list[int]) -> Draft:
    dense = evaluator.workload.dense

    def draft(count: int) -> Draft:
        kept = [block for index, block in enumerate(adapt(dense).blocks) if index not in order[:count]]
        model = Pruner(adapt(dense).with_blocks(kept), drop_dead_tokens=True).prune(Plan())
        return Draft(f"blocks {sorted(order[:count])} gone", model, needs_head=True)

    return _mildest(evaluator, speedup, draft, range(1, len(order)))


@lru_cache(maxsize=1)
def _gradients(evaluator: Evaluator) -> list[Tensor | None]:
    """Of the dense model's loss, for each of its parameters. They take minutes, and serve every width."""
    model = copy.deepcopy(evaluator.workload.dense).requires_grad_()
    answers = evaluator.teacher.worker.activations().calibration.answers[:IMPORTANCE_IMAGES]
    loader = DataLoader(first(evaluator.workload.calibration, len(answers)), batch_size=16)
    for (images, _), wanted in zip(loader, answers.split(16), strict=True):
        functional.cross_entropy(model(images), wanted).backward()
    return [parameter.grad for parameter in model.parameters()]


def _pruned(evaluator: Evaluator, share: float) -> nn.Module:
    # Torch-Pruning passes silently over frozen weights.
    model: Any = copy.deepcopy(evaluator.workload.dense).requires_grad_()
    for parameter, gradient in zip(model.parameters(), _gradients(evaluator), strict=True):
        parameter.grad = gradient
    inner = [layer for block in model.blocks for layer in (block.attn.qkv, block.mlp.fc1)]
    outer = [
        layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d) and layer not in inner
    ]
    torch_pruning.pruner.BasePruner(
        model,
        evaluator.workload.calibration.batch(1),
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
