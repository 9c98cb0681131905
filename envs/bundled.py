"""The profiles that come with the package."""

from pathlib import Path
from typing import TypeVar

from vitprune.core.config import DEPTH_ENV, JOINT_ENV
from vitprune.core.errors import InputError
from vitprune.core.joint import JointProfile
from vitprune.core.profile import Profile
from vitprune.core.storage import read_json, read_object

FOLDER = Path(__file__).with_name("profiles")
DEFAULT, JOINT_DEFAULT = "dinov2-small-cifar10", "resnet18-neu-det"

T = TypeVar("T")


def names(folder: Path = FOLDER) -> list[str]:
    return sorted(path.stem for path in folder.glob("*.json"))


def open_profile(source: str | Path | Profile) -> Profile:
    """A file, or else the bundled profile of that name."""
    return source if isinstance(source, Profile) else _open(source, FOLDER, Profile, DEPTH_ENV)


def open_joint_profile(source: str | Path | JointProfile) -> JointProfile:
    if isinstance(source, JointProfile):
        return source
    return _open(source, FOLDER / "joint", JointProfile, JOINT_ENV)


def _open(source: str | Path, folder: Path, kind: type[T], env: str) -> T:
    path = Path(source)
    if not path.is_file() and str(source) in names(folder):
        path = folder / f"{source}.json"
    if not path.exists():
        raise InputError(f"Cannot read {source}. Name a profile.json, or one of {', '.join(names(folder))}.")
    if (own := read_object(path).get("env", DEPTH_ENV)) != env:
        raise InputError(f"{source} is a profile of {own}, not of {env}. Check --env.")
    return read_json(path, kind)
