"""Where searchers meet: a profile to start from, real evaluations, and a verdict on each chosen plan."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks import workloads
from benchmarks.workloads import PROGRESS
from vitprune.core.config import Config
from vitprune.core.plan import Floats, Plan
from vitprune.core.profile import Profile, Sample
from vitprune.core.progress import NO_DEADLINE
from vitprune.core.storage import read_json, write_json
from vitprune.pruning.cut import Surgeon
from vitprune.pruning.score import Reference, Score, first, run_over
from vitprune.pruning.sizes import describe_layout, fingerprint
from vitprune.runtimes.runners import resolve_deployment
from vitprune.stages.effort import choose_effort
from vitprune.stages.lab import Lab
from vitprune.stages.load import load
from vitprune.stages.profile import sample_plans, start_profile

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
    lab = workloads.open_lab(flags.workload, workloads.configure(flags), flags.work_threads)
    profile, surgeon = workloads.cached_profile(flags.workload, lab), lab.workload.surgeon
    images = first(lab.workload.test, TEST_IMAGES)
    on_test = partial(run_over, images=images, device=surgeon.device, progress=PROGRESS, title="Testing")
    # The judge fits the head, which must come before the dense model is tested.
    judge, dense = lab.judge, Reference(*on_test(surgeon.dense))

    def test(plan: Plan) -> Score:
        return dense.score(dense.dense_logits if plan == Plan() else on_test(judge.repaired(plan))[0])

    return Arena(
        profile, partial(lab.sample, origin="search"), partial(lab.site_scores, deadline=NO_DEADLINE), test
    )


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
    deployment = resolve_deployment(config.device, config.runtime, config.batch_size, config.num_threads)
    workload = load(config, deployment, PROGRESS)
    dense = workload.surgeon.family.with_blocks(workload.surgeon.family.blocks[:SMALL_BLOCKS])
    surgeon = Surgeon(dense, drop_dead_tokens=True)
    workload = replace(
        workload,
        model_name=f"{workload.model_name}, its first {SMALL_BLOCKS} blocks",
        fingerprint=fingerprint(dense),
        surgeon=surgeon,
        layout=describe_layout(surgeon, workload.input_size),
    )
    effort = choose_effort(workload, config, 1, NO_DEADLINE)
    lab = Lab(workload, replace(effort, quick_selection_images=len(workload.selection)), PROGRESS)
    profile = sample_plans(start_profile(lab, False), lab, lambda _: None, PROGRESS, NO_DEADLINE)
    plans = [Plan.from_mask(np.array(mask)) for mask in product((False, True), repeat=2 * SMALL_BLOCKS)]
    return profile.with_samples(
        lab.sample(plan, "search") for plan in PROGRESS.track("Measuring every plan", plans)
    )
