"""What `analysis.json` holds: BoundaryDPT's studies, on one model. Accuracies are percentages."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from vitprune.core.plan import Floats, Plan

TABLE_STUDIES = ("degree", "stability", "transfer")
WEIGHT_STUDIES = ("gradients", "criteria", "recovery")
STUDIES = (*TABLE_STUDIES, *WEIGHT_STUDIES)
KIND_NAMES = {"attention": "attention", "gelu": "GELU"}


class MapSamples(NamedTuple):
    attention_removed: np.ndarray
    gelu_removed: np.ndarray
    accuracy: Floats
    depth: int


@dataclass(frozen=True)
class FoldErrors:
    degree: int
    mae: float
    rmse: float


@dataclass(frozen=True)
class DegreeStudy:
    """Leave-two-out errors in points."""

    samples: int
    chosen: int
    errors: tuple[FoldErrors, ...]


@dataclass(frozen=True)
class StabilityStudy:
    """`layers_moved[n]` is the percentage of noisy refits whose split lies n layers from the clean one."""

    budget: int
    attention: int
    gelu: int
    layers_moved: tuple[float, ...]


@dataclass(frozen=True)
class BorrowedSplit:
    """The attention layers that each MAP removes, and what the other's split loses as ours predicts it."""

    budget: int
    own_attention: int
    borrowed_attention: int
    predicted_loss_points: float


@dataclass(frozen=True)
class TransferStudy:
    source: str
    splits: tuple[BorrowedSplit, ...]


@dataclass(frozen=True)
class GradientStudy:
    """The measured size of the loss's gradient at each block's masks, and the ratio of the two medians."""

    attention: tuple[float, ...]
    gelu: tuple[float, ...]
    gelu_over_attention: float


@dataclass(frozen=True)
class SiteRecovery:
    """Measured on selection images. `cut` is None where a gated FFN has no form without a repair."""

    kind: Literal["attention", "gelu"]
    block: int
    cut: float | None
    repaired: float
    cut_and_finetuned: float | None = None
    repaired_and_finetuned: float | None = None


@dataclass(frozen=True)
class RecoveryStudy:
    """`sites` had the quick repair on few images. `last_block` had the full one, and then `epochs`."""

    sites: tuple[SiteRecovery, ...]
    dense: float
    epochs: float
    last_block: tuple[SiteRecovery, ...]


@dataclass(frozen=True)
class Criterion:
    """Its plan for MAP's split of the budget, measured on selection images after the quick repair."""

    name: str
    plan: Plan
    accuracy: float
    divergence: float


@dataclass(frozen=True)
class Analysis:
    """A study that was not run is None."""

    source: str
    degree: DegreeStudy | None = None
    stability: StabilityStudy | None = None
    transfer: TransferStudy | None = None
    gradients: GradientStudy | None = None
    recovery: RecoveryStudy | None = None
    criteria: tuple[Criterion, ...] | None = None
