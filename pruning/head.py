"""A linear head for a backbone that has none for the data's classes."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

from vitprune.core.errors import InputError

INVERSE_STRENGTHS = (0.003, 0.03, 0.3, 3.0)
DEFAULT_INVERSE_STRENGTH = 0.3
HELD_OUT_SHARE = 0.2
ABSENT_CLASS_LOGIT = -30.0


@torch.no_grad()
def fit_heads(heads: Sequence[nn.Linear], features: Tensor, labels: Tensor) -> None:
    """Sets each head to a logistic regression, whose regularisation held-out images choose."""
    if len(labels.unique()) < 2:
        raise InputError("The calibration images are all of one class, so no head can be fitted. Add images.")
    mean = features.mean(dim=0)
    spread = (features - mean).std().clamp(min=1e-12)
    inputs, classes = ((features - mean) / spread).double().numpy(), labels.numpy()
    # It warns of slow convergence, and takes many classes for a sign of a regression.
    with warnings.catch_warnings(action="ignore"):
        fitted = _regress(inputs, classes, _choose_strength(inputs, classes))
    weight, bias = torch.tensor(fitted.coef_).float() / spread, torch.tensor(fitted.intercept_).float()
    if len(fitted.classes_) == 2:
        weight, bias = torch.cat([-weight, weight]) / 2, torch.cat([-bias, bias]) / 2
    for head in heads:
        head.weight.zero_()
        head.bias.fill_(ABSENT_CLASS_LOGIT)
        head.weight[fitted.classes_] = weight.to(head.weight)
        head.bias[fitted.classes_] = (bias - weight @ mean).to(head.bias)


def _choose_strength(inputs: np.ndarray, classes: np.ndarray) -> float:
    cut = round((1 - HELD_OUT_SHARE) * len(inputs))
    held_out = (np.arange(len(inputs)) >= cut) & np.isin(classes, classes[:cut])
    if not held_out.any() or len(set(classes[:cut])) < 2:
        return DEFAULT_INVERSE_STRENGTH

    def held_out_likelihood(inverse_strength: float) -> float:
        fitted = _regress(inputs[:cut], classes[:cut], inverse_strength)
        probabilities = fitted.predict_proba(inputs[held_out])[classes[held_out, None] == fitted.classes_]
        return float(np.log(probabilities + 1e-12).mean())

    return max(INVERSE_STRENGTHS, key=held_out_likelihood)


def _regress(inputs: np.ndarray, classes: np.ndarray, inverse_strength: float) -> LogisticRegression:
    return LogisticRegression(C=inverse_strength, max_iter=300).fit(inputs, classes)
