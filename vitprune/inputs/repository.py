"""The files of a model repository, in a folder or on the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import RemoteEntryNotFoundError, RepositoryNotFoundError

from vitprune.core.errors import DownloadError, InputError, first_line


@dataclass(frozen=True)
class Repository:
    name: str
    is_local: bool

    @property
    def timm_name(self) -> str:
        return f"{'local-dir' if self.is_local else 'hf-hub'}:{self.name}"

    def require(self, *file_names: str) -> Path:
        """The first of these files that the repository has."""
        for file_name in file_names:
            if path := self.find(file_name):
                return path
        raise InputError(
            f"--model {self.name} has no {' or '.join(file_names)}. Name a whole model repository."
        )

    def find(self, file_name: str) -> Path | None:
        if self.is_local:
            path = Path(self.name, file_name)
            return path if path.is_file() else None
        repo_id, _, revision = self.name.partition("@")
        try:
            return Path(hf_hub_download(repo_id, file_name, revision=revision or None))
        except RemoteEntryNotFoundError:
            return None
        # The client raises its own errors, its HTTP library's and the operating system's.
        except Exception as error:
            cause = (
                "no such public repository"
                if isinstance(error, RepositoryNotFoundError)
                else first_line(error)
            )
            raise DownloadError(
                f"--model {self.name} is no folder here, and cannot be downloaded from the Hugging Face Hub "
                f"({cause}). Check the name and the connection."
            ) from error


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
    """None for a name that can only be one of timm's."""
    if name.startswith(("hf-hub:", "hf_hub:")):
        return Repository(name.partition(":")[2], is_local=False)
    path = Path(name.removeprefix("local-dir:")).expanduser()
    if path.is_dir():
        return Repository(str(path), is_local=True)
    if path.is_file():
        raise InputError(
            f"--model {name} is a file. Pass it as --checkpoint, and its architecture as --model."
        )
    if name.startswith(("local-dir:", ".", "~")) or path.is_absolute() or len(path.parts) > 2:
        raise InputError(f"--model {name} does not exist. Check the path.")
    return Repository(name, is_local=False) if "/" in name else None
