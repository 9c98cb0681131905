"""What an engineer would try instead. Every peer drops dead tokens too, and runs in int8."""

import copy
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import torch
import torch_pruning
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader

from vitprune.core.plan import Plan
from vitprune.evaluator.evaluator import Evaluator
from vitprune.pruning.batches import first, run_over
from vitprune.pruning.families import adapt
from vitprune.pruning.head import fit_heads
from vitprune.pruning.pruner import Pruner
from vitprune.pruning.repair.residual import correct_head

WIDTH_STEPS, MERGE_STEPS = 8, 8
IMPORTANCE_IMAGES = 128
INT8 = Plan(linear_precision="int8")


@dataclass(frozen=True)
class Draft:
    """A faster model before its finetuning."""

    description: str
    model: nn.Module
    plan: Plan = INT8
    needs_head: bool = False


# A peer's ways to make a draft, the mildest first.
Settings = Sequence[Callable[[], Draft]]


def smaller_image(evaluator: Evaluator) -> Settings:
    workload = evaluator.workload
    assert workload.layout

    def draft(size: int) -> Draft:
        return Draft(
            f"{size} px", workload.pruner.prune(Plan(image_size=size)), replace(INT8, image_size=size)
        )

    patch = workload.layout.patch_size
    return [partial(draft, size) for size in range(workload.card.input_shape[1] - patch, 0, -patch)]


def last_blocks(evaluator: Evaluator) -> Settings:
    family = adapt(evaluator.workload.dense)

    def draft(kept: int) -> Draft:
        model = Pruner(family.with_blocks(list(family.blocks)[:kept]), drop_dead_tokens=True).prune(Plan())
        return Draft(f"{kept} of {len(family.blocks)} blocks", model, needs_head=True)

    return [partial(draft, kept) for kept in range(len(family.blocks) - 1, 0, -1)]


def tome(evaluator: Evaluator) -> Settings:
    """Merges the same number of tokens in every block, as ToMe was published."""
    layout = evaluator.workload.layout
    assert layout

    def draft(count: int) -> Draft:
        counts: list[int] = []
        for _ in range(layout.depth - 1):
            counts.append(min(count, (layout.patches(None) - sum(counts)) // 2))
        plan = replace(INT8, merge=tuple(counts), merge_kind="tome")
        return Draft(f"up to {count} tokens a block", evaluator.workload.pruner.prune(plan.in_float), plan)

    step = max(layout.patches(None) // 2 // MERGE_STEPS, 1)
    return [partial(draft, step * each) for each in range(1, MERGE_STEPS + 1)]


def width(evaluator: Evaluator) -> Settings:
    """Runs Torch-Pruning on every FFN and attention head, by first-order Taylor importance."""

    def draft(step: int) -> Draft:
        model = Pruner(_pruned(evaluator, step / WIDTH_STEPS), drop_dead_tokens=True).prune(Plan())
        return Draft(f"{WIDTH_STEPS - step}/{WIDTH_STEPS} of the inner channels", model)

    return [partial(draft, step) for step in range(1, WIDTH_STEPS)]


PEERS: dict[str, Callable[[Evaluator], Settings]] = {
    "smaller image": smaller_image,
    "last blocks": last_blocks,
    "width": width,
    "tome": tome,
}


def mildest(settings: Settings, is_fast_enough: Callable[[Draft], bool]) -> Draft:
    """Returns the mildest draft that is fast enough, or else the last."""
    return settings[bisect_left(settings[:-1], True, key=lambda each: is_fast_enough(each()))]()


@torch.no_grad()
def refit_head(evaluator: Evaluator, draft: Draft) -> None:
    """On the labels where those may be used, and otherwise toward the dense model's logits."""
    targets, family = evaluator.teacher.targets({}), adapt(draft.model)
    images = first(evaluator.workload.calibration, len(targets.features))
    features = run_over(lambda batch: family.features_and_logits(batch)[0], images, "cpu")[0]
    if targets.labels is not None:
        fit_heads(family.heads, features, targets.labels)
    else:
        assert targets.logits is not None
        dense_logits = targets.logits[torch.arange(len(features))]
        correct_head(draft.model, features, dense_logits - family.heads[0](features))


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
