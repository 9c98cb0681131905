"""Any model as a student, with features that line up with its teacher's."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from vitprune.pruning.families import adapt
from vitprune.pruning.families.base import Family
from vitprune.pruning.width.layers import BATCH_NORMS, as_logits, as_rows, marked, watching

# With fewer, a batch's statistics are worse than the running ones.
LEAST_BATCH_FOR_STATISTICS = 8


class Pupil(nn.Module):
    """Its features are the inputs of the `taps`, each averaged over the image, times `scales`."""

    def __init__(
        self, model: nn.Module, taps: Sequence[str], scales: Tensor | None = None, learns_all: bool = True
    ) -> None:
        super().__init__()
        self.model, self._taps, self._learns_all = model, taps, learns_all
        self._scales = torch.ones(()) if scales is None else scales

    def forward(self, images: Tensor) -> Tensor:
        return as_logits(self.model(images))

    def features_and_logits(self, images: Tensor) -> tuple[Tensor, Tensor]:
        layers, features = marked(self.model), {}

        def tap(name: str, inputs: Tensor) -> None:
            rows = as_rows(layers[name], inputs)
            features[name] = rows.reshape(len(images), -1, rows.shape[2]).mean(dim=1)

        is_learning = torch.is_grad_enabled() and len(images) >= LEAST_BATCH_FOR_STATISTICS
        try:
            self._train_norms(is_learning)
            with watching({name: layers[name] for name in self._taps}, tap):
                logits = self(images)
        finally:
            self._train_norms(False)
        return torch.cat([features[name] for name in self._taps], dim=1) * self._scales.to(logits), logits

    def unfreeze_body(self) -> list[nn.Parameter]:
        return (
            list(self.requires_grad_().parameters())
            if self._learns_all
            else adapt(self.model).unfreeze_body()
        )

    def _train_norms(self, mode: bool) -> None:
        for norm in self.modules():
            if isinstance(norm, BATCH_NORMS):
                norm.training = mode


def learner(student: nn.Module) -> Pupil | Family:
    return student if isinstance(student, Pupil) else adapt(student)
