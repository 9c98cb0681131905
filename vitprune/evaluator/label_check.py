"""The check that the dense model and the labels agree. If they do not, every later figure is wrong."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from timm import data

from vitprune.core.card import ModelCard
from vitprune.core.errors import InputError
from vitprune.core.intervals import drop_interval
from vitprune.core.plan import Masks
from vitprune.inputs.images import ImageSet
from vitprune.pruning.batches import first, run_over
from vitprune.pruning.metrics import Reference
from vitprune.pruning.tasks.base import has_labels
from vitprune.workload import Workload

NORMALISATIONS = (
    (data.IMAGENET_DEFAULT_MEAN, data.IMAGENET_DEFAULT_STD),
    (data.IMAGENET_INCEPTION_MEAN, data.IMAGENET_INCEPTION_STD),
    (data.OPENAI_CLIP_MEAN, data.OPENAI_CLIP_STD),
    ((0, 0, 0), (1, 1, 1)),
)
TRIAL_IMAGES = 96
# To stop a run that is not near chance takes strong evidence.
CONFIDENCE = 0.99
# Above chance by as much again, but by no fewer and no more points than these.
MIN_LEAD, MAX_LEAD = 3, 10
CLASSES_NAMED = 200
# So few images may well be of one class.
MIN_VARIED = 5


@dataclass(frozen=True)
class _Remedy:
    advice: str
    correct: Masks

    @property
    def accuracy(self) -> float:
        return 100 * float(self.correct.mean())


def is_near_chance(accuracy: float, classes: int) -> bool:
    chance = 100 / classes
    return accuracy < chance + min(max(chance, MIN_LEAD), MAX_LEAD)


def check_labels(workload: Workload, selection: Reference) -> None:
    """Stops a run whose dense model is no better than a constant, or is better in another class order.

    An assumed order may be wrong for only a few classes, far above chance.
    """
    if not has_labels(selection.labels):
        _check_varied(workload, selection)
        return
    if workload.card.task != "classify":
        _check_vectors(workload, selection)
        return
    ids, classes = workload.card.class_ids, selection.dense_logits.shape[1]
    picks, labels = selection.dense_logits.argmax(dim=1).numpy(), selection.labels.numpy()
    correct = picks == labels
    accuracy = 100 * float(correct.mean())

    def best(remedies: Iterator[_Remedy]) -> _Remedy | None:
        helpful = [
            each
            for each in remedies
            if not is_near_chance(each.accuracy, classes)
            and drop_interval(each.correct, correct[: len(each.correct)], CONFIDENCE).low > 0
        ]
        return max(helpful, key=lambda each: each.accuracy, default=None)

    fault = (
        ", which is near chance" if is_near_chance(accuracy, classes) else _beside_constant(selection, ids)
    )
    may_be_misordered = (
        len(ids) == classes and not workload.needs_head and (fault or workload.order_is_assumed)
    )
    remedy = best(_orders(ids, picks, labels)) if may_be_misordered else None
    if not (fault or remedy):
        return
    if not isinstance(workload.card, ModelCard):
        advice = "Check the labels and the scaling of the inputs."
    elif workload.needs_head:
        advice = "Its head was fitted to these classes. Check the labels, --mean and --std."
    elif remedy := remedy or best(_normalisations(workload)):
        advice = f"On {len(remedy.correct)} of them, it scores {remedy.accuracy:.1f}% {remedy.advice}."
    else:
        advice = "No other class order and no usual normalisation does better. Check --checkpoint and --data."
    if fault and not is_near_chance(accuracy, classes) and len(set(picks)) > 1 and not selection.metric:
        advice += " If the model is meant to find rare classes, give --metric balanced-accuracy."
    flag = "--skip-accuracy-check" if isinstance(workload.card, ModelCard) else "skip_accuracy_check=True"
    raise InputError(
        f"The dense model scores {accuracy:.1f}%{fault}, measured on {len(labels)} selection images. "
        f"{advice} {flag} goes on regardless."
    )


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
            f"The dense model gives the same answer for all {len(answers)} selection images, so agreement "
            "with "
            "it would show nothing. Check its weights, --mean and --std, and that the images are of more "
            "than one class. --skip-accuracy-check goes on regardless."
        )


def _check_vectors(workload: Workload, selection: Reference) -> None:
    """Chance is the score against other images' labels, and at least that of a constant."""
    order = np.random.default_rng(0).permutation(len(selection.labels))
    outputs = selection.dense_logits
    accuracy, chance = (selection.score(each).accuracy for each in (outputs, outputs[order]))
    if accuracy < max(chance, 0) + MIN_LEAD:
        raise InputError(
            f"As a {workload.card.task} model, the dense one has a {workload.metric_name} of "
            f"{accuracy:.1f}%, which is near chance, measured on {len(outputs)} selection images. "
            "Give the labels in the order and the unit that it was trained on. "
            "--skip-accuracy-check goes on regardless."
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


def _normalisations(workload: Workload) -> Iterator[_Remedy]:
    assert isinstance(workload.card, ModelCard) and isinstance(workload.selection, ImageSet)
    if workload.card.own_transform:
        return
    given, task, trials = workload.card.preprocessing, workload.task, {}
    for mean, std in NORMALISATIONS:
        other = replace(given, mean=mean[: len(given.mean)], std=std[: len(given.std)])
        images = first(workload.selection.using(other), TRIAL_IMAGES)
        outputs, labels = run_over(workload.dense, images, workload.deployment.device)
        trials[f"--mean {_spaced(other.mean)} --std {_spaced(other.std)}"] = task.canonical(outputs), labels
    # Of those that are right as often, the one that the model is most confident under comes first.
    for flags, (logits, labels) in sorted(trials.items(), key=lambda trial: float(task.loss(*trial[1]))):
        picks = logits.argmax(dim=1).numpy()
        yield _Remedy(f"with {flags}", picks == labels.numpy())
        for order in _orders(workload.card.class_ids, picks, labels.numpy()):
            yield replace(order, advice=f"with {flags}, and {order.advice}")


def _spaced(numbers: Sequence[float]) -> str:
    return " ".join(f"{number:g}" for number in numbers)
