"""The leaderboard's table: every plan of a model's last blocks. Run it again to continue."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks import workloads
from benchmarks.workloads import PROGRESS
from vitprune.core.ground_truth import GroundTruth, all_masks
from vitprune.core.plan import Plan
from vitprune.core.profile import Cost, Profile
from vitprune.core.storage import write_json
from vitprune.envs import bundled
from vitprune.evaluator.evaluator import Evaluator
from vitprune.predictor.sites.costs import dense_layers, stem_layer
from vitprune.predictor.sites.walks import single_site_plans, walk_plans
from vitprune.pruning.autocast import autocast
from vitprune.pruning.blocks import PrunedBlock
from vitprune.pruning.families import adapt
from vitprune.pruning.levers.depth import last_attention
from vitprune.pruning.repair.residual import batches, in_batches, repair_block, repair_head
from vitprune.pruning.token_merging import Stream

SAVED_EVERY, DIGITS = 64, 4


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

    @torch.no_grad()
    def figures(self, plan: Plan) -> tuple[float, float, float, float]:
        pruner, cache, replacements = self._pruner, self._cache, self._evaluator.replacements
        family, depth = adapt(pruner.view(plan, replacements)), len(pruner.blocks)
        streams = list(map(Stream, batches(cache.calibration_trace[self._start])))
        tokens = cache.selection_trace[self._start]
        now = Activations(streams, tokens, tokens[: self._evaluator.image_passes.screening])
        with autocast(pruner.device, self._evaluator.budget.bfloat16):
            for index in range(self._start, depth):
                is_live_only = bool(pruner.live_tokens) and index >= last_attention(plan, depth)
                key, prefix = (index, is_live_only), plan.mask(depth)[: 2 * index + 2].tobytes()
                if self._recent.get(key, (None,))[0] != prefix:
                    self._recent[key] = prefix, self._step(family.blocks[index], now, *key)
                now = self._recent[key][1]
            ends = copy.deepcopy(family.with_blocks([]))
            repair_head(ends, pruner, now.calibration, cache.calibration_trace[-1])
            logits, screened = adapt(ends).outputs(now.selection), family.outputs(now.screened)
        score = cache.selection.score(logits.float())
        screening = cache.selection.first(len(screened)).score(screened.float())
        return score.accuracy, score.divergence, score.logit_error, screening.logit_error

    def _step(self, block: PrunedBlock, before: Activations, index: int, is_live_only: bool) -> Activations:
        repaired, target = copy.deepcopy(block), self._cache.calibration_trace[index + 1]
        streams = repair_block(repaired, before.calibration, target, skips_dense=not is_live_only)
        return Activations(
            streams, in_batches(repaired, before.selection), in_batches(block, before.screened)
        )


def last_blocks(profile: Profile, count: int) -> Profile:
    """The same latencies for a model of so many blocks, whose stem takes the time of the others."""
    layout = replace(profile.layout, blocks=profile.layout.blocks[-count:])
    ms = {cost.layer: cost.latency_ms for cost in profile.latency.costs}
    whole, part = (sum(ms[layer] for layer in dense_layers(each)) for each in (profile.layout, layout))
    ms[stem_layer(layout)] += whole - part
    latency = replace(profile.latency, costs=tuple(Cost(*each) for each in ms.items()))
    model = f"{profile.model}, its last {count} blocks"
    return replace(profile, model=model, layout=layout, latency=latency, samples=(), images=None)


def with_profile_samples(table: GroundTruth) -> GroundTruth:
    """The samples that a run's profile would have: each site alone, and MAP's walks."""
    singles = [
        replace(table.sample(each), origin="site") for each in single_site_plans(table.profile.layout.depth)
    ]
    plans = walk_plans(np.array([each.divergence for each in singles]))
    walks = [replace(table.sample(plan), origin="walk") for plan in plans]
    return replace(table, profile=table.profile.with_samples(walks + singles))


def measure(evaluator: Evaluator, profile: Profile, blocks: int, progress_file: Path) -> GroundTruth:
    first, masks = profile.layout.depth - blocks, all_masks(blocks)
    shared = SharedPrefixes(evaluator, first)
    dense = evaluator.sample(Plan())
    rows = np.load(progress_file).tolist() if progress_file.exists() else [(dense.accuracy, 0, 0, 0)]
    for row in PROGRESS.track("Measuring every plan", range(len(rows), len(masks))):
        rows.append(shared.figures(Plan.from_mask(np.pad(masks[row], (2 * first, 0)))))
        if len(rows) % SAVED_EVERY == 0:
            np.save(progress_file, rows)
    columns = (tuple(each) for each in np.round(rows, DIGITS).T.tolist())
    return with_profile_samples(GroundTruth(last_blocks(profile, blocks), evaluator.image_passes, *columns))


def main() -> None:
    parser = workloads.parser(__doc__)
    parser.add_argument("--profile", required=True, help="the workload's, for its latency table")
    parser.add_argument("--blocks", type=int, default=6)
    parser.add_argument("--work-threads", type=int, help="to share the cores")
    parser.add_argument("--out", type=Path, default=bundled.GROUND_TRUTH)
    flags = parser.parse_args()
    profile = bundled.open_profile(flags.profile, Profile)
    evaluator = workloads.open_evaluator(flags.workload, workloads.configure(flags), flags.work_threads)
    (runs := workloads.ROOT / "runs").mkdir(exist_ok=True)
    progress_file = runs / f"{flags.workload}-{flags.blocks}-blocks.npy"
    write_json(flags.out, measure(evaluator, profile, flags.blocks, progress_file))


if __name__ == "__main__":
    workloads.run(main)
