"""`vitprune run`, which is also `train_agent.py`."""

from argparse import ArgumentParser
from typing import Any

from vitprune.cli.arguments import INPUTS, add_deployment, add_fields, fields_from
from vitprune.cli.output import DONE, TARGET_MISSED
from vitprune.core.config import AUTO, DEFAULT_SPEEDUP, JOINT_DEFAULTS, JOINT_ENV, Config
from vitprune.core.errors import InputError
from vitprune.core.flags import flag
from vitprune.core.storage import to_json
from vitprune.report.terminal import TerminalProgress

SUMMARY = "Search, prune, finetune and verify."


def add_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group
    parser.epilog = "Exit status: 0 when the target is met, 2 for bad input, 3 when the target is missed."
    add_fields(group("Model and data"), Config, INPUTS)
    target = group(f"Target (default: --speedup {DEFAULT_SPEEDUP}; all that are given must hold)")
    add_fields(target, Config, fields_from("speedup", "latency_table"))
    add_deployment(parser, AUTO)
    add_fields(group("Search"), Config, fields_from("env", "study_name"))
    defaults = " ".join(
        f"{flag(name)} {','.join(each) if isinstance(each, tuple) else each}"
        for name, each in JOINT_DEFAULTS.items()
    )
    joint = group(
        f"--env {JOINT_ENV}", f"Its defaults: {defaults}. Further searchers: uniform, amc, haq and decore."
    )
    add_fields(joint, Config, fields_from("fewer_params", "env_kwargs"))
    add_fields(rest := group("Recovery and run"), Config, fields_from("student", "replay"))
    rest.add_argument("-P", "--progress", action="store_true", help="redraw the bars even off a terminal")


def execute(as_json: bool, progress: bool = False, **flags: Any) -> int:
    config = Config.of(flags)
    if config.optimize and not (config.model and config.data):
        raise InputError("optimize needs --model and --data, or the --replay of a run that names them.")
    from vitprune import pipeline
    from vitprune.report.summary import print_result

    result = pipeline.run(config, TerminalProgress(always_live=progress))
    if as_json:
        print(to_json(result), end="")
    else:
        print_result(result)
    return TARGET_MISSED if result.target_met is False else DONE
