"""The command line: its flags and its exit statuses. `commands` does the work."""

import argparse
import ast
import re
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from vitprune import commands, launch, target_commands
from vitprune.core.analysis import STUDIES
from vitprune.core.config import (
    AUTO,
    CHOICES,
    DEFAULT_MODEL,
    DEFAULT_SPEEDUP,
    JOINT_DEFAULTS,
    JOINT_ENV,
    METRIC_CHOICES,
    PAPER_EPOCHS,
    Config,
    flag,
    split_names,
)
from vitprune.core.errors import InputError, VitpruneError
from vitprune.core.leaderboard import LeaderboardFlags
from vitprune.core.predict_script import escape_unencodable_output
from vitprune.core.secrets import without_password
from vitprune.core.text import printable
from vitprune.runtimes import RUNTIMES

FAILED, BAD_INPUT, INTERRUPTED, TERMINATED = 1, 2, 130, 143
DEFAULT_DEPLOYMENT = f"Deployment (default: cpu, torch, batch {Config.batch_size}, every core)"
LEVERS_HELP = "all, or some of depth,tokens,resolution,bits,width (default: the environment's)"
SAMPLE_EPOCHS_HELP = "also sample MAP as published: N epochs at each step of its walks, on inherited weights"
OPTIMIZE_HELP = {
    "model": "folder, Hub ID, timm name or torchvision:NAME",
    "checkpoint": "your weights, for a timm or torchvision name",
    "data": "image folder, manifest or Parquet files",
    "speedup": "least speed-up (default: the most within --max-drop)",
    "latency_ms": "greatest median latency of a batch",
    "max_drop": "greatest loss of accuracy (default: 1)",
    "relative_to": "given (default): your model; best: the best conversion",
    "device": "cpu (default), cuda or mps",
    "runtime": f"auto (default), {', '.join(RUNTIMES)}",
    "batch_size": "images in one timed call (default: 1)",
    "time_limit": "(default: 30)",
    "out": "(default: a new folder in runs/)",
}


def main(argv: Sequence[str] | None = None) -> int:
    escape_unencodable_output()
    try:
        arguments = vars(build_parser().parse_args(argv))
        return launch.start(arguments.pop("command"), arguments)
    except VitpruneError as error:
        print(f"vitprune: error: {printable(without_password(str(error)))}", file=sys.stderr)
        return BAD_INPUT if isinstance(error, InputError) else FAILED
    except KeyboardInterrupt as interrupt:
        print("vitprune: interrupted.", file=sys.stderr)
        return TERMINATED if isinstance(interrupt, launch.Terminated) else INTERRUPTED


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="vitprune", description="Make a trained vision model faster, and measure the result."
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, function: Any, summary: str, **options: Any) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(
            name, help=summary, description=summary, allow_abbrev=False, **options
        )
        subparser.set_defaults(command=function)
        subparser.add_argument(
            "--json", dest="as_json", action="store_true", default=False, help="print JSON"
        )
        return subparser

    # Flags that are not given stay out, so that `Config` alone holds the defaults.
    optimize = command(
        "optimize",
        commands.run,
        "Make a model faster, and compare it with what a free conversion gives.",
        argument_default=argparse.SUPPRESS,
        usage="vitprune optimize --model MODEL --data PATH [options]",
        epilog="`vitprune run --help` lists its other flags, such as --dtype and --resume.",
        formatter_class=partial(argparse.HelpFormatter, max_help_position=24),
    )
    _add_optimize_flags(optimize)
    run = command(
        "run", commands.run, "Search, prune, finetune and verify.", argument_default=argparse.SUPPRESS
    )
    run.epilog = "Exit status: 0 when the target is met, 2 for bad input, 3 when the target is missed."
    _add_input_flags(run)
    _add_target_flags(run)
    _add_search_flags(run)
    _add_joint_flags(run)
    _add_run_flags(run)

    analyze = command(
        "analyze",
        commands.analyze,
        "Study how a model responds to removing layers, with plots.",
        argument_default=argparse.SUPPRESS,
    )
    _add_input_flags(analyze)
    _add_deployment_flags(analyze, DEFAULT_DEPLOYMENT)
    _add_study_flags(analyze)

    leaderboard = command(
        "leaderboard",
        commands.leaderboard,
        "Compare the search algorithms, on a table of 4,096 measured plans.",
        argument_default=argparse.SUPPRESS,
    )
    _add_leaderboard_flags(leaderboard)

    predict = command("predict", commands.predict, "Run a run's model on image files.")
    predict.add_argument("run", type=Path, metavar="RUN")
    predict.add_argument("images", type=Path, nargs="+", metavar="IMAGE")

    latency = command(
        "latency",
        target_commands.latency,
        "Measure a model's latency table on this device, for a search on another.",
        argument_default=argparse.SUPPRESS,
    )
    _add_latency_flags(latency)

    evaluate = command(
        "eval", target_commands.evaluate, "Measure the accuracy and latency of a run's model here."
    )
    evaluate.add_argument("run", type=Path, metavar="RUN")
    evaluate.add_argument(
        "--data", type=Path, help="folder or manifest; its test split if it has one (default: the run's)"
    )
    _add_deployment_flags(evaluate, "Deployment (default: the run's, or its latency table's)")

    export = command("export", commands.export, "Write a run's model for serving, and measure that file.")
    _add_export_flags(export)

    report = command("report", commands.report, "Write a run's report.html again, from its folder alone.")
    report.add_argument("run", type=Path, metavar="RUN")
    report.add_argument("--out", type=Path, metavar="FILE.html", help="(default: inside the run's folder)")

    fit = command(
        "map", commands.fit_table, "Fit MAP to a table of samples, and print the best split of a budget."
    )
    fit.add_argument(
        "table", type=Path, metavar="TABLE.csv", help="columns: attention_removed,gelu_removed,accuracy"
    )
    fit.add_argument("--layers", type=int, required=True, help="blocks in the model")
    fit.add_argument("--budget", type=int, required=True, help="sites to remove")
    return parser


