"""The tasks, by the names of `--task`."""

from vitprune.pruning.tasks.base import Task
from vitprune.pruning.tasks.classification import Classification
from vitprune.pruning.tasks.embeddings import Embeddings
from vitprune.pruning.tasks.multi_label import MultiLabel
from vitprune.pruning.tasks.regression import Regression

CLASSIFICATION = Classification()
TASKS: dict[str, Task] = {
    "classify": CLASSIFICATION,
    "multi-label": MultiLabel(),
    "regression": Regression(),
    "embeddings": Embeddings(),
    # A backbone's features are one embedding for each token.
    "features": Embeddings(),
}
