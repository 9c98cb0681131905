"""The student of a distillation: a model with features that are aligned with its teacher's."""

from collections.abc import Iterable, Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from vitprune.pruning.families import adapt, has_family
from vitprune.pruning.layers import BATCH_NORMS, as_rows, hooked, marked

# With fewer, a batch's statistics are worse than the running ones.
MIN_BATCH_FOR_STATISTICS = 8


class Student(Protocol):
    def features_and_logits(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        """The features to distil, and the logits unless the model is a backbone."""

    def trainable_parameters(self) -> list[nn.Parameter]:
        """The parameters to finetune, which now require gradients."""


def as_student(model: nn.Module, taps: Sequence[str], scales: Tensor | None = None) -> Student:
    return adapt(model) if has_family(model) else TappedModel(model, taps, scales)


class TappedModel:
    """Any model as a student. Its features are the mean inputs of the layers `taps`, times `scales`."""

    def __init__(self, model: nn.Module, taps: Sequence[str], scales: Tensor | None = None) -> None:
        self._model, self._taps = model, taps
        self._scales = torch.ones(()) if scales is None else scales

    def features_and_logits(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        layers, features = marked(self._model), {}

        def tap(name: str, inputs: Tensor) -> None:
            rows = as_rows(layers[name], inputs)
            features[name] = rows.reshape(len(images), -1, rows.shape[2]).float().mean(dim=1)

        try:
            _train_norms(self._model, torch.is_grad_enabled() and len(images) >= MIN_BATCH_FOR_STATISTICS)
            with hooked({name: layers[name] for name in self._taps}, tap):
                outputs = self._model(images).float()
        finally:
            _train_norms(self._model, False)
        if outputs.ndim == 3:
            return outputs, None
        return torch.cat([features[name] for name in self._taps], dim=1) * self._scales.to(outputs), outputs

    def trainable_parameters(self) -> list[nn.Parameter]:
        return list(self._model.requires_grad_().parameters())


@torch.no_grad()
def measure_batch_statistics(model: nn.Module, batches: Iterable[Tensor]) -> None:
    """Sets each BatchNorm's running statistics to their mean over the batches, as in PreciseBN.

    After a short training they would else lag behind the weights, and still hold those of the dense model.
    """
    momenta = {each: each.momentum for each in model.modules() if isinstance(each, BATCH_NORMS)}
    try:
        _train_norms(model, True)
        for count, images in enumerate(batches if momenta else (), 1):
            for norm in momenta:
                norm.momentum = 1 / count
            model(images)
    finally:
        _train_norms(model, False)
        for norm, momentum in momenta.items():
            norm.momentum = momentum


def _train_norms(model: nn.Module, mode: bool) -> None:
    for norm in model.modules():
        if isinstance(norm, BATCH_NORMS):
            norm.training = mode
