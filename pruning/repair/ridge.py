"""Ridge regression over batches of tokens, with its strength chosen by held-out error."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from vitprune.pruning.autocast import without_autocast
from vitprune.pruning.process_group import current_group

HELD_OUT_EVERY = 5
GRAM_BAND = 256


class Ridge:
    """A regression of targets on inputs, both shaped (images, tokens, channels).

    `strengths` are relative to the inputs' mean variance. Every fifth image is held out to choose
    among them, and then joins the fit. The bias is free. In a process group, each rank adds its images.
    """

    def __init__(self, strengths: Sequence[float], intercept: bool = True) -> None:
        self._strengths, self._intercept = strengths, intercept
        self._folds = (_Moments(), _Moments())
        self._images, self._group, self._device = 0, current_group(), torch.device("cpu")
        self._width = 0
        # Rows wait here for as long as they are far fewer than the inputs, as a class token's are.
        self._waiting: list[tuple[_Moments, Tensor, Tensor]] = []

    def add(self, inputs: Tensor, targets: Tensor, units: Tensor | None = None) -> None:
        """`units`, with one channel, is what each token's error is divided by."""
        inputs, targets, self._width = inputs.float(), targets.float(), inputs.shape[-1]
        if self._intercept:
            inputs = nn.functional.pad(inputs, (0, 1), value=1.0)
        if units is not None:
            inputs, targets = inputs / units, targets / units
        numbers = torch.arange(self._images, self._images + len(inputs), device=inputs.device)
        numbers = self._group.rank + self._group.size * numbers
        self._images, self._device = self._images + len(inputs), inputs.device
        held_out = (numbers % HELD_OUT_EVERY == 1) & (len(self._strengths) > 1)
        for fold, chosen in zip(self._folds, (~held_out, held_out), strict=True):
            if chosen.any():
                self._waiting.append((fold, inputs[chosen].flatten(0, 1), targets[chosen].flatten(0, 1)))
        rows = sum(len(each) for _, each, _ in self._waiting) + sum(fold.rows for fold in self._folds)
        if 2 * rows > self._width or self._group.size > 1 or not inputs.is_cpu:
            for fold, *pair in self._waiting:
                fold.add(*pair)
            self._waiting.clear()

    def solve(self) -> tuple[Tensor, Tensor]:
        """The weight and the bias, laid out as in `nn.Linear`."""
        if not self._waiting:
            return self._solve_moments()
        # The weights lie in the span of the rows, which makes for a far smaller system.
        with without_autocast(self._waiting[0][1]):
            basis = torch.linalg.qr(torch.cat([each[:, : self._width] for _, each, _ in self._waiting]).T).Q
            for fold, inputs, targets in self._waiting:
                fold.add(torch.hstack([inputs[:, : self._width] @ basis, inputs[:, self._width :]]), targets)
            weight, bias = self._solve_moments()
            return weight @ basis.T, bias

    def _solve_moments(self) -> tuple[Tensor, Tensor]:
        fitted, held_out = self._folds
        if self._group.size > 1:
            self._pool()
        for fold in self._folds if held_out.rows else [fitted]:
            fold.gram = fold.gram.triu() + fold.gram.triu(1).T
        strength = max(self._strengths)
        if held_out.rows:
            strength = min(self._strengths, key=lambda each: held_out.error(self._fit(fitted, each)))
            fitted.gram, fitted.cross = fitted.gram + held_out.gram, fitted.cross + held_out.cross
        # Different machines could settle a near tie between strengths differently.
        solution = self._group.broadcast(self._fit(fitted, strength).T.float()).to(self._device)
        if self._intercept:
            return solution[:, :-1], solution[:, -1]
        return solution, solution.new_zeros(len(solution))

    def _pool(self) -> None:
        some = max(self._folds, key=lambda fold: fold.rows)
        for fold in self._folds:
            if not fold.rows:
                fold.gram, fold.cross = torch.zeros_like(some.gram), torch.zeros_like(some.cross)
            fold.gram, fold.cross = self._group.all_reduce(fold.gram), self._group.all_reduce(fold.cross)
            fold.rows = int(self._group.all_reduce(torch.tensor(fold.rows)))

    def _fit(self, moments: "_Moments", strength: float) -> Tensor:
        gram = moments.gram.clone()
        diagonal = gram.diagonal()[:-1] if self._intercept else gram.diagonal()
        spread = diagonal - gram[-1, :-1].square() / gram[-1, -1] if self._intercept else diagonal
        # The floor keeps the system solvable when the inputs do not vary at all.
        diagonal += (strength * spread.sum() + 1e-6 * diagonal.sum()) / self._width + 1e-12
        factor, failed = torch.linalg.cholesky_ex(gram)
        return (
            torch.linalg.solve(gram, moments.cross) if failed else torch.cholesky_solve(moments.cross, factor)
        )


class _Moments:
    def __init__(self) -> None:
        self.rows = 0
        self.gram = self.cross = torch.zeros((), dtype=torch.float64)

    def add(self, inputs: Tensor, targets: Tensor) -> None:
        """Only the Gram matrix's upper half is summed, which nearly halves the most expensive product."""
        width = inputs.shape[1]
        # MPS has no float64.
        device = "cpu" if inputs.is_mps else inputs.device
        if not self.rows:
            # Accumulate in float64: a few outlier channels dwarf the rest.
            self.gram = torch.zeros(width, width, dtype=torch.float64, device=device)
        with without_autocast(inputs):
            for start in range(0, width, GRAM_BAND):
                band = slice(start, start + GRAM_BAND)
                self.gram[band, start:] += (inputs[:, band].T @ inputs[:, start:]).to(device)
            self.cross = self.cross + (inputs.T @ targets).to(device).double()
        self.rows += len(inputs)

    def error(self, solution: Tensor) -> float:
        """The squared error, less a constant."""
        return float((solution * (self.gram @ solution - 2 * self.cross)).sum())
