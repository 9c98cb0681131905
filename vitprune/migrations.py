"""Migrations of what release 1 left in the folder of a run that is resumed."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from vitprune.core.config import NO_FLAGS, Config
from vitprune.core.joint import Trial
from vitprune.core.plan import Plan
from vitprune.core.storage import read_json, to_json
from vitprune.outputs.journal import Journal
from vitprune.outputs.run_folder import CONFIG

FIRST_COMPARE = ("map", "tpe")
RENAMED = {
    "stand_in_images": "replacement_images",
    "lesson_images": "training_images",
    "lesson_inputs": "training_images",
    "selection_inputs": "selection_images",
}


def resumed_config(config: Config) -> Config:
    """The settings, with the splits, model and default searchers that the run in `--out` began with."""
    if not (config.resume and config.out and (config.out / CONFIG).is_file()):
        return config
    stored = read_json(config.out / CONFIG, Config)
    had_default = (stored.compare, config.compare) == (FIRST_COMPARE, Config.compare)
    compare = stored.compare if had_default else config.compare
    return replace(config, compare=compare, **{name: getattr(stored, name) for name in NO_FLAGS})


def budget_fields(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a `SampleBudget`. JointCompress-v0 stored fewer, and derived the rest from one count."""
    fields = {RENAMED.get(name, name): value for name, value in stored.items() if name != "input_seconds"}
    if quick := fields.pop("quick_inputs", None):
        fields |= {"bfloat16": False, "quick_repair_images": quick, "quick_selection_images": 2 * quick}
        fields |= {"replacement_images": 4 * quick, "repair_images": 4 * quick}
    return fields


def recall_trial(journal: Journal, plan: Plan) -> Trial | None:
    """JointCompress-v0 stored a plan's scores, speed-up and size in one entry."""
    for is_timed in (True, False):
        if entry := journal.recall(f"trial True {is_timed} {to_json(plan)}"):
            speedup, accuracy, error, size, params = (
                None if math.isnan(x) else x for x in entry["figures"].tolist()
            )
            return Trial(plan, speedup, accuracy, error, size and int(size), params and int(params))
    return None


def trainer_state(state: Mapping[str, Tensor] | None, model: nn.Module) -> Mapping[str, Tensor] | None:
    """JointCompress-v0 stored the weights under `model.`. A state of other layers is left unused."""
    if not state:
        return None
    wanted = {f"best/{name}" for name in model.state_dict()}
    unwrapped = {key.replace("/model.", "/", 1): tensor for key, tensor in state.items()}
    return next((each for each in (state, unwrapped) if wanted <= each.keys()), None)