def _add_optimize_flags(parser: argparse.ArgumentParser) -> None:
    """All of `run`'s, of which the help shows a few."""
    for add_flags in (
        _add_input_flags,
        _add_target_flags,
        _add_search_flags,
        _add_joint_flags,
        _add_run_flags,
    ):
        add_flags(parser)
    parser.set_defaults(optimize=True)
    for group in parser._action_groups:
        group.title, group.description = group.title and group.title.partition(" (")[0], None
        for action in group._group_actions:
            action.help = OPTIMIZE_HELP.get(action.dest, argparse.SUPPRESS)
            action.metavar = {"runtime": "NAME", "relative_to": "WHAT"}.get(action.dest, action.metavar)


def _add_leaderboard_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--searchers",
        type=split_names,
        metavar="A,B",
        help=f"names or module:Class; the first leads (default: {','.join(LeaderboardFlags.searchers)})",
    )
    add(
        "--seeds", type=int, metavar="N", help=f"each with its own target (default: {LeaderboardFlags.seeds})"
    )
    add(
        "--evaluations",
        type=int,
        nargs="+",
        metavar="N",
        help=f"the budgets to compare at (default: {' '.join(map(str, LeaderboardFlags.evaluations))})",
    )
    add(
        "-n",
        "--n-timesteps",
        type=int,
        metavar="N",
        help=f"PPO's and DQN's steps (default: {LeaderboardFlags.n_timesteps})",
    )
    add(
        "--n-trials",
        type=int,
        metavar="N",
        help=f"TPE's and random's trials (default: {LeaderboardFlags.n_trials})",
    )
    add(
        "--out",
        type=Path,
        default=Path("runs/leaderboard"),
        metavar="DIR",
        help="(default: runs/leaderboard)",
    )


def _add_export_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN")
    add(
        "--format",
        choices=("onnx", "openvino", "pt2"),
        help="pt2 is torch.export's (default: openvino if the run was measured on that, and else onnx)",
    )
    add("--out", type=Path, required=True, metavar="DIR", help="the folder to write")
    add(
        "--float",
        dest="in_float",
        action="store_true",
        help="in float32; without --format, as ONNX with standard operators alone",
    )
    add("--force", action="store_true", help="go on though the run missed its target, or did not finish")
    add("--pick", type=int, metavar="N", help="that step's model, of a run with --max-drop alone")
    add("--with-preprocessing", action="store_true", help="a model that takes uint8 images of any size")
    add("--data", type=Path, metavar="PATH", help="images to calibrate and test on (default: the run's)")


def _add_input_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("Model and data").add_argument
    add("--model", help=f"folder, Hub ID, timm name or torchvision:NAME (default: {DEFAULT_MODEL})")
    add("--checkpoint", type=Path, metavar="FILE", help="weights for --model, as safetensors or a state dict")
    add("--use-ema", action="store_true", help="take the checkpoint's EMA weights")
    add("--model-kwargs", nargs="+", action=_Pairs, metavar="K=V", help="arguments for timm.create_model")
    add("--img-size", type=int, metavar="N", help="image side in pixels (default: the model's)")
    add("--crop-pct", type=float, metavar="SHARE", help="centre crop (default: the model's)")
    add(
        "--resize", choices=CHOICES["resize"], help="how an image becomes a square (default: the model's way)"
    )
    add("--bgr", action="store_true", help="the model takes blue first, as OpenCV reads images")
    add("--white-level", type=float, metavar="N", help="white in 16-bit or float images, such as 4095")
    add("--mean", type=float, nargs="+", help="normalisation mean (default: the model's)")
    add("--std", type=float, nargs="+", help="normalisation deviation (default: the model's)")
    add(
        "--data",
        type=Path,
        metavar="PATH",
        help="image folder, manifest, Parquet files or WebDataset shards (default: scikit-learn's digits)",
    )
    add("--class-map", type=Path, metavar="FILE", help="the model's class names, in the order of its outputs")
    add(
        "--task",
        choices=CHOICES["task"],
        help="what the outputs are (default: auto, from the model's configuration)",
    )
    add(
        "--new-head",
        action="store_true",
        help="fit a new head to the data's classes, in place of the model's",
    )
    add(
        "--head-activation",
        choices=CHOICES["head_activation"],
        help="the activation between the linear layers of a checkpoint's head",
    )
    add(
        "--skip-accuracy-check",
        action="store_true",
        help="go on though the dense model and the labels disagree",
    )


