"""The check that the dense model, its preprocessing and the labels agree, as every later figure needs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment

from vitprune.core.card import ModelCard
from vitprune.core.errors import InputError
from vitprune.core.intervals import drop_interval
from vitprune.core.plan import Floats, Masks
from vitprune.evaluator.preprocessing_trial import promising_choices
from vitprune.pruning.metrics import Reference
from vitprune.pruning.tasks.base import has_labels
from vitprune.workload import Workload

# To stop a run that is not near chance takes strong evidence.
CONFIDENCE, HINT_CONFIDENCE = 0.99, 0.8
NEAR_CHANCE = ", which is near chance"
# Above chance by as much again, but by no fewer and no more points than these.
MIN_LEAD, MAX_LEAD = 3, 10
CLASSES_NAMED = 200
# So few images may well be of one class.
MIN_VARIED = 5


@dataclass(frozen=True)
class _Remedy:
    advice: str
    correct: Masks | Floats

    @property
    def accuracy(self) -> float:
        return 100 * float(self.correct.mean())


def is_near_chance(accuracy: float, classes: int) -> bool:
    chance = 100 / classes
    return accuracy < chance + min(max(chance, MIN_LEAD), MAX_LEAD)


def check_labels(workload: Workload, selection: Reference) -> None:
    """Stops a run whose dense model is no better than a constant, or is better under another assumption.

    An assumed class order or preprocessing may be wrong and still leave the model far above chance.
    """
    if not has_labels(selection.labels):
        _check_varied(workload, selection)
        return
    correct = replace(selection, metric=None).score(selection.dense_logits).correct
    fault, remedies = _fault(workload, selection, 100 * float(correct.mean())), list[_Remedy]()
    ids, classes = workload.card.class_ids, selection.dense_logits.shape[1]
    is_classifier = workload.card.task == "classify" and len(ids) == classes
    if not workload.needs_head:
        if is_classifier and (fault or workload.order_is_assumed):
            remedies += _orders(ids, selection.dense_logits.argmax(dim=1).numpy(), selection.labels.numpy())
        for flags, outputs in promising_choices(workload, selection, tries_all=bool(fault)):
            sample = replace(selection.first(len(outputs)), metric=None)
            remedies.append(_Remedy(f"with {flags}", sample.score(outputs).correct))
            orders = _orders(ids, outputs.argmax(dim=1).numpy(), sample.labels.numpy())
            if is_classifier and fault:
                remedies += [replace(each, advice=f"with {flags}, and {each.advice}") for each in orders]
    # A run that stops in any case needs less evidence for its advice.
    confidence = HINT_CONFIDENCE if fault else CONFIDENCE
    helpful = [
        each
        for each in remedies
        if not (is_classifier and is_near_chance(each.accuracy, classes))
        and drop_interval(each.correct, correct[: len(each.correct)], confidence).low > 0
    ]
    if not (fault or helpful):
        return
    flag = "--skip-accuracy-check" if isinstance(workload.card, ModelCard) else "skip_accuracy_check=True"
    raise InputError(
        f"The dense model scores {100 * correct.mean():.1f}%{fault}, measured on {len(correct)} validation "
        f"images. {_advice(workload, selection, helpful, fault)} {flag} goes on regardless."
    )


def _fault(workload: Workload, selection: Reference, accuracy: float) -> str:
    """Describes how the dense model is no better than chance or than a constant answer, if it is not."""
    outputs = selection.dense_logits
    if workload.card.task == "classify":
        is_lost = is_near_chance(accuracy, outputs.shape[1])
        return NEAR_CHANCE if is_lost else _beside_constant(selection, workload.card.class_ids)
    # Chance is the score against other images' labels, and at least that of a constant.
    chance = selection.score(outputs[np.random.default_rng(0).permutation(len(outputs))]).accuracy
    return f" as a {workload.card.task} model{NEAR_CHANCE}" if accuracy < max(chance, 0) + MIN_LEAD else ""


def _advice(workload: Workload, selection: Reference, remedies: Sequence[_Remedy], fault: str) -> str:
    if best := max(remedies, key=lambda each: each.accuracy, default=None):
        return f"On {len(best.correct)} of them, it scores {best.accuracy:.1f}% {best.advice}."
    if workload.card.task != "classify":
        return "Give the labels in the order and the unit that it was trained on."
    if (
        NEAR_CHANCE not in fault
        and not selection.metric
        and len(selection.dense_logits.argmax(dim=1).unique()) > 1
    ):
        return "If it is meant to find rare classes, give --metric balanced-accuracy."
    if not isinstance(workload.card, ModelCard):
        return "Check the labels and the scaling of the inputs."
    if workload.needs_head:
        return "Its head was fitted to these classes. Check the labels, --mean and --std."
    return "No other class order and no usual preprocessing does better. Check --checkpoint and --data."


def _beside_constant(selection: Reference, ids: Sequence[str]) -> str:
    """Describes the fault, if always giving the commonest class does as well in the run's metric."""
    commonest = int(selection.labels[selection.labels >= 0].mode().values)
    constant = torch.zeros_like(selection.dense_logits).index_fill(1, torch.tensor(commonest), 1)
    if selection.score(selection.dense_logits).accuracy > selection.score(constant).accuracy:
        return ""
    return f", which is no better than giving every image the same answer, '{ids[commonest]}'"


def _check_varied(workload: Workload, selection: Reference) -> None:
    """Without labels, any model that gives the same constant answer would agree with the dense one."""
    answers = selection.answers
    if len(answers) >= MIN_VARIED and bool((answers == answers[0]).all()):
        raise InputError(
            f"The dense model gives the same answer for all {len(answers)} validation images, so agreement "
            "with it would show nothing. Check its weights, --mean and --std, and that the images are of "
            "more than one class. --skip-accuracy-check goes on regardless."
        )


def _orders(ids: Sequence[str], picks: np.ndarray, labels: np.ndarray) -> Iterator[_Remedy]:
    as_text = np.argsort(ids)
    yield _Remedy(
        f"with the classes sorted as text, as torchvision does. {_listed(ids, as_text)}",
        as_text[picks] == labels,
    )
    # Each half is judged by the order that the other half suggests, or any order would seem to fit.
    correct, odd = np.zeros(len(picks), dtype=bool), np.argsort(labels).argsort() % 2 == 1
    for half in (odd, ~odd):
        correct[half] = _best_order(picks[~half], labels[~half], len(ids))[picks[half]] == labels[half]
    order = _best_order(picks, labels, len(ids))
    yield _Remedy(f"with the classes in the order that its answers suggest. {_listed(ids, order)}", correct)


def _best_order(picks: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """For each output, the class that makes the most picks right. In a tie, its own."""
    seen, places = np.unique([*picks, *labels], return_inverse=True)
    votes = np.eye(len(seen)) / (len(seen) + 1)
    np.add.at(votes, tuple(places.reshape(2, -1)), 1)
    order = np.arange(classes)
    if len(seen):
        order[seen] = seen[linear_sum_assignment(votes, maximize=True)[1]]
    return order


def _listed(ids: Sequence[str], order: np.ndarray) -> str:
    names = ", ".join(ids[index] for index in order[:CLASSES_NAMED])
    return (
        f"Give --class-map a file with one name a line: {names}{', ...' if len(ids) > CLASSES_NAMED else ''}"
    )
