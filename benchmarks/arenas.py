"""The searchers' test beds: a profile to start from, real evaluations, and a test of each chosen plan."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks import workloads
from benchmarks.workloads import PROGRESS
from vitprune.budget import choose_budget
from vitprune.core.config import Config
from vitprune.core.plan import Floats, Plan
from vitprune.core.profile import Profile, Sample
from vitprune.core.storage import read_json, write_json
from vitprune.evaluator.evaluator import Evaluator
from vitprune.pruning.batches import first, run_over
from vitprune.pruning.metrics import Reference, Score
from vitprune.pruning.pruner import Pruner
from vitprune.pruning.sizes import describe_layout, fingerprint
from vitprune.spaces.site_latency import measure_table
from vitprune.spaces.site_samples import sample_plans, start_profile
from vitprune.stages.load import load

SMALL, SMALL_BLOCKS = "four-blocks", 4
# Every distinct winner is tested, and that is most of the time.
TEST_IMAGES = 1_000


@dataclass(frozen=True)
class Arena:
    """It has either `test`, which scores a plan on the test images, or `truth`: every plan's sample."""

    profile: Profile
    evaluate: Callable[[Plan], Sample]
    learn_scores: Callable[..., Floats] | None = None
    test: Callable[[Plan], Score] | None = None
    truth: tuple[Sample, ...] = ()


def workload_arena(flags: argparse.Namespace) -> Arena:
    evaluator = workloads.open_evaluator(flags.workload, workloads.configure(flags), flags.work_threads)
    profile, pruner = workloads.cached_profile(flags.workload, evaluator), evaluator.workload.pruner
    images = first(evaluator.workload.test, TEST_IMAGES)
    on_test = partial(run_over, images=images, device=pruner.device, progress=PROGRESS, title="Testing")
    # The teacher fits the head, which must come before the dense model is tested.
    _ = evaluator.teacher
    dense = Reference(*on_test(pruner.dense))

    def test(plan: Plan) -> Score:
        return dense.score(
            dense.dense_logits if plan == Plan() else on_test(evaluator.build(plan, "quick"))[0]
        )

    return Arena(profile, evaluator.sample, evaluator.site_scores, test)


def small_arena(path: Path, device: str) -> Arena:
    """The searchers start from the usual samples, and are shown each other one only when they ask for it."""
    if not path.exists():
        write_json(path, _measure_every_plan(device))
    whole = read_json(path, Profile)
    start = replace(whole, samples=tuple(each for each in whole.samples if each.origin != "search"))
    return Arena(start, {each.plan: each for each in whole.samples}.__getitem__, truth=whole.samples)


def _measure_every_plan(device: str) -> Profile:
    """The demonstration's model and digits, with only the first blocks."""
    config = Config(device=device, num_threads=2)
    workload = load(config, PROGRESS)
    dense = workload.pruner.family.with_blocks(workload.pruner.family.blocks[:SMALL_BLOCKS])
    pruner = Pruner(dense, drop_dead_tokens=True)
    workload = replace(
        workload,
        model_name=f"{workload.model_name}, its first {SMALL_BLOCKS} blocks",
        fingerprint=fingerprint(dense),
        pruner=pruner,
        layout=describe_layout(pruner, workload.card.input_shape),
    )
    budget = replace(
        choose_budget(workload, config, config.levers), quick_selection_images=len(workload.selection)
    )
    evaluator = Evaluator(workload, budget, PROGRESS)
    timed = replace(start_profile(evaluator), latency=measure_table(evaluator, {None: False}))
    profile = sample_plans(timed, evaluator, lambda _: None)
    plans = [Plan.from_mask(np.array(mask)) for mask in product((False, True), repeat=2 * SMALL_BLOCKS)]
    return profile.with_samples(
        evaluator.sample(plan, "search") for plan in PROGRESS.track("Measuring every plan", plans)
    )
