"""The verdict and the baselines in words, for the terminal, the report and the model card."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from vitprune.core.deployment import PRECISION_HINTS, Deployment
from vitprune.core.plan import Plan
from vitprune.core.result import Baseline, Estimate, PredictorFit, Result, Step
from vitprune.core.sequence import LEAST_GAIN
from vitprune.core.target import BYTES_PER_MB, REFERENCES, Target
from vitprune.core.verdict import measured_figures

METRIC_NAMES = {
    "top1": "top-1 accuracy",
    "f1": "F1",
    "balanced-accuracy": "balanced accuracy",
    "custom": "your metric",
    "sample_f1": "F1 per image",
    "sample_f1_agreement": "F1 against the dense model",
    "r2": "R²",
    "r2_agreement": "R² against the dense model",
}
RUNTIME_NAMES = {
    "torch": "PyTorch",
    "compile": "torch.compile",
    "onnx": "onnxruntime",
    "openvino": "OpenVINO",
}
SEARCHER_NAMES = {
    "ppo": "PPO",
    "dqn": "DQN",
    "map": "MAP enumeration",
    "tpe": "Optuna's TPE",
    "greedy": "greedy search",
    "amc": "AMC",
    "haq": "HAQ",
    "decore": "DECORE",
}
FIGURE_FORMS = {
    "speedup": "{:.2f}x at the low end of its interval",
    "latency_ms": "{:.3g} ms",
    "max_drop": "{:.2f} points lost",
    "max_class_drop": "{:.1f} points lost by one class",
    "budget": "{:g} removed",
    "max_size_mb": "{:.3g} MB",
    "fewer_params": "{:.1f}% fewer",
}
UNTESTED = "The model was never tested, since its run did not finish. Finish the run with --resume."
MAY_BE_SEEN = (
    "The test images were carved out of the same images that the model was probably trained on, so its "
    "accuracy on them would be too high. Only the points lost and the agreement are shown, and on new images "
    "more may be lost. For a true figure, put images that the model has never seen in val/ and test/, "
    "beside train/, and give the folder that holds the three."
)


def searcher_name(name: str) -> str:
    return SEARCHER_NAMES.get(name, name)


def metric_name(metric: str) -> str:
    return METRIC_NAMES.get(metric, metric)


def accuracy(result: Result, value: float | None, dense: float | None, digits: int = 2) -> str:
    """Returns an accuracy in percent, or as points from the `dense` model's where that would mislead."""
    if value is None:
        return "-"
    return f"{value - (dense or 0):+z.{digits}f}" if result.may_be_seen else f"{value:.{digits}f}%"


def accuracy_heading(result: Result, name: str = "accuracy") -> str:
    return "points from dense" if result.may_be_seen else name


def verdict(result: Result) -> str:
    return "NOT VERIFIED" if result.unverified else "met" if result.target_met else "MISSED"


def doubt(result: Result) -> str | None:
    """Returns what a user must know before using a run's model, or None if the model met its target."""
    if not result.verified_file:
        return UNTESTED
    if result.target_met:
        return None
    opening = "The model is not verified." if result.unverified else "The model missed its target."
    return " ".join([opening, *missed_limits(result)])


def lever_shares(result: Result) -> str | None:
    shares = asdict(result.lever_shares) if result.lever_shares else {}
    listed = ", ".join(f"{lever.replace('_', ' ')} {share:.0%}" for lever, share in shares.items() if share)
    return f"Predicted shares of the time saved (below 0 costs time): {listed}" if listed else None


def conversion_name(baseline: Baseline) -> str:
    if baseline.name == "given":
        return "Your model, as given"
    tuned = ", tuned" if baseline.name.endswith("-tuned") else ""
    return f"{RUNTIME_NAMES.get(baseline.runtime, baseline.runtime)}, {baseline.precision}{tuned}"


def speedups(result: Result) -> dict[str, Estimate]:
    """The measured speed-ups, by the model that each is over. The target's comes first."""
    deployment, is_best = result.deployment, result.found_by == result.best_baseline
    runtime = RUNTIME_NAMES.get(deployment.runtime, deployment.runtime)
    found = {
        REFERENCES["given"]: result.speedup_over_given,
        REFERENCES["best"]: None if is_best else result.speedup_over_best,
        f"the dense {deployment.dtype or 'float32'} model on {runtime}": result.speedup,
    }
    ordered = sorted(found.items(), key=lambda item: item[1] is not result.asked_speedup)
    return {name: estimate for name, estimate in ordered if estimate}


