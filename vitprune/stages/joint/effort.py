"""How many inputs each step of a joint run works on."""

import math
import timeit
from dataclasses import dataclass

from vitprune.core.progress import Deadline
from vitprune.pruning.width.layers import trace_calls
from vitprune.runtimes.runners import torch_runner
from vitprune.stages import effort
from vitprune.stages.joint.load import JointWorkload

# The layers' outputs, in numbers, over all the inputs of a quick repair.
QUICK_ACTIVATIONS = 1.2e8
PACE_INPUTS = 8
# What a run's real evaluations take in all, in dense passes over the quick inputs.
QUICK_PASSES = 100


@dataclass(frozen=True)
class JointEffort:
    """Counts are upper bounds. `input_seconds` is the dense model's pace in PyTorch."""

    quick_inputs: int
    selection_inputs: int
    lesson_inputs: int
    timing_seconds: float
    input_seconds: float

    @property
    def repair_inputs(self) -> int:
        return 4 * self.quick_inputs

    @property
    def quick_selection_inputs(self) -> int:
        return 2 * self.quick_inputs


def choose_effort(workload: JointWorkload, deadline: Deadline) -> JointEffort:
    """Bounds the activations that are kept, and then the time."""
    batch, run = workload.batch(PACE_INPUTS), torch_runner(workload.dense)
    pace = min(timeit.repeat(lambda: run(batch), number=1, repeat=2)) / len(batch)
    activations = sum(math.prod(call.outputs) for call in trace_calls(workload.dense, batch).values())
    passes = deadline.seconds_left / pace
    return JointEffort(
        quick_inputs=int(max(12, min(QUICK_ACTIVATIONS / activations, 2_048, 0.2 * passes / QUICK_PASSES))),
        selection_inputs=int(max(64, min(max(2_000, 1e9 / activations), 0.03 * passes))),
        lesson_inputs=int(max(64, min(200_000, 0.15 * passes))),
        timing_seconds=min(effort.MOST_TIMING_SECONDS, 0.01 * deadline.seconds_left),
        input_seconds=pace,
    )
