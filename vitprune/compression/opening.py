"""What a run does before its loop: it fixes the budget, checks the labels and measures the baselines."""

from dataclasses import replace
from functools import partial

from vitprune.budget import choose_budget
from vitprune.compression.space import SearchSpace
from vitprune.evaluator.baselines import Baselines
from vitprune.evaluator.evaluator import Evaluator
from vitprune.evaluator.holdout_check import check_test_sample
from vitprune.evaluator.label_check import check_labels
from vitprune.report.summary import baselines_text
from vitprune.run import Run
from vitprune.workload import Workload


def open_evaluator(space: SearchSpace, workload: Workload, run: Run) -> Evaluator:
    config = run.config
    if config.measures_baselines:
        # The baselines may choose another runtime, which the other checks depend on.
        space.usable_levers(workload)
    else:
        space.check_workload(workload)
    choose = partial(choose_budget, workload.original, config, space.levers)
    budget = run.settle_budget(workload.inputs_digest, workload.splits.arrangement, choose)
    evaluator = Evaluator(workload, budget, run.log, run.journal, config.seed, run.pacer)
    evaluator.deploy_on(run.runtime)
    if not config.skip_accuracy_check:
        check_labels(workload.original, evaluator.teacher.selection)
        check_test_sample(workload.original, evaluator.teacher.selection)
    if run.study:
        terms = {"recovery": evaluator.repair_name, "pixels": evaluator.images_digest}
        metric = {"metric": workload.metric_name} if workload.metric else {}
        run.study.agree({"weights and data": workload.inputs_digest, **terms, **metric})
    return evaluator


def measure_baselines(space: SearchSpace, evaluator: Evaluator, run: Run) -> Baselines | None:
    """Returns any baselines that the run asks for, and shows their table. They may choose the runtime."""
    if not run.config.measures_baselines:
        return None
    with run.stage("baselines"):
        run.open_folder()
        baselines = Baselines(evaluator, run, space.device.table if space.device else None)
        shown = replace(
            evaluator.new_result(run.config),
            baselines=baselines.figures(),
            best_baseline=baselines.best.conversion.name,
        )
        run.log.figures(baselines_text(shown))
        for correction in baselines.corrections():
            run.log.note(correction)
        runtime = baselines.runtime
        evaluator.deploy_on(runtime, baselines.engine(baselines.in_float(runtime)))
        # Plans are timed beside the model that the verdict will time them beside.
        target = run.config.target
        row = (
            baselines.best
            if run.config.optimize and target.wants_fastest
            else baselines.reference(target, runtime)
        )
        evaluator.reference = baselines.engine(row), baselines.gain(row)
        space.check_workload(evaluator.workload)
        # The search sees only the proxy's int8, and would cut other layers to make up for the runtime's.
        is_optional = len(space.levers) > 1 and not (target.max_size_mb or run.config.profile)
        if is_optional and "bits" in space.levers and evaluator.has_proxy and baselines.is_int8_slower():
            space.levers = tuple(each for each in space.levers if each != "bits")
            run.log.note("This runtime was measured to be slower in int8, so no layer is quantized.")
    return baselines
