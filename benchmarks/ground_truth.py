"""A table of measured plans: every plan of a model's last blocks. Run it again to continue."""

import argparse
import copy
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from benchmarks import workloads
from benchmarks.workloads import PROGRESS
from vitprune.budget import choose_budget
from vitprune.compression.profiling import timed_sites
from vitprune.core.config import TABLE_ENVS, Config
from vitprune.core.plan import Plan
from vitprune.core.profile import Profile, TimedPlan
from vitprune.core.storage import write_json
from vitprune.evaluator.evaluator import Evaluator
from vitprune.loading.data import read_splits
from vitprune.loading.load import load
from vitprune.models.architecture import PLAIN_VIT
from vitprune.models.demo import ARGUMENTS, train_small_vit
from vitprune.predictor.measured import MeasuredPlans, all_masks
from vitprune.predictor.probes import depth_probes, single_site_plans, site_errors, site_groups, walk_plans
from vitprune.predictor.problem import Problem
from vitprune.pruning.autocast import autocast
from vitprune.pruning.blocks import PrunedBlock
from vitprune.pruning.families import adapt
from vitprune.pruning.families.base import with_modules
from vitprune.pruning.levers.depth import last_attention
from vitprune.pruning.repair.residual import batches, in_batches, repair_block, repair_head
from vitprune.pruning.token_merging import Stream
from vitprune.store import bundled
from vitprune.store.profiles import read_profile

SAVED_EVERY = 1_024
# The small models' images, and their arguments beside the demonstration's. Without data, it is the digits.
SMALL_MODELS = {
    "small-vit-digits": (None, {"img_size": 12, "embed_dim": 32, "num_heads": 2, "mlp_ratio": 2}),
    "small-vit-steel": ("neu-det", {"img_size": 24, "patch_size": 8, "embed_dim": 36, "mlp_ratio": 2}),
}
SMALL_IMAGES = workloads.ImageBudget(100, 200, 480, 800, 1_000)
# The other table has this many of the last blocks of a workload's model.
LAST_BLOCKS = 6


class Activations(NamedTuple):
    """Those that leave a block: in the repaired model on both splits, and in the unrepaired one."""

    calibration: list[Stream]
    selection: Tensor
    screened: Tensor


class SharedPrefixes:
    """`Evaluator.sample` and `screen`, which reuse the first blocks that successive plans share."""

    def __init__(self, evaluator: Evaluator, first: int) -> None:
        self._evaluator, self._pruner = evaluator, evaluator.workload.pruner
        self._cache = evaluator.teacher.worker.activations()
        # Without any attention after it, the block before the first drops the dead tokens.
        self._start = max(first - 1, 0)
        self._recent: dict[tuple[int, bool], tuple[bytes, Activations]] = {}
        self._block = cache(self._pruned_block)
        self._ends = self._pruner.family.with_blocks([])
        self._dense_tokens = self._cache.calibration_trace[-1][:, : self._pruner.live_tokens]

    @torch.no_grad()
    def figures(self, plan: Plan) -> tuple[float, float, float]:
        """Returns a plan's accuracy, its logit error, and its logit error in a screening."""
        pruner, cache, depth = self._pruner, self._cache, len(self._pruner.blocks)
        mask, last = plan.mask(depth), last_attention(plan, depth) if pruner.live_tokens else depth
        streams = list(map(Stream, batches(cache.calibration_trace[self._start])))
        tokens = cache.selection_trace[self._start]
        now = Activations(streams, tokens, tokens[: self._evaluator.image_passes.screening])
        with autocast(pruner.device, self._evaluator.budget.bfloat16):
            for index in range(self._start, depth):
                key, prefix = (index, index >= last), mask[: 2 * index + 2].tobytes()
                if self._recent.get(key, (None,))[0] != prefix:
                    block = self._block(index, *mask[2 * index : 2 * index + 2].tolist(), index == last)
                    self._recent[key] = prefix, self._step(block, now, *key)
                now = self._recent[key][1]
            ends = with_modules(self._ends, {"head": _own_copy(adapt(self._ends).head)})
            repair_head(ends, pruner, now.calibration, self._dense_tokens)
            logits, screened = adapt(ends).outputs(now.selection), adapt(self._ends).outputs(now.screened)
        score = cache.selection.score(logits.float())
        screening = cache.selection.first(len(screened)).score(screened.float())
        return score.accuracy, score.logit_error, screening.logit_error

    def _pruned_block(
        self, index: int, lacks_attention: bool, lacks_gelu: bool, is_last: bool
    ) -> PrunedBlock:
        """Returns a block without its sites. One that `is_last` to keep attention drops the dead tokens."""
        later = range(index + 1, len(self._pruner.blocks) * is_last)
        plan = Plan((*[index] * lacks_attention, *later), (index,) * lacks_gelu)
        return adapt(self._pruner.view(plan, self._evaluator.replacements)).blocks[index]

    def _step(self, block: PrunedBlock, before: Activations, index: int, is_live_only: bool) -> Activations:
        # The repair changes only the FFN's last layer. A deep copy of the block would take a third longer.
        name, layer = ("mlp", block.mlp) if isinstance(block.mlp, nn.Linear) else ("mlp.fc2", block.mlp.fc2)
        repaired, target = (
            with_modules(block, {name: _own_copy(layer)}),
            self._cache.calibration_trace[index + 1],
        )
        streams = repair_block(repaired, before.calibration, target, skips_dense=not is_live_only)
        return Activations(
            streams, in_batches(repaired, before.selection), in_batches(block, before.screened)
        )


