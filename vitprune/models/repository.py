"""The files of a model repository, in a folder or on the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import timm
from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download, is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import (
    GatedRepoError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
)

from vitprune.core.errors import DownloadError, InputError, first_line


@dataclass(frozen=True)
class Repository:
    name: str
    is_local: bool

    @property
    def timm_name(self) -> str:
        return f"{'local-dir' if self.is_local else 'hf-hub'}:{self.name}"

    @property
    def location(self) -> tuple[str, str | None]:
        """The folder or the Hub ID, and the revision."""
        repo_id, _, revision = (self.name, "", "") if self.is_local else self.name.partition("@")
        return repo_id, revision or None

    def require(self, *file_names: str) -> Path:
        """The first of these files that the repository has."""
        for file_name in file_names:
            if path := self.find(file_name):
                return path
        if not self.is_local:
            raise self._unreachable(
                f"it has no {file_names[0]}, or the Hub is offline and the cache has none"
            )
        checkpoints = sorted(
            each.parent.name for each in Path(self.name).glob(f"checkpoint-*/{file_names[0]}")
        )
        fix = (
            f"Name one of its checkpoints: {', '.join(checkpoints)}."
            if checkpoints
            else "Name a whole model."
        )
        raise InputError(f"--model {self.name} has no {file_names[0]}. {fix}")

    def find(self, file_name: str) -> Path | None:
        """Returns None for a file that the repository lacks, or that the cache lacks during an outage."""
        if self.is_local:
            path = Path(self.name, file_name)
            return path if path.is_file() else None
        repo_id, revision = self.location
        try:
            return Path(hf_hub_download(repo_id, file_name, revision=revision))
        except (RemoteEntryNotFoundError, LocalEntryNotFoundError):
            return None
        except GatedRepoError as error:
            raise DownloadError(
                f"--model {self.name} is gated. Accept its terms on the Hub, and run: hf auth login"
            ) from error
        except RepositoryNotFoundError as error:
            raise self._unreachable("no such repository is open to you") from error
        # The client raises its own errors, its HTTP library's and the operating system's.
        except Exception as error:
            raise self._unreachable(first_line(error)) from error

    def exists(self) -> bool:
        """Tells whether a model's files are there or may be, since only the Hub itself can say otherwise."""
        return bool(self.find("config.json")) or not self.is_known_to_lack("config.json")

    def is_known_to_lack(self, file_name: str) -> bool:
        """Tells whether a file that `find` missed is really absent. The cache notes when the Hub says so.

        With HF_HUB_OFFLINE, the user has said that the cache is all that there is.
        """
        repo_id, revision = self.location
        if self.is_local or is_offline_mode():
            return True
        return try_to_load_from_cache(repo_id, file_name, revision=revision) is _CACHED_NO_EXIST

    def _unreachable(self, cause: str) -> DownloadError:
        return DownloadError(
            f"--model {self.name} is no folder here, and cannot be downloaded from the Hugging Face Hub "
            f"({cause}). Check the name and the connection."
        )


@contextmanager
def downloading_weights(name: str, to_check: str = "the connection") -> Iterator[None]:
    try:
        yield
    # timm and torch.hub pass on whatever the network or the loader raised.
    except Exception as error:
        raise DownloadError(
            f"The pretrained weights of --model {name} cannot be loaded ({first_line(error)}). "
            f"Check {to_check}, or give the weights as --checkpoint."
        ) from error


def find_repository(name: str) -> Repository | None:
    """None for a name that is neither a folder nor a Hub ID."""
    if name.startswith(("hf-hub:", "hf_hub:")):
        return Repository(name.partition(":")[2], is_local=False)
    path = Path(name.removeprefix("local-dir:")).expanduser()
    if path.is_dir():
        return Repository(str(path), is_local=True)
    if timm.is_model(name):
        return None
    if path.is_file():
        raise InputError(
            f"--model {name} is a file. Pass it as --checkpoint, and its architecture as --model."
        )
    is_path = name.startswith(("local-dir:", ".", "~")) or name.endswith("/")
    if is_path or path.is_absolute() or len(path.parts) > 2:
        raise InputError(f"--model {name} does not exist. Check the path.")
    return Repository(name, is_local=False) if "/" in name else None
