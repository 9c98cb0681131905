"""The profiles that come with the package."""

from pathlib import Path

from vitprune.core.errors import InputError
from vitprune.core.profile import Profile
from vitprune.core.storage import read_json

FOLDER = Path(__file__).with_name("profiles")
DEFAULT = "dinov2-small-cifar10"


def names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.json"))


def open_profile(source: str | Path | Profile) -> Profile:
    """A file, or else the bundled profile of that name."""
    if isinstance(source, Profile):
        return source
    path = Path(source)
    if not path.is_file() and str(source) in names():
        path = FOLDER / f"{source}.json"
    if not path.exists():
        raise InputError(f"Cannot read {source}. Name a profile.json, or one of {', '.join(names())}.")
    return read_json(path, Profile)