def _add_target_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        f"Target (default: --speedup {DEFAULT_SPEEDUP}; all that are given must hold)"
    ).add_argument
    add("--speedup", type=float, metavar="RATIO", help="least measured speed-up")
    add(
        "--max-drop",
        type=float,
        metavar="POINTS",
        help="greatest loss of accuracy; alone, it asks for the fastest",
    )
    add("--max-class-drop", type=float, metavar="POINTS", help="greatest loss of any one class's recall")
    add("--latency-ms", type=float, metavar="T", help="greatest median latency of a batch")
    add(
        "--relative-to",
        choices=CHOICES["relative_to"],
        help="what --speedup is over: the model in eager PyTorch, the dense float model on the same runtime "
        "(default), or the best baseline",
    )
    add("--baselines", action="store_true", help="also measure each conversion that needs no search")
    add("--metric", choices=METRIC_CHOICES, help="what the points are counted in (default: top1)")
    add("--budget", type=int, metavar="K", help="number of sites to remove")
    add("--max-size-mb", type=float, metavar="MB", help="greatest size of the model's file")
    add("--plan", type=Path, metavar="FILE", help="apply this plan, and skip the search")
    add(
        "--latency-table",
        type=Path,
        metavar="FILE",
        help="meet the target on the device where `vitprune latency` wrote this",
    )
    _add_deployment_flags(parser, DEFAULT_DEPLOYMENT, AUTO)


def _add_latency_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("Model, as for `vitprune run`").add_argument
    add("--model", required=True, help="folder, Hub ID, timm name or torchvision:NAME")
    add("--checkpoint", type=Path, metavar="FILE", help="weights for --model, in place of a download")
    add("--model-kwargs", nargs="+", action=_Pairs, metavar="K=V", help="arguments for timm.create_model")
    add("--img-size", type=int, metavar="N", help="image side in pixels (default: the model's)")
    add("--task", choices=CHOICES["task"], help="(default: classify)")
    add("--levers", type=split_names, metavar="A,B", help=LEVERS_HELP)
    add("--env", choices=CHOICES["env"], help="the environment that will search on the table")
    add("--out", type=Path, default=Path("latency.json"), metavar="FILE", help="(default: latency.json)")
    _add_deployment_flags(parser, DEFAULT_DEPLOYMENT)


def _add_deployment_flags(parser: argparse.ArgumentParser, title: str, *more_runtimes: str) -> None:
    add = parser.add_argument_group(title).add_argument
    add("--device", help="cpu, cuda, cuda:N or mps")
    add(
        "--runtime",
        choices=(*RUNTIMES, *more_runtimes),
        help="what runs the model when it is timed and tested",
    )
    add("--dtype", choices=CHOICES["dtype"], help="the float precision of the deployment")
    add("-b", "--batch-size", type=int, metavar="N", help="images in one timed call")
    add("--num-threads", type=int, metavar="N", help="CPU threads")


def _add_search_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("Search").add_argument
    add("--env", choices=CHOICES["env"], help="the environment")
    add("--algo", help="the lead searcher: ppo (default), dqn, tpe, map, greedy, evo, random or exact")
    add(
        "--compare",
        type=split_names,
        metavar="A,B",
        help=f"searchers beside it, or none (default: {','.join(Config.compare)})",
    )
    add(
        "--search-space",
        choices=CHOICES["search_space"],
        help="which sites go, or only how many (default: sites)",
    )
    add("--levers", type=split_names, metavar="A,B", help=LEVERS_HELP)
    add(
        "-n",
        "--n-timesteps",
        type=int,
        metavar="N",
        help=f"PPO's and DQN's steps (default: {Config.n_timesteps})",
    )
    add("--n-trials", type=int, metavar="N", help=f"TPE's and random's trials (default: {Config.n_trials})")
    add(
        "--evaluations",
        type=int,
        metavar="N",
        help=f"real evaluations for each searcher (default: {Config.evaluations})",
    )
    add("--profile", type=Path, metavar="FILE", help="search this profile.json, and measure no new one")
    add(
        "--map-from", type=Path, metavar="RUN", help="start from a related model's predictor, and sample none"
    )
    add("--sample-epochs", type=float, metavar="N", help=SAMPLE_EPOCHS_HELP)
    add(
        "-i",
        "--trained-agent",
        type=Path,
        metavar="RUN",
        help="use this run's PPO policy, or with pretrained the package's, and train none",
    )
    add(
        "--hyperparams", nargs="+", action=_Pairs, metavar="K=V", help="arguments for Stable-Baselines3's PPO"
    )
    add("--storage", metavar="FILE|URL", help="share the evaluations in this Optuna journal or PostgreSQL")
    add("--study-name", metavar="NAME", help="the study that the workers share")