def missed_limits(result: Result) -> Iterator[str]:
    """Yields the reason why the target is not verified, and a sentence for each limit that was missed."""
    phrases = result.target.phrases()
    if result.unverified:
        yield result.unverified
    for name in result.missed:
        if not result.verified_file:
            yield f"Predicted to miss: {phrases[name]}."
        elif result.on_target and name in ("speedup", "latency_ms"):
            yield f"Missed: {phrases[name]}. Predicted: {measured_figures(result)[name]:.3g}."
        else:
            figure = FIGURE_FORMS[name].format(measured_figures(result)[name])
            yield f"Missed: {phrases[name]}. Measured: {figure}."


def worst_class(result: Result) -> str | None:
    if not (worst := result.worst_class):
        return None
    if worst.pruned_accuracy >= worst.dense_accuracy:
        return "No class lost recall on the test images."
    change = f"from {worst.dense_accuracy:.1f}% to {worst.pruned_accuracy:.1f}%"
    if result.may_be_seen:
        change = f"by {worst.dense_accuracy - worst.pruned_accuracy:.1f} points"
    images = _counted(worst.images, "test image")
    return f"The class that lost most: {worst.label}, {change}, measured on its {images}."


def validation_images(result: Result) -> str:
    return f"{result.scored_images:,} validation images" if result.scored_images else "the validation images"


def predictor_fit(fit: PredictorFit) -> str:
    """Returns a sentence on the predictor's errors for plans that it was not fitted to."""
    return (
        f"On {fit.samples} held-out plans, the predictor is {fit.raw_error_points:.2f} points off the "
        f"measured accuracy. With their noise smoothed out, it is {fit.held_out_error_points:.2f} off, "
        f"and MAP alone {fit.map_error_points:.2f}."
    )


def step_line(steps: Sequence[Step], target: Target, free: float, is_over_best: bool, is_timed: bool) -> str:
    """Returns the last step's measurements as a sentence. `free` is the speed-up that needs no search."""
    *earlier, step = steps
    source = max((each.number for each in earlier if each.plan == step.plan), default=0)
    reference = REFERENCES["best"] if is_over_best else "the dense float model"
    verdicts = {
        "kept": "That is within --max-drop.",
        "not sure": "That is not sure to be within --max-drop.",
        "over": "That is over --max-drop.",
    }
    return (
        f"Step {step.number} is a {'measured' if is_timed and not step.pair_speedup else 'predicted'} "
        f"{step.delivered_speedup / free:.2f}x as fast as {reference}, and loses a measured "
        f"{step.drop_points:z.2f} points on {step.images:,} validation images (at 90% confidence, at most "
        f"{step.bound_points:z.2f}). "
        + f"{verdicts[step_verdict(step, target)]} " * (target.max_drop is not None)
        + (f"It is step {source}, finetuned for longer." if source else plan_in_words(step.plan))
        + (f" It passes {step.passed_share:.0%} of the images to your model." if step.pair_speedup else "")
    )


def step_verdict(step: Step, target: Target) -> str:
    """Tells how a step did. One that fails with its bound in the limit has failed `--max-class-drop`."""
    if step.passes:
        return "kept"
    is_unsure = target.wants_fastest and step.drop_points <= (target.max_drop or 0) < step.bound_points
    return "not sure" if is_unsure else "over"


def plan_in_words(plan: Plan) -> str:
    """Returns a sentence that says what a plan changes."""
    precisions = Counter((plan.precisions or {}).values())
    sites = {"attention layer": plan.attention, "GELU": plan.gelu}
    dropped = " and ".join(_counted(len(blocks), kind) for kind, blocks in sites.items() if blocks)
    changes = [
        plan.image_size and f"works on images of {plan.image_size} px",
        plan.merge and f"merges {_counted(sum(plan.merge), 'token')} away",
        dropped and f"drops {dropped}",
        plan.widths and f"narrows {_counted(len(plan.widths), 'layer')}",
        *(f"runs {_counted(count, 'layer')} in {name}" for name, count in precisions.items()),
        plan.linear_precision and f"runs its linear layers in {plan.linear_precision}",
    ]
    *most, last = [str(each) for each in changes if each] or ["keeps every layer as it is"]
    return f"The model {', '.join(most)}{',' * (len(most) > 1)}{' and ' * bool(most)}{last}."


