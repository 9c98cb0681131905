"""A run's folder."""

import itertools
import os
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from vitprune.core.config import PLACE_FLAGS, Config
from vitprune.core.errors import InputError
from vitprune.core.flags import flag
from vitprune.core.policy import POLICY, Policy
from vitprune.core.result import Result
from vitprune.core.scratch import utf8_path
from vitprune.core.secrets import without_password
from vitprune.core.storage import (
    FORMAT_VERSION,
    SCRATCH_PREFIX,
    as_fields,
    atomic_path,
    check_version,
    read_json,
    write_json,
)

CONFIG, PROFILE, PLAN, RESULT = "config.json", "profile.json", "plan.json", "result.json"
TENSORBOARD, ANALYSIS, UNFINISHED = "tensorboard", "analysis.json", "unfinished"
CHANGES, REPORT = "changes.json", "report.html"

README, SCRIPT, STEPS = "README.md", "predict.py", "steps"
BUDGET = "budget.json"
# Switches in the settings of earlier releases, which every run now has on.
RETIRED_SETTINGS = ("groups_copies", "finetunes_demo")


def create_folder(config: Config, lock: Callable[[Path], None] = lambda _: None) -> Path:
    """The run's folder, with its settings. Another process may have begun there before `lock` takes it."""
    check_destination(config)
    folder = config.out or _new_folder(config)
    folder.mkdir(parents=True, exist_ok=True)
    lock(folder)
    check_destination(config)
    write_json(folder / CONFIG, _as_stored(config, folder))
    return folder


def write_policy(folder: Path, policy: Policy) -> None:
    versions = {
        "format_version": FORMAT_VERSION,
        "observation_version": policy.observation_version,
        "network": policy.network,
    }
    with atomic_path(folder / POLICY) as scratch:
        scratch.write_bytes(save(policy.weights, {name: str(each) for name, each in versions.items()}))


def read_policy(source: Path) -> Policy:
    """The policy of a run's folder, or of the file itself."""
    path = source / POLICY if source.is_dir() else source
    try:
        with utf8_path(path) as opened, safe_open(opened, "numpy") as file:
            weights = {name: file.get_tensor(name) for name in file.offset_keys()}
            metadata = file.metadata() or {}
        # Files from before there was a choice name no network.
        versions = {"network": "1"} | metadata
        version, observation, network = (
            int(versions[key]) for key in ("format_version", "observation_version", "network")
        )
    except (OSError, SafetensorError, KeyError, ValueError, TypeError) as error:
        raise InputError(
            f"-i {source} holds no policy. Give the folder of a run in which PPO searched."
        ) from error
    check_version(path, version)
    return Policy(weights, observation, network)


def check_destination(config: Config) -> None:
    """Fails now, and not after the work, if the run cannot be written or would overwrite another."""
    check_writable(*(("--out", config.out) if config.out else ("--log-folder", config.log_folder)))
    if config.tensorboard_log:
        check_writable("--tensorboard-log", config.tensorboard_log)
    if not config.out or _is_empty(config.out):
        return
    if not (config.resume and (config.out / CONFIG).exists()):
        raise InputError(
            f"--out {config.out} is not empty. Choose a new folder, or add --resume if it holds this run."
        )
    # Compared as JSON, in which a tuple and a list are the same.
    before, now = as_fields(stored_config(config.out)), as_fields(_as_stored(config, config.out))
    if config.data and (stored := read_config(config.out).data) and stored.resolve() == config.data.resolve():
        now["data"] = before["data"]
    # Release 1 stored its default task as classify.
    if (before["task"], now["task"]) == ("classify", "auto"):
        now["task"] = "classify"
    if before.get("time_limit") and now.get("time_limit"):
        now["time_limit"] = before["time_limit"]
    for name in before | now:
        if name not in PLACE_FLAGS and before.get(name) != now.get(name):
            raise InputError(
                f"The run in {config.out} has {flag(name)} {before.get(name)}, not {now.get(name)}. "
                "Resume it with its own settings, or choose a new --out."
            )


def _is_scratch(entry: Path) -> bool:
    """What a run leaves that is killed before it has written its settings."""
    holds_a_lock_at_most = entry.name == UNFINISHED and all(each.name == "lock" for each in entry.glob("*"))
    return holds_a_lock_at_most or entry.name.startswith(SCRATCH_PREFIX)


def stored_config(run: Path) -> Config:
    """Returns a run's settings as they were stored, less those that no longer exist."""
    return read_json(run / CONFIG, Config, RETIRED_SETTINGS)


def read_result(run: Path) -> Result | None:
    """Returns a run's result, or None if the run has not ended."""
    return read_json(run / RESULT, Result) if (run / RESULT).exists() else None


def read_config(run: Path) -> Config:
    """Returns a run's settings, with its data's path as it is from the present working directory."""
    config = stored_config(run)
    found = config.data_from_run and (run / config.data_from_run).resolve()
    # A pattern of shards names no file, but its folder exists.
    is_there = found and (found.exists() or ("{" in found.name and found.parent.exists()))
    return replace(config, data=found) if is_there else config


def _as_stored(config: Config, folder: Path) -> Config:
    """Returns the settings without a password, and with the way from the run's folder to its data.

    With that, `eval` and `export` find the data from any working directory. An absolute path would give the
    user's name away, and so would a way that starts outside the working directory.
    """
    is_nearby = (
        config.data
        and not config.data.is_absolute()
        and folder.resolve().is_relative_to(Path.cwd().resolve())
    )
    way = (
        Path(os.path.relpath(Path.cwd().resolve() / str(config.data), folder.resolve()))
        if is_nearby
        else None
    )
    return replace(config, data_from_run=way, storage=config.storage and without_password(config.storage))


def check_writable(flag_name: str, path: Path) -> None:
    existing = next(folder for folder in (path.resolve(), *path.resolve().parents) if folder.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise InputError(f"{flag_name} {path} cannot be written, for {existing} is not a writable folder.")


def check_empty(out: Path, flag_name: str = "--out") -> None:
    if not _is_empty(out):
        raise InputError(f"{flag_name} {out} is not empty. Choose a new folder.")


def _is_empty(out: Path) -> bool:
    # Until `new` is made, `keep/new/..` does not exist, though `keep` does.
    real = out.resolve()
    return not real.is_dir() or all(map(_is_scratch, real.iterdir()))


def _new_folder(config: Config) -> Path:
    stem = f"{config.env}-{time.strftime('%Y%m%d-%H%M%S')}"
    for number in itertools.count(1):
        path = config.log_folder / (stem if number == 1 else f"{stem}-{number}")
        try:
            path.mkdir(parents=True)
            break
        except FileExistsError:
            continue
    return path
