"""The errors that vitprune raises on purpose."""


class VitpruneError(Exception):
    """A failure whose message names the cause and the fix, so that it needs no traceback."""


class InputError(VitpruneError, ValueError):
    """A file, flag or argument cannot be used."""


class DownloadError(InputError):
    """Pretrained weights could not be fetched."""


def first_line(error: BaseException) -> str:
    """A library's message, cut short enough to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".:") if lines else type(error).__name__
