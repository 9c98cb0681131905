"""`vitprune eval`, which runs on the target device."""

from argparse import ArgumentParser
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vitprune.cli.arguments import DEPLOYMENT, add_deployment
from vitprune.cli.output import DONE, TARGET_MISSED, show, warn_of_failure
from vitprune.core.config import Config
from vitprune.core.flags import flags_of
from vitprune.report.terminal import TerminalProgress
from vitprune.report.wording import metric_name

if TYPE_CHECKING:
    from vitprune.serving.inference import Evaluation

SUMMARY = "Measure the accuracy and latency of a run's model here."


def add_flags(parser: ArgumentParser) -> None:
    parser.epilog = "A flag that is left out has the run's value, or its latency table's."
    parser.add_argument("run", type=Path, metavar="RUN")
    parser.add_argument("--data", type=Path, help="folder or manifest; its test split if it has one")
    add_deployment(
        parser, **{name: {"help": flags_of(Config)[name].text.partition(" (")[0]} for name in DEPLOYMENT}
    )


def execute(run: Path, as_json: bool, data: Path | None = None, **deployment: Any) -> int:
    from vitprune.serving.inference import evaluate_run

    measured = evaluate_run(run, data, deployment, TerminalProgress())
    warn_of_failure(run)
    show(measured, _lines(measured), as_json)
    return TARGET_MISSED if measured.speed_target_met is False else DONE


def _lines(measured: "Evaluation") -> Iterator[str]:
    lack = "none, for lack of labels" if measured.images else "none, for lack of images"
    accuracy = lack if measured.accuracy is None else f"{measured.accuracy:.2f}%"
    if measured.may_be_seen:
        accuracy = "not shown, since the model was probably trained on these images; give others with --data"
    yield f"Measured {metric_name(measured.metric)}: {accuracy} ({measured.images} images, {measured.split})"
    yield f"Measured latency: {measured.latency_ms:.2f} ms ({measured.deployment})"
    if speedup := measured.speedup:
        yield (
            f"Speed-up: {speedup.measured:.2f}x measured here, 95% interval {speedup.low:.2f} to "
            f"{speedup.high:.2f}; the latency table predicted {speedup.predicted:.2f}x"
        )
    if measured.speed_target_met is not None:
        yield f"Speed target {'met' if measured.speed_target_met else 'MISSED'} on this machine"
