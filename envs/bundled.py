"""The profiles, policies and ground truth that come with the package, and the reading of any profile."""

from pathlib import Path

from vitprune.core.config import DEPTH_ENV, JOINT_ENV
from vitprune.core.errors import InputError
from vitprune.core.profile import Profile
from vitprune.core.storage import read_json, read_object
from vitprune.predictor.generator import P

FOLDER = Path(__file__).with_name("profiles")
# It has a folder for each environment's pretrained policy.
POLICIES = Path(__file__).with_name("policies")
GROUND_TRUTH = Path(__file__).with_name("ground_truth.json")
DEFAULT, JOINT_DEFAULT = "dinov2-small-cifar10", "resnet18-neu-det"
# Neither the generator nor a pretrained policy has seen these, in either environment.
HELD_OUT = ("dinov2-small-caltech101", "vit-base-imagenet")


def names(kind: type = Profile) -> list[str]:
    return sorted(path.stem for path in _folder(kind).glob("*.json"))


def splits(kind: type) -> dict[str, list[str]]:
    return {
        "training": [name for name in names(kind) if name not in HELD_OUT],
        "held-out": [name for name in names(kind) if name in HELD_OUT],
    }


def stored_path(source: str | Path) -> Path:
    return Path(source, "profile.json") if Path(source).is_dir() else Path(source)


def open_profile(source: str | Path | P, kind: type[P]) -> P:
    """The profile of a file, of a run's folder, or of a bundled name."""
    if not isinstance(source, str | Path):
        return source
    env, path = DEPTH_ENV if kind is Profile else JOINT_ENV, stored_path(source)
    if not path.is_file() and str(source) in names(kind):
        path = _folder(kind) / f"{source}.json"
    if not path.exists():
        raise InputError(f"Cannot read {path}. Name a profile.json, or one of {', '.join(names(kind))}.")
    if (own := read_object(path).get("env", DEPTH_ENV)) != env:
        raise InputError(f"{source} is a profile of {own}, not of {env}. Check --env.")
    return read_json(path, kind)


def _folder(kind: type) -> Path:
    return FOLDER if kind is Profile else FOLDER / "joint"
