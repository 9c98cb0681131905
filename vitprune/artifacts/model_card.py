"""The files that explain a delivered model: `README.md`, and a script that runs it without vitprune."""

import re
from collections.abc import Iterator

from vitprune.artifacts.serving import PACKAGES, has_script, inputs_in_words, served_file, write_script
from vitprune.core.card import CARD, ONNX, OPENVINO
from vitprune.core.storage import atomic_path
from vitprune.core.target import BYTES_PER_MB, Target
from vitprune.outputs import wording
from vitprune.outputs.report.run import RunRecord
from vitprune.outputs.run_folder import README, REPORT, SCRIPT


def write_model_card(run: RunRecord) -> None:
    assert run.card
    with atomic_path(run.folder / README) as scratch:
        scratch.write_text("\n".join(_lines(run)) + "\n", encoding="utf-8", errors="backslashreplace")
    if has_script(run.card):
        write_script(run.folder, served_file(run.result), run.result.deployment)


def _lines(run: RunRecord) -> Iterator[str]:
    result, card = run.result, run.card
    assert card and result.dense and result.pruned and result.speedup and result.images
    yield f"# {_literal(run.title)}\n"
    yield f"A model for the task `{card.task}`, made faster by vitprune. Plan: {result.plan}."
    if result.target != Target():
        yield f"The target, {result.target}, was {'met' if result.target_met else 'missed'}."
    yield from (f"\nWarning: {_literal(each)}" for each in result.warnings)
    yield f"\n| Measured | {run.metric_heading} | Latency | Size |\n|---|---|---|---|"
    for name, model in (("Dense", result.dense), ("Delivered", result.pruned)):
        size_mb = model.size_bytes / BYTES_PER_MB
        yield f"| {name} | {model.accuracy:.1f}% | {model.latency_ms:.2f} ms | {size_mb:.1f} MB |"
    speedups = "; ".join(
        f"{each.measured:.2f}x over {name}" for name, each in wording.speedups(result).items()
    )
    yield (
        f"\nMeasured speed-up: {speedups}. That is for "
        f"`{result.verified_file}` on {result.deployment}. Other deployments differ. The scores are from "
        f"{result.images.test:,} test images, and `{REPORT}` has their intervals.\n"
    )
    file = served_file(result)
    yield f"## Use\n\n`{file}` takes {inputs_in_words(card, file, result.deployment.batch_size)}."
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
    yield "\nIn PyTorch, and in float:\n"
    yield f'```python\nimport vitprune\n\nmodel = vitprune.load("."{dense})\n```'


def _literal(text: str) -> str:
    """A user's text, with no meaning in Markdown."""
    return re.sub(r"([\\`*_{}\[\]<>#|&!~])", r"\\\1", " ".join(text.split()))