def _own_copy(layer: Any) -> nn.Module:
    """Returns a linear layer with weights of its own."""
    own = copy.copy(layer)
    own._parameters = {name: each.clone() for name, each in layer._parameters.items()}
    return own


def last_blocks(profile: Profile, count: int) -> Profile:
    """Returns the profile in which only so many of the last blocks have sites."""
    assert profile.layout
    first, kept = profile.depth - count, {each.name for each in profile.groups[-2 * count :]}
    layers = (
        replace(each, site=each.site - 2 * first)
        if each.site is not None and kept & {*each.reads, *each.writes}
        else replace(each, site=None, reads={}, writes={})
        for each in profile.layers
    )
    model, timings = Problem.of(profile).latency_model, []
    for plan in depth_probes(count):
        timings.append(
            TimedPlan(plan, model.speedup(Plan.from_mask(np.pad(plan.mask(count), (2 * first, 0)))))
        )
    return replace(
        profile,
        model=f"{profile.model}, its last {count} blocks",
        layout=replace(profile.layout, blocks=profile.layout.blocks[first:]),
        groups=tuple(replace(each, block=(each.block or 0) - first) for each in profile.groups[2 * first :]),
        layers=tuple(layers),
        timings=tuple(timings),
        samples=(),
    )


def with_profile_samples(table: MeasuredPlans) -> MeasuredPlans:
    """Returns the table with the samples of a run's profile: each site alone, and MAP's walks."""
    singles = (replace(table.sample(each), origin="site") for each in single_site_plans(table.profile.depth))
    profile = replace(table.profile, accuracy=float(table.top1[0]), samples=tuple(singles), images=None)
    profile = replace(profile, groups=site_groups(profile))
    walks = tuple(replace(table.sample(plan), origin="walk") for plan in walk_plans(site_errors(profile)))
    return replace(table, profile=replace(profile, samples=walks).with_samples(profile.samples))


def measure(evaluator: Evaluator, profile: Profile, blocks: int, progress_file: Path) -> MeasuredPlans:
    first, masks = profile.depth - blocks, all_masks(blocks)
    shared = SharedPrefixes(evaluator, first)
    rows = (
        np.load(progress_file).tolist()
        if progress_file.exists()
        else [(evaluator.sample(Plan()).accuracy, 0, 0)]
    )
    for row in PROGRESS.track("Measuring every plan", range(len(rows), len(masks))):
        rows.append(shared.figures(Plan.from_mask(np.pad(masks[row], (2 * first, 0)))))
        if len(rows) % SAVED_EVERY == 0:
            np.save(progress_file, rows)
    own = last_blocks(profile, blocks) if first else profile
    return with_profile_samples(
        MeasuredPlans(own, evaluator.image_passes, *np.array(rows, np.float16).astype(float).T)
    )


def small_model(name: str, data_root: Path) -> Evaluator:
    """Returns the evaluator of a small ViT, which is trained once and kept in runs/."""
    (data, changes), weights = SMALL_MODELS[name], workloads.ROOT / "runs" / f"{name}.safetensors"
    config = Config(
        PLAIN_VIT,
        weights,
        ARGUMENTS | changes,
        crop_pct=1,
        mean=(0.3,),
        std=(0.35,),
        data=data_root / data if data else None,
        batch_size=256,
        num_threads=1,
    )
    if not weights.exists():
        torch.manual_seed(0)
        save_file(
            train_small_vit(read_splits(config, PROGRESS), PROGRESS, **changes).module.state_dict(), weights
        )
    workload = replace(
        load(config, PROGRESS), model_name=f"a ViT of 8 blocks and {changes['embed_dim']} channels"
    )
    return Evaluator(
        workload, replace(choose_budget(workload, config, config.levers), **SMALL_IMAGES._asdict()), PROGRESS
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=list(TABLE_ENVS.values()))
    parser.add_argument(
        "--time-only", action="store_true", help="stop after the timings, which need an idle machine"
    )
    workloads.add_data_root(parser)
    flags = parser.parse_args()
    name = flags.table
    (runs := workloads.ROOT / "runs").mkdir(exist_ok=True)
    if name in SMALL_MODELS:
        torch.set_num_threads(1)
        evaluator = small_model(name, flags.data_root)
    else:
        evaluator = workloads.open_evaluator(name, workloads.located(name, flags.data_root))
    if not (timed := runs / f"{name}-timings.json").exists():
        write_json(timed, timed_sites(evaluator, Config(), ("depth",)))
    if not flags.time_only:
        profile = read_profile(timed)
        table = measure(
            evaluator,
            profile,
            profile.depth if name in SMALL_MODELS else LAST_BLOCKS,
            runs / f"{name}-plans.npy",
        )
        bundled.write_table(bundled.TABLES / f"{name}.safetensors", table)


if __name__ == "__main__":
    workloads.run(main)