def plan_in_brief(plan: Plan) -> str:
    """Returns a plan's changes for a table's cell. Unlike `plan_in_words`, it names the blocks."""
    precisions = Counter((plan.precisions or {}).values())

    def listed(blocks: Sequence[int]) -> str:
        return f"block{'s' * (len(blocks) > 1)} {', '.join(map(str, blocks))}"

    changes = [
        plan.image_size and f"{plan.image_size} px",
        plan.merge and f"{_counted(sum(plan.merge), 'token')} merged",
        plan.attention and f"no attention in {listed(plan.attention)}",
        plan.gelu and f"no GELU in {listed(plan.gelu)}",
        plan.widths and f"{_counted(len(plan.widths), 'layer')} narrowed",
        *(f"{_counted(count, 'layer')} in {name}" for name, count in precisions.items()),
        plan.linear_precision and f"linear layers in {plan.linear_precision}",
    ]
    return "; ".join(str(each) for each in changes if each) or "no change"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


def headline(result: Result) -> str | None:
    """Returns the verdict's opening: the speed-up, the points lost and the plan."""
    speedup, drop = result.speedup_over_best or result.speedup, result.drop_points
    if not (speedup and drop and result.plan is not None) or result.unverified:
        return None
    reference = REFERENCES["best"] if result.speedup_over_best else "the dense float model"
    if result.found_by == result.best_baseline and result.speedup_over_given:
        speedup, reference = result.speedup_over_given, REFERENCES["given"]
    figures = f"Measured: {speedup.measured:.2f}x as fast as {reference}, with"
    if there := result.on_target:
        ratio = there.predicted_speedup_over_best or there.predicted_speedup
        figures = f"Predicted on the target: {ratio:.2f}x as fast as {reference}, with a measured"
    is_free = result.baseline(result.found_by) is not None
    change = "It is a free conversion, and is not pruned." if is_free else plan_in_words(result.plan)
    return f"{figures} {drop.measured:z.2f} points lost. {change}"


def overtaken_baseline(result: Result) -> str | None:
    """Gives the speed-up over a free conversion that clearly beat the best one in the verdict's timing."""
    best = result.baseline(result.best_baseline)
    if not (best and result.speedup_over_best) or result.on_target:
        return None
    rival = max(
        (each for each in result.baselines if each.accuracy >= best.accuracy), key=lambda each: each.speedup
    )
    if (gain := rival.speedup / best.speedup) < LEAST_GAIN:
        return None
    return (
        f"In the final timing, another free conversion ({conversion_name(rival)}) was {gain - 1:.0%} faster "
        "than the one chosen as the best. The measured speed-up over it is "
        f"{result.speedup_over_best.measured / gain:.2f}x."
    )


def additions(result: Result) -> Iterator[str]:
    """Yields sentences on a run's student and its fallback or, where it missed its speed, suggests those."""
    if student := result.student:
        licence = (
            f"Its licence is {student.licence}."
            if student.licence
            else "It states no licence; check its source."
        )
        yield f"The model is {student.name}, distilled from yours. {licence}"
    if (pair := result.fallback) and result.pruned:
        yield (
            f"It is unsure of a measured {pair.share:.1%} of the test images, and passes those to the best "
            f"free conversion of your model. The speed-up is by the mean latency, {pair.mean_ms:.3g} ms. "
            f"The median is {pair.p50_ms:.3g} ms, "
            f"p90 is {pair.p90_ms:.3g} ms, and an image that is passed on takes {pair.slow_ms:.3g} ms. "
            f"The file holds both models, in {result.pruned.size_bytes / BYTES_PER_MB:.3g} MB. "
            "The parameters and the MACs are those of the small one."
        )
    elif (
        {"speedup", "latency_ms"} & set(result.missed)
        and result.baselines
        and not (student or result.on_target)
    ):
        yield (
            "Where cuts fall short, optimize can distil into a smaller model, with --student "
            "timm/resnet18.a1_in1k, and pass a classifier's hard images on to yours, with --fallback."
        )


def openvino_lines(path: str, deployment: Deployment) -> str:
    """The code that opens a file as it was measured."""
    settings = {
        "INFERENCE_NUM_THREADS": deployment.threads,
        "INFERENCE_PRECISION_HINT": PRECISION_HINTS[deployment.dtype],
    }
    opening = f"model = openvino.compile_model({path!r}, 'CPU', {settings})"
    return f"import openvino\n\n{opening}\noutputs = model(images)[0]"


def delivered(result: Result) -> str | None:
    """Names the free conversion that a run delivered in place of a model of its own, if it did."""
    baseline = result.baseline(result.found_by)
    if not (baseline and result.verified_file):
        return None
    advice = " For more speed, raise --max-drop or --time-limit." * bool(result.steps)
    return f"Delivered: a free conversion ({conversion_name(baseline)}), with no layer removed.{advice}"
