"""The commands that run on the target device. Imports wait until they are needed, as in `commands`."""

import os
from pathlib import Path
from typing import Any

from vitprune.commands import DONE, TARGET_MISSED, warn_of_failure
from vitprune.core.config import Config
from vitprune.core.errors import InputError
from vitprune.core.storage import to_json, write_json
from vitprune.core.text import printable


def latency(as_json: bool, out: Path, **flags: Any) -> int:
    config = Config.of(flags)
    if out.is_dir() or not (out.parent.is_dir() and os.access(out.parent, os.W_OK)):
        raise InputError(f"--out {out} cannot be written. Name a file in a writable folder.")
    from vitprune.outputs.terminal import TerminalProgress
    from vitprune.predictor.sites.costs import PlanCosts
    from vitprune.stages.profile import measure_device_table

    table = measure_device_table(config, TerminalProgress())
    write_json(out, table)
    if as_json:
        print(to_json(table), end="")
        return DONE
    if table.layout and table.latency:
        dense_ms = PlanCosts(table.layout, table.latency).dense_latency_ms
        print(f"The table's median error on held-out plans: {table.latency.check_error_percent:.1f}%")
    else:
        dense_ms = table.layers.latency_ms if table.layers else 0
    print(f"Measured on {printable(table.machine)} ({table.deployment}): dense {dense_ms:.2f} ms")
    print(
        "Search for this device on any machine with: "
        f"vitprune run --env {config.env} --latency-table {printable(str(out))}"
    )
    return DONE


def evaluate(run: Path, data: Path | None, as_json: bool, **deployment_flags: Any) -> int:
    from vitprune.inference import evaluate_run
    from vitprune.outputs.terminal import TerminalProgress
    from vitprune.outputs.wording import metric_name

    given = {name: value for name, value in deployment_flags.items() if value is not None}
    measured = evaluate_run(run, data, given, TerminalProgress())
    warn_of_failure(run)
    status = TARGET_MISSED if measured.speed_target_met is False else DONE
    if as_json:
        print(to_json(measured), end="")
        return status
    lack = "none, for lack of labels" if measured.images else "none, for lack of images"
    accuracy = lack if measured.accuracy is None else f"{measured.accuracy:.2f}%"
    if measured.may_be_seen:
        accuracy = "not shown, since the model was probably trained on these images; give others with --data"
    metric = metric_name(measured.metric)
    print(f"Measured {metric}: {accuracy} ({measured.images} images, {measured.split})")
    print(f"Measured latency: {measured.latency_ms:.2f} ms ({printable(str(measured.deployment))})")
    if speedup := measured.speedup:
        print(
            f"Speed-up: {speedup.measured:.2f}x measured here, 95% interval {speedup.low:.2f} to "
            f"{speedup.high:.2f}; the latency table predicted {speedup.predicted:.2f}x"
        )
    if measured.speed_target_met is not None:
        print(f"Speed target {'met' if measured.speed_target_met else 'MISSED'} on this machine")
    return status
