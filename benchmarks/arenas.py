"""The searchers' test bed: a profile to start from, real evaluations, and a test of each chosen plan."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks import workloads
from benchmarks.workloads import PROGRESS
from vitprune.agents.loop import Screening
from vitprune.core.plan import Floats, Plan
from vitprune.core.profile import Profile, Sample
from vitprune.pruning.batches import first, run_over
from vitprune.pruning.metrics import Reference, Score

# Every distinct winner is tested, and that is most of the time.
TEST_IMAGES = 1_000


@dataclass(frozen=True)
class Arena:
    """`test` scores a plan on the test images."""

    profile: Profile
    evaluate: Callable[[Plan], Sample]
    learn_scores: Callable[..., Floats]
    test: Callable[[Plan], Score]
    screening: Callable[[], Screening]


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

    screening = partial(Screening, evaluator.screen, evaluator.image_passes)
    return Arena(profile, evaluator.sample, evaluator.site_scores, test, screening)
