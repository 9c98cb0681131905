"""A linear head for a backbone that has none for the data's classes."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import log_softmax
from sklearn.covariance import ledoit_wolf
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

from vitprune.core.errors import InputError

INVERSE_STRENGTHS = (0.003, 0.03, 0.3, 3.0)
DEFAULT_INVERSE_STRENGTH = 0.3
HELD_OUT_SHARE = 0.2
ABSENT_CLASS_LOGIT = -30.0
# Each of a regression's iterations costs the images times the classes, and the images grow with the classes.
MAX_REGRESSED_CLASSES = 200
SCALES, MAX_HELD_OUT = np.geomspace(0.01, 2, 12), 500


class Classifier(NamedTuple):
    """A linear classifier, with a row of `weight` for each of its `classes`."""

    classes: np.ndarray
    weight: np.ndarray
    bias: np.ndarray


@torch.no_grad()
def fit_heads(heads: Sequence[nn.Linear], features: Tensor, labels: Tensor) -> None:
    """Sets each head to a logistic regression or, for many classes, to linear discriminant analysis."""
    if len(labels.unique()) < 2:
        raise InputError("The calibration images are all of one class, so no head can be fitted. Add images.")
    mean = features.mean(dim=0)
    spread = (features - mean).std().clamp(min=1e-12)
    inputs, classes = ((features - mean) / spread).double().numpy(), labels.numpy()
    # It warns of slow convergence, and takes many classes for a sign of a regression.
    with warnings.catch_warnings(action="ignore"):
        fit = _logistic_regression if len(labels.unique()) <= MAX_REGRESSED_CLASSES else _scaled_discriminants
        fitted = fit(inputs, classes)
    weight, bias = torch.tensor(fitted.weight).float() / spread, torch.tensor(fitted.bias).float()
    for head in heads:
        head.weight.zero_()
        head.bias.fill_(ABSENT_CLASS_LOGIT)
        head.weight[fitted.classes] = weight.to(head.weight)
        head.bias[fitted.classes] = (bias - weight @ mean).to(head.bias)


def _logistic_regression(inputs: np.ndarray, classes: np.ndarray) -> Classifier:
    fitted = _regress(inputs, classes, _choose_strength(inputs, classes))
    weight, bias = fitted.coef_, fitted.intercept_
    if len(fitted.classes_) == 2:
        weight, bias = np.concatenate([-weight, weight]) / 2, np.concatenate([-bias, bias]) / 2
    return Classifier(fitted.classes_, weight, bias)


def _scaled_discriminants(inputs: np.ndarray, classes: np.ndarray) -> Classifier:
    """Its probabilities are far too confident, so held-out images choose a temperature."""
    cut, held_out = _split(classes)
    rows, early = np.flatnonzero(held_out)[:MAX_HELD_OUT], _discriminants(inputs[:cut], classes[:cut])
    logits, is_own = inputs[rows] @ early.weight.T + early.bias, classes[rows, None] == early.classes
    scale = max(SCALES, key=lambda each: log_softmax(each * logits, axis=1)[is_own].sum()) if len(rows) else 1
    fitted = _discriminants(inputs, classes)
    return Classifier(fitted.classes, scale * fitted.weight, scale * fitted.bias)


def _discriminants(inputs: np.ndarray, classes: np.ndarray) -> Classifier:
    """scikit-learn's own shrinks each class's covariance by itself, which a few images cannot estimate."""
    seen, indices, counts = np.unique(classes, return_inverse=True, return_counts=True)
    means = np.zeros((len(seen), inputs.shape[1]))
    np.add.at(means, indices, inputs / counts[indices, None])
    covariance = ledoit_wolf(inputs - means[indices], assume_centered=True)[0]
    weight = np.linalg.solve(covariance + 1e-3 * np.eye(len(covariance)), means.T).T
    return Classifier(seen, weight, -(weight * means).sum(axis=1) / 2)


def _split(classes: np.ndarray) -> tuple[int, np.ndarray]:
    """The number of leading images to fit on, and a mask of the later ones whose class is among them."""
    cut = round((1 - HELD_OUT_SHARE) * len(classes))
    return cut, (np.arange(len(classes)) >= cut) & np.isin(classes, classes[:cut])


def _choose_strength(inputs: np.ndarray, classes: np.ndarray) -> float:
    cut, held_out = _split(classes)
    if not held_out.any() or len(set(classes[:cut])) < 2:
        return DEFAULT_INVERSE_STRENGTH

    def held_out_likelihood(inverse_strength: float) -> float:
        fitted = _regress(inputs[:cut], classes[:cut], inverse_strength)
        probabilities = fitted.predict_proba(inputs[held_out])[classes[held_out, None] == fitted.classes_]
        return float(np.log(probabilities + 1e-12).mean())

    return max(INVERSE_STRENGTHS, key=held_out_likelihood)


def _regress(inputs: np.ndarray, classes: np.ndarray, inverse_strength: float) -> LogisticRegression:
    return LogisticRegression(C=inverse_strength, max_iter=300).fit(inputs, classes)
