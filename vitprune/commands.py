"""What each command does and prints. Imports wait until they are needed, so that `--help` is quick."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from vitprune.core.config import Config
from vitprune.core.errors import InputError
from vitprune.core.leaderboard import LeaderboardFlags
from vitprune.core.storage import coerce, to_json
from vitprune.core.text import printable

DONE, TARGET_MISSED = 0, 3


def run(as_json: bool, progress: bool = False, **flags: Any) -> int:
    config = Config.of(flags)
    if config.optimize and not (config.model and config.data):
        raise InputError("optimize needs --model and --data, or the --replay of a run that names them.")
    from vitprune import pipeline
    from vitprune.outputs.summary import print_result
    from vitprune.outputs.terminal import TerminalProgress

    result = pipeline.run(config, TerminalProgress(always_live=progress))
    if as_json:
        print(to_json(result), end="")
    else:
        print_result(result)
    return TARGET_MISSED if result.target_met is False else DONE


def export(run: Path, as_json: bool, **flags: Any) -> int:
    from vitprune.exporting.command import export_run
    from vitprune.exporting.record import ExportOptions
    from vitprune.outputs.terminal import TerminalProgress

    exported, is_newly_missed = export_run(run, ExportOptions(**flags), TerminalProgress())
    print(
        to_json(exported) if as_json else "".join(f"{printable(line)}\n" for line in exported.lines()), end=""
    )
    return TARGET_MISSED if is_newly_missed else DONE


def analyze(
    as_json: bool,
    studies: tuple[str, ...] = (),
    table: Path | None = None,
    layers: int | None = None,
    **flags: Any,
) -> int:
    config = coerce(Config, {"groups_copies": True} | flags)
    from vitprune.analysis.command import Request, analyze
    from vitprune.analysis.text import study_lines
    from vitprune.outputs.terminal import TerminalProgress

    analysis, folder = analyze(Request(config, studies, table, layers), TerminalProgress())
    if as_json:
        print(to_json(analysis), end="")
    else:
        print(*map(printable, [*study_lines(analysis), f"Figures and plots: {folder}"]), sep="\n")
    return DONE


def leaderboard(as_json: bool, out: Path, **flags: Any) -> int:
    parsed = coerce(LeaderboardFlags, flags)
    from vitprune.analysis.leaderboard import PLOT, run_leaderboard
    from vitprune.analysis.text import leaderboard_lines
    from vitprune.outputs.terminal import TerminalProgress

    board = run_leaderboard(parsed, out, TerminalProgress())
    if as_json:
        print(to_json(board), end="")
    else:
        print(*map(printable, [*leaderboard_lines(board), f"Plot: {out / PLOT}"]), sep="\n")
    return DONE


def predict(run: Path, images: list[Path], as_json: bool) -> int:
    from vitprune.core.predict_script import as_text
    from vitprune.inference import predict_files
    from vitprune.outputs.terminal import TerminalProgress

    predictions = predict_files(run, images, TerminalProgress())
    warn_of_failure(run)
    lines = [f"{printable(each['image'])}\t{as_text(each)}" for each in predictions]
    print(json.dumps(predictions, indent=1) if as_json else "\n".join(lines))
    return DONE


def warn_of_failure(run: Path) -> None:
    from vitprune.artifacts.integrity import doubt_about

    if doubt := doubt_about(run):
        print(printable(f"Warning: {run}: {doubt}"), file=sys.stderr)


def report(run: Path, as_json: bool, out: Path | None = None) -> int:
    from vitprune.artifacts.report import write_report

    written = write_report(run, out)
    if written.warning:
        print(f"Warning: {written.warning}", file=sys.stderr)
    print(to_json(written) if as_json else f"Report: {printable(written.file)}\n", end="")
    return DONE


def fit_table(table: Path, layers: int, budget: int, as_json: bool) -> int:
    from vitprune.analysis.text import degree_lines
    from vitprune.inputs.map_table import read_map_table
    from vitprune.predictor.sites.polynomial import check_enough, fit_map
    from vitprune.predictor.sites.studies import degree_study

    samples = read_map_table(table, layers)
    check_enough(samples, table)
    polynomial = fit_map(*samples)
    split = polynomial.best_split(budget)
    if as_json:
        fit = {
            "coefficients": polynomial.coefficients.tolist(),
            "cross_validation": list(map(asdict, polynomial.validation)),
        }
        print(json.dumps({"degree": polynomial.degree, **asdict(split), **fit}, indent=1))
        return DONE
    print(*degree_lines(degree_study(samples)), sep="\n")
    print(
        f"Remove {split.attention} attention layers and {split.gelu} GELUs: "
        f"predicted accuracy {split.predicted_accuracy:.2f}"
    )
    return DONE
