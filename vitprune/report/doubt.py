"""The warning that a model gets wherever it is used, if its run did not vouch for it."""

from contextlib import suppress
from pathlib import Path

from vitprune.core.errors import InputError
from vitprune.core.result import Result
from vitprune.core.storage import read_json
from vitprune.report import wording
from vitprune.store.run_folder import CONFIG, RESULT, STEPS, UNFINISHED


def doubt_about(run: Path) -> str | None:
    """Returns why a folder's model should not be trusted, or None if it met its target or has no run."""
    if run.parent.name == STEPS and (run.parent.parent / CONFIG).exists():
        return "This step's model was never tested on the test images. `vitprune export --pick` tests it."
    with suppress(InputError):
        return wording.doubt(read_json(run / RESULT, Result))
    return wording.UNTESTED if (run / UNFINISHED).exists() else None
