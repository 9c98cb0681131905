"""The profiles that come with the package, and the reading of any profile."""

from pathlib import Path
from typing import TypeVar

from vitprune.core.config import DEPTH_ENV, JOINT_ENV
from vitprune.core.errors import InputError
from vitprune.core.joint import JointProfile
from vitprune.core.profile import Profile
from vitprune.core.storage import read_json, read_object

FOLDER = Path(__file__).with_name("profiles")
DEFAULT, JOINT_DEFAULT = "dinov2-small-cifar10", "resnet18-neu-det"

P = TypeVar("P", Profile, JointProfile)


def names(folder: Path = FOLDER) -> list[str]:
    return sorted(path.stem for path in folder.glob("*.json"))


def open_profile(source: str | Path | P, kind: type[P]) -> P:
    """The profile of a file, of a run's folder, or of a bundled name."""
    if not isinstance(source, str | Path):
        return source
    env, folder = (DEPTH_ENV, FOLDER) if kind is Profile else (JOINT_ENV, FOLDER / "joint")
    path = Path(source, "profile.json") if Path(source).is_dir() else Path(source)
    if not path.is_file() and str(source) in names(folder):
        path = folder / f"{source}.json"
    if not path.exists():
        raise InputError(f"Cannot read {path}. Name a profile.json, or one of {', '.join(names(folder))}.")
    if (own := read_object(path).get("env", DEPTH_ENV)) != env:
        raise InputError(f"{source} is a profile of {own}, not of {env}. Check --env.")
    return read_json(path, kind)
