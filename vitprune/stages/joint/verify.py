"""Verify: write the model, and then score and time its ONNX file beside the dense model's."""

from dataclasses import replace

from torch import nn

from vitprune.core.card import ModelCard
from vitprune.core.intervals import speedup_interval
from vitprune.core.plan import Plan
from vitprune.core.result import Result
from vitprune.core.storage import atomic_path, to_json, write_json
from vitprune.inputs.images import ImageSet
from vitprune.outputs.run_folder import CARD, CHANGES, ONNX, WEIGHTS, RunFolder
from vitprune.pruning import metrics
from vitprune.pruning.score import Reference, run_over
from vitprune.pruning.width.layers import as_logits
from vitprune.runtimes import onnx
from vitprune.runtimes.runners import torch_runner
from vitprune.runtimes.timing import Repeats
from vitprune.stages.changes import Tested, find_changes
from vitprune.stages.joint.lab import JointLab
from vitprune.stages.load import with_checked_test
from vitprune.stages.saved import read_model, write_weights
from vitprune.stages.verify import (
    EXPORT_IMAGES,
    VERDICT_MIN_ROUNDS,
    VERDICT_SPELLS,
    check_export,
    figures,
    with_verdict,
)


def write_model(folder: RunFolder, model: nn.Module, plan: Plan, lab: JointLab) -> None:
    workload, card = lab.workload, lab.workload.card.pruned(plan)
    write_weights(folder, model, card)
    graph, reloaded = lab.export(model, plan), read_model(folder.path, workload.dense)
    runners = {WEIGHTS: torch_runner(reloaded), ONNX: lab.open(graph)}
    check_export(runners, workload.selection.at(plan.image_size).batch(EXPORT_IMAGES), plan, folder)
    with atomic_path(folder.path / ONNX) as scratch:
        scratch.write_bytes(lab.lower(graph, plan, lab.effort.repair_inputs).SerializeToString())
        onnx.stamp(scratch, {CARD: to_json(card)})


def verify(result: Result, folder: RunFolder, lab: JointLab) -> Result:
    """`result`, with the measurements and the verdict filled in."""
    workload, plan, progress = lab.workload, result.plan, lab.progress
    assert plan is not None
    if workload.images:
        checked = with_checked_test(workload.images, progress)
        workload = replace(workload, test=checked.test, counts=checked.counts)
    card, inputs = workload.card.pruned(plan), workload.test.at(plan.image_size)
    dense, pruned = lab.dense_runner, onnx.open_session(folder.path / ONNX, workload.deployment)

    # An int8 linear layer takes its range from the whole batch, so the batch is the deployment's.
    size = workload.deployment.batch_size
    outputs, labels = run_over(dense, workload.test, "cpu", progress, "Testing the dense model")
    logits = as_logits(run_over(pruned, inputs, "cpu", progress, "Testing the pruned model", size)[0])
    reference = Reference(as_logits(outputs), labels)
    if isinstance(card, ModelCard) and isinstance(inputs, ImageSet) and isinstance(workload.test, ImageSet):
        before = Tested(dense, workload.test, reference.score(reference.dense_logits))
        after = Tested(pruned, inputs, reference.score(logits))
        write_json(
            folder.path / CHANGES, find_changes(before, after, reference.answers.tolist(), card.labels)
        )

    repeats = Repeats(lab.effort.timing_seconds, VERDICT_MIN_ROUNDS)
    dense_ms, pruned_ms = lab.time(pruned, plan, repeats, VERDICT_SPELLS)
    dense_score, score = (
        metrics.score(reference, each, workload.metric) for each in (reference.dense_logits, logits)
    )
    model, size_bytes = read_model(folder.path, workload.dense), (folder.path / ONNX).stat().st_size
    result = replace(
        result,
        verified_file=ONNX,
        dense=figures(workload.dense, workload.card, dense_score, dense_ms, lab.dense_graph.ByteSize()),
        pruned=figures(model, card, score, pruned_ms, size_bytes),
        speedup=speedup_interval(dense_ms, pruned_ms),
        drop_points=metrics.points_lost(reference, logits, workload.metric),
        images=workload.counts,
        inputs_digest=workload.inputs_digest,
    )
    return with_verdict(result)
