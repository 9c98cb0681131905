"""The files that explain a delivered model: `README.md`, and a script that runs it without vitprune."""

import re
from collections.abc import Iterator
from pathlib import Path

from vitprune.core.card import CARD, ONNX, OPENVINO, ModelCard
from vitprune.core.storage import atomic_path
from vitprune.core.target import BYTES_PER_MB, Target
from vitprune.outputs import predict_script, wording
from vitprune.outputs.report.run import RunRecord
from vitprune.outputs.run_folder import README, REPORT, SCRIPT


def write_model_card(run: RunRecord) -> None:
    card = run.card
    has_script = isinstance(card, ModelCard) and not card.own_transform and card.task != "features"
    files = {README: "\n".join(_lines(run, has_script)) + "\n"}
    if has_script:
        files[SCRIPT] = Path(predict_script.__file__).read_text(encoding="utf-8")
    for name, text in files.items():
        with atomic_path(run.folder / name) as scratch:
            scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def _lines(run: RunRecord, has_script: bool) -> Iterator[str]:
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
    shape = ", ".join(map(str, card.input_shape))
    yield f"## Use\n\n`{ONNX}` takes float32 `images` of shape (batch, {shape})."
    if has_script:
        yield f"`{CARD}` has their preprocessing and the labels."
        yield f"`{SCRIPT}` needs only onnxruntime, numpy and Pillow."
        yield f"\n```sh\npython {SCRIPT} image.jpg\n```"
    if result.verified_file == OPENVINO:
        lines = wording.openvino_lines(OPENVINO, result.deployment)
        yield f"\nAs it was measured:\n\n```python\n{lines}\n```"
    dense = f", dense={card.custom_class}(...)" if card.custom_class else ""
    yield "\nIn PyTorch, and in float:\n"
    yield f'```python\nimport vitprune\n\nmodel = vitprune.load("."{dense})\n```'


def _literal(text: str) -> str:
    """A user's text, with no meaning in Markdown."""
    return re.sub(r"([\\`*_{}\[\]<>#|&!~])", r"\\\1", " ".join(text.split()))
