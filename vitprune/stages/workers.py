"""Measure and refit among several workers: each proposes on what all have measured."""

import time
from dataclasses import replace

from vitprune.agents.base import Proposals, Searcher, SearchOptions
from vitprune.agents.refit import Bench, best_first, propose_round
from vitprune.core.errors import VitpruneError
from vitprune.core.plan import Plan
from vitprune.core.progress import Progress
from vitprune.outputs.shared_study import SharedStudy
from vitprune.stages.lab import Lab

POLL_SECONDS = 1.0


def join_study(study: SharedStudy, lab: Lab) -> None:
    workload = lab.workload
    study.agree(
        {"weights and data": workload.inputs_digest, "recovery": lab.recovery, "pixels": lab.images_id}
    )
    lab.study = study


def measure_together(
    searcher: Searcher,
    search: str,
    bench: Bench,
    budget: int,
    options: SearchOptions,
    lab: Lab,
    progress: Progress,
) -> Proposals:
    """As `measure_and_refit`, until the study holds `budget` plans of this search from any workers."""
    study, depth = lab.study, lab.workload.layout.depth
    assert study
    first: Proposals | None = None
    picks: list[Plan] = []
    is_exhausted = False
    while True:
        standing = study.look(search)
        has_room = len(standing.claimed) < budget and not is_exhausted
        picks = [plan for plan in picks if plan not in standing.claimed]
        if first and standing.samples and options.deadline.passed:
            break
        if first is None or (has_room and not (picks or standing.orphans)):
            left = max(budget - len(standing.claimed), 1)
            proposals, picks = propose_round(
                searcher, bench.fit(standing.samples), standing.claimed, left, options, first, progress
            )
            first, is_exhausted = first or proposals, not picks
        elif standing.orphans or has_room:
            plan = (standing.orphans or picks)[0]
            if not study.attempt(search, plan, depth, budget, bench.evaluate):
                time.sleep(POLL_SECONDS)
            elif standing.orphans:
                progress.note(f"A worker stopped while it evaluated a plan ({plan}), so this one took it up.")
        elif standing.is_busy:
            time.sleep(POLL_SECONDS)
        else:
            break
    if not standing.samples:
        raise VitpruneError(
            "Every plan in the study stopped its workers. Read their errors, and choose a new --study-name."
        )
    # From now on the lab answers with the study's scores.
    for sample in standing.samples:
        lab.adopt(sample)
        bench.evaluate(sample.plan)
    return replace(first, plans=best_first(bench.fit(standing.samples), standing.samples))
