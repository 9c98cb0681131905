"""A run's report, made from the files in its folder alone."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from vitprune.core.card import CARD, WEIGHTS
from vitprune.core.changes import Changes
from vitprune.core.errors import InputError
from vitprune.core.storage import atomic_path, read_json
from vitprune.predictor.lattice import map_picture
from vitprune.report.page import page
from vitprune.report.record import RunRecord
from vitprune.store.card_check import stored_shapes
from vitprune.store.integrity import advice, faults
from vitprune.store.model_files import read_any_card
from vitprune.store.profiles import read_profile
from vitprune.store.run_folder import CHANGES, CONFIG, PROFILE, REPORT, RESULT, read_result, stored_config

BLOCK = re.compile(r".*?\bblocks\.[0-9]+")
SECTION = re.compile(r'<section id="([\w-]+)">')


@dataclass(frozen=True)
class WrittenReport:
    file: str
    sections: tuple[str, ...]
    warning: str | None = None


def write_report(folder: Path, out: Path | None = None) -> WrittenReport:
    if out and (out.suffix.lower() not in (".html", ".htm") or out.is_dir() or not out.parent.is_dir()):
        raise InputError(f"--out {out} must name an .html file in a folder that exists.")
    run, file = read_run(folder), out or folder / REPORT
    warning = None
    if damaged := faults(folder, run.result):
        warning = (
            f"The figures may not hold for this folder: {' and '.join(damaged.values())}. {advice(damaged)}"
        )
        run = replace(run, result=replace(run.result, warnings=(warning, *run.result.warnings)))
    html = page(run)
    with atomic_path(file) as scratch:
        # The folder's name may hold bytes that are no UTF-8.
        scratch.write_text(html, encoding="utf-8", errors="backslashreplace")
    return WrittenReport(str(file), tuple(SECTION.findall(html)), warning)


def read_run(folder: Path) -> RunRecord:
    if not (result := read_result(folder)):
        fault = f"has no {RESULT}" if folder.is_dir() else "is not a folder"
        raise InputError(f"{folder} {fault}. Give the folder of a finished run, or finish it with --resume.")
    run = RunRecord(folder, result, stored_config(folder) if (folder / CONFIG).exists() else None)
    # Beside an unverified result, these could only be those of a later attempt that was interrupted.
    if result.verified_file:
        card = read_any_card(folder) if (folder / CARD).exists() else None
        changes = read_json(folder / CHANGES, Changes) if (folder / CHANGES).exists() else None
        run = replace(run, card=card, changes=changes)
    run = replace(run, profile=read_profile(folder / PROFILE) if (folder / PROFILE).exists() else None)
    if run.profile and run.profile.has_sites:
        return replace(run, depth=run.profile.depth, map_accuracy=map_picture(run.profile))
    return replace(run, depth=_saved_blocks(folder) or None)


def _saved_blocks(folder: Path) -> int:
    """The number of blocks, for a run without a profile. Every block keeps some weight."""
    names = stored_shapes(folder) if (folder / WEIGHTS).exists() else ()
    return len({block[0] for name in names if (block := BLOCK.match(name))})
