"""The profiles, policies and tables of measured plans that come with the package."""

import json
from functools import cache
from importlib.resources import files
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from vitprune.core.config import DEPTH_ENV, JOINT_ENV, TABLE_ENVS
from vitprune.core.errors import InputError
from vitprune.core.profile import ImagePasses, Profile
from vitprune.core.storage import FORMAT_VERSION, as_fields, coerce
from vitprune.predictor.measured import MeasuredPlans
from vitprune.store.profiles import read_profile

ENVS = Path(str(files("vitprune.envs")))
PROFILES: dict[str, Path] = {DEPTH_ENV: ENVS / "profiles", JOINT_ENV: ENVS / "profiles" / "joint"}
# The first has a folder for each environment's pretrained policy.
POLICIES, TABLES = ENVS / "policies", ENVS / "tables"
# The policy that PPO starts from on the leaderboard. It was trained without the tables' models.
LEADERBOARD_POLICY = "leaderboard"
DEFAULT, JOINT_DEFAULT = "dinov2-small-cifar10", "resnet18-neu-det"
# Neither the generator nor a pretrained policy has seen these, in either environment.
HELD_OUT = ("dinov2-small-caltech101", "vit-base-imagenet")
COLUMNS = ("top1", "logit_error", "screened_error")


def names(env: str = DEPTH_ENV) -> list[str]:
    return sorted(path.stem for path in PROFILES[env].glob("*.json"))


def splits(env: str) -> dict[str, list[str]]:
    return {
        "training": [name for name in names(env) if name not in HELD_OUT],
        "held-out": [name for name in names(env) if name in HELD_OUT],
    }


def stored_path(source: str | Path) -> Path:
    return Path(source, "profile.json") if Path(source).is_dir() else Path(source)


def open_profile(source: str | Path | Profile, env: str = DEPTH_ENV) -> Profile:
    """Returns the profile of a file, of a run's folder, or of a bundled name."""
    if not isinstance(profile := source, Profile):
        path = stored_path(profile)
        if not path.is_file() and str(source) in names(env):
            path = PROFILES[env] / f"{source}.json"
        if not path.exists():
            raise InputError(f"Cannot read {path}. Name a profile.json, or one of {', '.join(names(env))}.")
        profile = read_profile(path)
    if profile.env != env:
        name = "This" if isinstance(source, Profile) else source
        raise InputError(f"{name} is a profile of {profile.env}, not of {env}. Check --env.")
    return profile


@cache
def open_table(name: str) -> MeasuredPlans:
    """Returns a bundled table of measured plans."""
    if name not in TABLE_ENVS.values():
        raise InputError(f"The tables of measured plans are {', '.join(TABLE_ENVS.values())}, not {name}.")
    with safe_open(TABLES / f"{name}.safetensors", "numpy") as file:
        profile, passes = (json.loads(file.metadata()[key]) for key in ("profile", "passes"))
        columns = [file.get_tensor(each).astype(float) for each in COLUMNS]
    return MeasuredPlans(coerce(Profile, profile), coerce(ImagePasses, passes), *columns)


def write_table(path: Path, table: MeasuredPlans) -> None:
    """Writes a table with 16 bits for each figure, which is far finer than the measurements are."""
    metadata = {key: json.dumps(as_fields(getattr(table, key))) for key in ("profile", "passes")}
    columns = {each: getattr(table, each).astype(np.float16) for each in COLUMNS}
    path.write_bytes(save(columns, metadata | {"format_version": str(FORMAT_VERSION)}))
