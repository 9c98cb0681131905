"""A run's folder."""

import itertools
import os
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from vitprune.core.config import Config, flag
from vitprune.core.errors import InputError
from vitprune.core.policy import POLICY, Policy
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
# These say where a run is and how far it goes, and so may change when it is resumed.
FREE_ON_RESUME = ("resume", "stop_after", "out", "log_folder", "tensorboard_log", "num_workers")


def create_folder(config: Config, lock: Callable[[Path], None] = lambda _: None) -> Path:
    """The run's folder, with its settings. Another process may have begun there before `lock` takes it."""
    check_destination(config)
    folder = config.out or _new_folder(config)
    folder.mkdir(parents=True, exist_ok=True)
    lock(folder)
    check_destination(config)
    write_json(folder / CONFIG, _as_stored(config))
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
    if not config.out or not config.out.exists() or all(map(_is_scratch, config.out.iterdir())):
        return
    if not (config.resume and (config.out / CONFIG).exists()):
        raise InputError(
            f"--out {config.out} is not empty. Choose a new folder, or add --resume if it holds this run."
        )
    # Compared as JSON, in which a tuple and a list are the same.
    before, now = as_fields(read_json(config.out / CONFIG, Config)), as_fields(_as_stored(config))
    # Release 1 stored its default task as classify.
    if (before["task"], now["task"]) == ("classify", "auto"):
        now["task"] = "classify"
    for name in before | now:
        if name not in FREE_ON_RESUME and before.get(name) != now.get(name):
            raise InputError(
                f"The run in {config.out} has {flag(name)} {before.get(name)}, not {now.get(name)}. "
                "Resume it with its own settings, or choose a new --out."
            )


def _is_scratch(entry: Path) -> bool:
    """What a run leaves that is killed before it has written its settings."""
    holds_a_lock_at_most = entry.name == UNFINISHED and all(each.name == "lock" for each in entry.glob("*"))
    return holds_a_lock_at_most or entry.name.startswith(SCRATCH_PREFIX)


def _as_stored(config: Config) -> Config:
    """`vitprune eval` must find the data again from any working directory."""
    storage = config.storage and without_password(config.storage)
    return replace(config, data=config.data and config.data.resolve(), storage=storage)


def check_writable(flag_name: str, path: Path) -> None:
    existing = next(folder for folder in (path.absolute(), *path.absolute().parents) if folder.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise InputError(f"{flag_name} {path} cannot be written, for {existing} is not a writable folder.")


def check_empty(out: Path) -> None:
    if out.is_dir() and any(out.iterdir()):
        raise InputError(f"--out {out} is not empty. Choose a new folder.")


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
