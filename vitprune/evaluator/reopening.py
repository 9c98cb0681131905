"""`--resume` on a run that has ended: its files are checked, and those that are damaged are rebuilt."""

from collections.abc import Callable
from dataclasses import replace

from vitprune.core.card import CARD, WEIGHTS
from vitprune.core.errors import InputError
from vitprune.core.result import Estimate, Result
from vitprune.evaluator.baselines import Baselines
from vitprune.evaluator.evaluator import Candidate, Evaluator, Fallback
from vitprune.evaluator.verification import card_of, verify
from vitprune.run import Run
from vitprune.store.integrity import PARTS, advice, faults, step_prefix
from vitprune.store.model_files import read_model
from vitprune.store.run_folder import STEPS
from vitprune.workload import Workload


def reopen(
    result: Result, workload: Workload, run: Run, prepare: Callable[[], tuple[Evaluator, Baselines | None]]
) -> Result:
    """Returns the stored result. A rebuilt file is measured anew, since it need not equal the lost one."""
    result = replace(result, may_be_seen=workload.may_be_seen)
    folder, plan = run.config.out, result.plan
    assert folder and plan is not None
    for step in result.steps:
        if lost := faults(folder, result, prefix=step_prefix(step.number)):
            run.log.note(f"In {folder}, {' and '.join(lost.values())}. A step cannot be rebuilt.")
    if not (damaged := faults(folder, result)):
        return run.write_documents(result, folder)
    described = f"In {folder}, {' and '.join(damaged.values())}."
    if WEIGHTS in damaged:
        raise InputError(f"{described} Weights cannot be rebuilt. {advice(damaged)}")
    run.log.note(f"{described} That is rebuilt from the weights, and measured again.")
    evaluator, baselines = prepare()
    rows = baselines.rows if baselines else ()
    row = next((each for each in rows if each.conversion.name == result.found_by), None)
    if baselines and row:
        candidate = baselines.candidate(row)
    else:
        pair = result.fallback
        fallback = (
            Fallback(baselines.candidate(baselines.best), pair.threshold, pair.share)
            if baselines and pair
            else None
        )
        candidate = Candidate(
            plan, workload.dense, evaluator.teacher.dense_score, result.recovery, fallback=fallback
        )
    if CARD in damaged:
        run.write(CARD, card_of(candidate, workload))
    if not row:
        candidate = replace(candidate, model=read_model(folder, workload.dense).to(workload.pruner.device))
    intact = [name for name in PARTS if name not in damaged and (folder / name).exists()]
    again = verify(replace(result, next_command=None), candidate, evaluator, baselines, run, intact)
    of_steps = {name: each for name, each in (result.files or {}).items() if name.startswith(f"{STEPS}/")}
    again = replace(
        again,
        files=(again.files or {}) | of_steps,
        speedup=_beside(again.speedup, result.speedup),
        drop_points=_beside(again.drop_points, result.drop_points),
        notes=tuple(dict.fromkeys((*result.notes, *run.log.notes))),
    )
    return run.store(again)


def _beside(measured: Estimate | None, earlier: Estimate | None) -> Estimate | None:
    return measured and earlier and replace(measured, predicted=earlier.predicted)
