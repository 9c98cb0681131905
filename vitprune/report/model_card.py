"""The files that explain a delivered model: `README.md`, and a script that runs it without vitprune."""

import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from vitprune.core.card import CARD, ONNX, OPENVINO
from vitprune.core.errors import InputError
from vitprune.core.storage import atomic_path
from vitprune.core.target import Target
from vitprune.core.text import printable
from vitprune.report import tables, wording
from vitprune.report.record import RunRecord
from vitprune.report.writing import read_run
from vitprune.store.run_folder import README, REPORT, SCRIPT
from vitprune.store.script import PACKAGES, has_script, inputs_in_words, script_for, served_file


def write_model_card(run: RunRecord) -> None:
    """Writes the card and the script, unless they are there: the user may have edited them."""
    for name, text in _documents(run).items():
        if not (run.folder / name).exists():
            with atomic_path(run.folder / name) as scratch:
                scratch.write_text(text, encoding="utf-8")


def clear_model_card(folder: Path) -> Iterator[Path]:
    """Makes room for the card and the script of a new result. Yields where each edited one was moved to."""
    ours = {}
    with suppress(InputError):
        ours = _documents(read_run(folder))
    for path in filter(Path.exists, (folder / README, folder / SCRIPT)):
        if path.read_text(encoding="utf-8", errors="replace") == ours.get(path.name):
            path.unlink()
        else:
            names = (path.with_stem(f"{path.stem}-old-{number}") for number in itertools.count(1))
            yield path.rename(next(name for name in names if not name.exists()))


def _documents(run: RunRecord) -> dict[str, str]:
    if not run.card:
        return {}
    documents = {README: "\n".join(_lines(run)) + "\n"}
    if has_script(run.card):
        result = run.result
        documents[SCRIPT] = script_for(
            served_file(result), result.deployment, wording.doubt(result), result.on_target
        )
    return documents


def _lines(run: RunRecord) -> Iterator[str]:
    result, card, models = run.result, run.card, tables.models(run.result)
    assert card and models and result.speedup and result.images
    yield f"# {_literal(run.title)}\n"
    if result.target != Target() or not result.target_met:
        yield f"**Target {wording.verdict(result)}:** {result.target}.\n"
    yield from (f"{_literal(each)}\n" for each in wording.missed_limits(result))
    yield from (f"Warning: {_literal(each)}\n" for each in result.warnings)
    yield f"A model for the task `{card.task}`, made faster by vitprune. {wording.plan_in_words(card.plan)}"
    yield from (_literal(each) for each in wording.additions(result) if result.student or result.fallback)
    yield f"\n| Measured | {' | '.join(models.headers[1:])} |"
    yield "|---" * len(models.headers) + "|"
    yield from (f"| {' | '.join(row)} |" for row in models.rows)
    speedups = "; ".join(
        f"{each.measured:.2f}x over {name}" for name, each in wording.speedups(result).items()
    )
    yield (
        f"\nMeasured speed-up: {speedups}. That is for "
        f"`{result.verified_file}` on {result.deployment}. Other deployments differ. The scores are from "
        f"{result.images.test:,} test images, and `{REPORT}` has their intervals.\n"
    )
    if result.may_be_seen:
        yield f"{wording.MAY_BE_SEEN}\n"
    file = served_file(result)
    yield f"## Use\n\n`{file}` takes {inputs_in_words(card, file, result.deployment.batch_size)}."
    if card.plan.image_size not in (None, min(card.input_shape[1:], default=None)):
        yield f"It resizes them to {card.plan.image_size} px itself."
    if file != result.verified_file:
        yield "Its speed is not measured, since the run timed the model in PyTorch."
    if file == ONNX and card.plan.is_quantized:
        yield "A linear layer in int8 scales a whole batch at once, so an answer can depend on its batch."
    if has_script(card):
        yield f"`{CARD}` has the preprocessing and the labels."
        yield f"`{SCRIPT}` runs that file, and needs only {PACKAGES[file]}, numpy and Pillow."
        yield f"\n```sh\npython {SCRIPT} image.jpg\npython {SCRIPT} --benchmark\n```"
    if result.verified_file == OPENVINO:
        lines = wording.openvino_lines(OPENVINO, result.deployment)
        yield f"\nAs it was measured:\n\n```python\n{lines}\n```"
    dense = f", dense={card.custom_class}(...)" if card.custom_class else ""
    yield "\nIn PyTorch, and in float" + ", with both models" * bool(result.fallback) + ":\n"
    yield f'```python\nimport vitprune\n\nmodel = vitprune.load("."{dense})\n```'


def _literal(text: str) -> str:
    """A user's text, with no meaning in Markdown."""
    return re.sub(r"([\\`*_{}\[\]<>#|&!~])", r"\\\1", printable(" ".join(text.split())))
