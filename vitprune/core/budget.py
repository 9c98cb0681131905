"""What `budget.json` holds: the counts and the timings that steered a run, and so can repeat it."""

from dataclasses import dataclass, field

MAX_TABLE_IMAGES = 320


@dataclass(frozen=True)
class Budget:
    """The counts that a run fixes at its start. Each count of images is an upper bound.

    Attributes:
        bfloat16: Whether repairs and finetuning use autocast.
        quick_repair_images: The images that a plan on trial is repaired on.
        quick_selection_images: The images that it is scored on.
        replacement_images: The images that the stand-ins for removed layers are fitted on.
        repair_images: The images that a chosen plan is repaired on.
        selection_images: The images that it is scored on.
        training_images: The images of one epoch.
        views: The views of each training image that the teacher's outputs are stored for.
        probes: The most plans that a profile evaluates beyond those that it needs.
        search_effort: The share of `--n-timesteps` and of `--n-trials` that the searchers get.
        timing_seconds: The length of one timing window.
        image_seconds: The measured time of the dense model's forward pass on one image.
        step_seconds: The forecast time of building, scoring and timing a finetuned model.
        cut_seconds: The forecast time of a profile, a search and a repair.
        verify_seconds: The forecast time of the verification.
        table_images: The images that every baseline is scored on. One that may be chosen gets them all.
    """

    bfloat16: bool
    quick_repair_images: int
    quick_selection_images: int
    replacement_images: int
    repair_images: int
    selection_images: int
    training_images: int
    views: int
    probes: int
    search_effort: float
    timing_seconds: float
    image_seconds: float
    step_seconds: float
    cut_seconds: float
    verify_seconds: float
    table_images: int = MAX_TABLE_IMAGES


@dataclass
class Ledger:
    """Everything that a run took from the clock.

    Attributes:
        inputs_digest: A digest of the weights and the images that the run was given.
        minutes: The time limit that the counts were chosen for.
        counts: The images of each round of training, and the steps that there was time for.
        timings: The latencies and the speed-ups that the run's choices rest on.
    """

    budget: Budget | None = None
    inputs_digest: str | None = None
    minutes: float | None = None
    counts: dict[str, int] = field(default_factory=dict)
    timings: dict[str, list[float]] = field(default_factory=dict)
