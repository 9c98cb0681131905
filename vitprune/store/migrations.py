"""Migrations of what earlier releases left in the folder of a run that is resumed."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from vitprune.core.budget import Budget
from vitprune.core.config import OPTIMIZE_SEARCH, Config
from vitprune.core.plan import Plan
from vitprune.core.storage import coerce, read_json
from vitprune.store.journal import Journal, plan_key
from vitprune.store.run_folder import CONFIG, PLAN, stored_config

FIRST_COMPARE = ("map", "tpe")
RENAMED = {
    "stand_in_images": "replacement_images",
    "lesson_images": "training_images",
    "lesson_inputs": "training_images",
    "selection_inputs": "selection_images",
}


def resumed_config(config: Config) -> Config:
    """The settings, with the default searchers that the run in `--out` began with."""
    if not (config.resume and config.out and (config.out / CONFIG).is_file()):
        return config
    stored = stored_config(config.out)
    kept = []
    if (stored.compare, config.compare) == (FIRST_COMPARE, Config.compare):
        kept.append("compare")
    if config.optimize:
        # In earlier releases, `optimize` had the searchers of `run`.
        kept += [name for name, default in OPTIMIZE_SEARCH.items() if getattr(config, name) == default]
    return replace(config, **{name: getattr(stored, name) for name in kept})


def budget_fields(journal: Journal) -> dict[str, Any]:
    """Returns the fields of a `Budget` that the journal kept. JointCompress-v0 derived some of them."""
    fields = {RENAMED.get(name, name): each.item() for name, each in (journal.recall("effort") or {}).items()}
    if quick := fields.pop("quick_inputs", None):
        fields |= {"bfloat16": False, "quick_repair_images": quick, "quick_selection_images": 2 * quick}
        fields |= {"replacement_images": 4 * quick, "repair_images": 4 * quick}
    return {name: each for name, each in fields.items() if name in Budget.__dataclass_fields__}


def recall_timing(journal: Journal, key: str) -> list[float]:
    """Returns the figures of a timing that the journal kept, or none."""
    return [figure for each in (journal.recall(key) or {}).values() for figure in each.flatten().tolist()]


def begun_plan(journal: Journal) -> tuple[str, Plan] | None:
    """Returns the searcher and the plan that a run with a search before its finetuning was last training."""
    findings = [each["result"] for search in journal.records("search") for each in search["findings"]]
    plans = [(each["name"], coerce(Plan, each["plan"])) for each in findings]
    # The first release kept no search, but Ctrl-C saved the plan. No later one has the entry "effort".
    if not plans and journal.folder and journal.has("effort") and (journal.folder.parent / PLAN).exists():
        plans = [("search", read_json(journal.folder.parent / PLAN, Plan))]
    return next((each for each in reversed(plans) if journal.has(f"finetuning {plan_key(each[1])}")), None)


def trainer_state(state: Mapping[str, Tensor] | None, model: nn.Module) -> Mapping[str, Tensor] | None:
    """JointCompress-v0 stored the weights under `model.`. A state of other layers is left unused."""
    if not state:
        return None
    wanted = {f"best/{name}" for name in model.state_dict()}
    unwrapped = {key.replace("/model.", "/", 1): tensor for key, tensor in state.items()}
    return next((each for each in (state, unwrapped) if wanted <= each.keys()), None)