def _add_joint_flags(parser: argparse.ArgumentParser) -> None:
    defaults = " ".join(
        f"{flag(name)} {','.join(each) if isinstance(each, tuple) else each}"
        for name, each in JOINT_DEFAULTS.items()
    )
    add = parser.add_argument_group(
        f"--env {JOINT_ENV}", f"Its defaults: {defaults}. Further searchers: uniform, amc, haq and decore."
    ).add_argument
    add("--fewer-params", type=float, metavar="PERCENT", help="least share of the parameters to remove")
    add(
        "--importance",
        choices=CHOICES["importance"],
        help="what picks the channels (default: activation, and obs in optimize)",
    )
    add("--env-kwargs", nargs="+", action=_Pairs, metavar="K=V", help="reward=product gives HAD-MC's reward")


def _add_study_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("Studies").add_argument
    add("--studies", type=split_names, metavar="A,B", help=f"some of {','.join(STUDIES)} (default: all)")
    add("--profile", type=Path, metavar="FILE", help="take MAP's samples from this profile")
    add("--table", type=Path, metavar="TABLE.csv", help="take them from a table, as `vitprune map` does")
    add("--layers", type=int, metavar="N", help="blocks in the table's model")
    add("--sample-epochs", type=float, metavar="N", help=SAMPLE_EPOCHS_HELP)
    add("--map-from", type=Path, metavar="RUN", help="the other model of the transfer study")
    add("--budget", type=int, metavar="K", help="sites to remove (default: a third of them)")
    add("--epochs", type=float, metavar="N", help="finetuning in the recovery study (default: 0.25)")
    add("--seed", type=int, help=f"(default: {Config.seed})")
    add(
        "--out",
        type=Path,
        metavar="DIR",
        help=f"the folder to write (default: a new one in {Config.log_folder})",
    )


def _add_run_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("Recovery and run").add_argument
    add(
        "--epochs",
        type=float,
        metavar="N",
        help="finetuning epochs (default: 3, or all that --time-limit leaves)",
    )
    add(
        "--recipe",
        choices=CHOICES["recipe"],
        help=f"paper finetunes on every image, augmented, for {PAPER_EPOCHS} epochs (default: quick)",
    )
    add("--unlabelled", type=Path, metavar="DIR", help="further images to finetune on, which need no labels")
    add("--time-limit", type=float, metavar="MINUTES", help="fit the whole run into this time")
    add("--seed", type=int, help=f"(default: {Config.seed})")
    add(
        "-f",
        "--log-folder",
        type=Path,
        metavar="DIR",
        help=f"where run folders go (default: {Config.log_folder})",
    )
    add("--out", type=Path, metavar="DIR", help="this run's folder")
    add(
        "-tb",
        "--tensorboard-log",
        type=Path,
        metavar="DIR",
        help="TensorBoard's folder (default: inside the run's)",
    )
    add(
        "--num-workers", type=int, metavar="N", help="processes that read images (default: up to 8 for a GPU)"
    )
    add("--stop-after", choices=CHOICES["stop_after"], help="end the run after this stage")
    add("--resume", action="store_true", help="continue the run in --out, or start it")
    add("--replay", type=Path, metavar="RUN", help="repeat that run, with its settings, counts and timings")
    add("-P", "--progress", action="store_true", help="redraw the bars live even when not on a terminal")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        command = "vitprune COMMAND" if message.startswith("unrecognized") else self.prog
        raise InputError(f"{message}. See {command} --help.")


class _Pairs(argparse.Action):
    """`key=value` as in timm, or `key:value` as in RL Baselines3 Zoo. Values are never run as code."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: Any = None,
    ) -> None:
        pairs = vars(namespace).setdefault(self.dest, {})
        for pair in values:
            if not (parts := re.fullmatch(r"(\w+)[=:](.*)", pair)):
                parser.error(f"{option_string} takes key=value, not {pair}")
            key, text = parts.groups()
            try:
                pairs[key] = ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
            except (ValueError, SyntaxError):
                pairs[key] = text
