"""MAP's budget lattice, after BoundaryDPT: only the two counts are chosen, and a ranking picks the sites."""

from dataclasses import dataclass, replace

import numpy as np

from vitprune.core.analysis import MapSamples
from vitprune.core.layout import REMOVED
from vitprune.core.plan import ATTENTION_SITES, GELU_SITES, Floats, Masks
from vitprune.core.profile import Origin, Profile
from vitprune.predictor.error_curve import smoothed_accuracy
from vitprune.predictor.polynomial import Polynomial, fit_map, removed_counts
from vitprune.predictor.problem import Problem
from vitprune.predictor.units import Shapes


@dataclass(frozen=True)
class MapSurface:
    """MAP as a `table` of the predicted accuracy, by the number of attention layers and of GELUs removed."""

    table: Floats

    def squared_error(self, shapes: Shapes) -> Floats:
        return self.table[0, 0] - self.table[removed_counts(shapes.levels == REMOVED)]

    def accuracy(self, squared_error: Floats) -> Floats:
        # Below 1 it only nears 0, since a flat floor would give a search no gradient.
        points = self.table[0, 0] - squared_error
        return np.where(points < 1, 1 / (2 - np.minimum(points, 1)), np.minimum(points, 100))

    def uncertainty(self, shapes: Shapes) -> Floats:
        return np.zeros(shapes.levels.shape[:-1])


def on_lattice(problem: Problem, ranking: Floats | None = None) -> Problem:
    """Returns the problem in which MAP alone predicts. Without a `ranking`, each site's own error is one."""
    if ranking is None:
        ranking = problem.outcome(np.eye(problem.steps, dtype=bool)).squared_error
    return replace(problem, accuracy_model=fit_surface(problem.profile), ranking=ranking)


def lattice_points(problem: Problem) -> Masks:
    """Returns a plan for each pair of counts, by the attention layers removed and then by the GELUs."""
    depth = problem.steps // 2
    leading = np.tri(depth + 1, depth, -1, dtype=bool)
    masks = np.empty((depth + 1, depth + 1, 2 * depth), dtype=bool)
    masks[ATTENTION_SITES], masks[GELU_SITES] = leading[:, None], leading[None, :]
    return problem.canonical(masks.reshape(-1, 2 * depth))


def learn_ranking(problem: Problem) -> Floats | None:
    """Returns the scores of BoundaryDPT's step 2, if the problem has the model to learn them on.

    Latency depends on which sites go, so the counts that the scores are learned for are a first guess.
    """
    if problem.learn_sites is None:
        return None
    guess = on_lattice(problem)
    best = guess.predict(lattice_points(guess)).objective.argmax()
    return problem.learn_sites(*divmod(int(best), problem.steps // 2 + 1))


def fit_surface(profile: Profile) -> MapSurface:
    """Fits MAP alone. It learns from the searchers' samples too, unless its walks were finetuned."""
    samples = map_samples(profile, ("walk", "search"))
    return bounded_surface(fit_map(*samples), samples.attention_removed, samples.gelu_removed)


def map_picture(profile: Profile) -> Floats:
    """Returns MAP's table as it is drawn: within 0 to 100, and 0 where no attention layer is left."""
    accuracy = fit_surface(profile).table.clip(0, 100)
    accuracy[-1] = 0
    return accuracy


def map_samples(profile: Profile, origins: tuple[Origin, ...] = ("walk",)) -> MapSamples:
    """Returns the mean accuracy at each pair of counts, as far as half of it is kept, or half the samples.

    Further on the loss levels off, and a polynomial that follows it there is wrong near the dense model.
    """
    own = [each for each in profile.samples if each.plan.setting == profile.base]
    samples = profile.trained_walks or (*own, *(profile.borrowed or ()))
    masks = np.array([each.plan.mask(profile.depth) for each in samples])
    if profile.trained_walks:
        # Finetuning on labels moves a model away from the dense one, and not for the worse.
        accuracy = np.array([each.accuracy for each in samples])
    elif profile.borrowed:
        # The other model's walks, as the samples of this one have corrected them.
        accuracy = Problem.of(replace(profile, setting=profile.base)).outcome(masks).accuracy
    else:
        accuracy = smoothed_accuracy(samples, profile.accuracy)
    used = np.array([each.origin in origins for each in samples]) | ~masks.any(axis=1)
    used &= accuracy >= min(profile.accuracy / 2, np.median(accuracy[used]))
    points, point_of = np.unique(np.column_stack(removed_counts(masks[used])), axis=0, return_inverse=True)
    means = np.bincount(point_of, accuracy[used]) / np.bincount(point_of)
    return MapSamples(points[:, 0], points[:, 1], means, profile.depth)


def bounded_surface(
    polynomial: Polynomial, attention_sampled: np.ndarray, gelu_sampled: np.ndarray
) -> MapSurface:
    """Returns the polynomial, lowered where it bends upward, and a search would remove everything.

    No removal gains accuracy. Past the samples' greatest count of either kind or of both together,
    each costs at least half of the cheaper kind's mean step.
    """
    side = polynomial.depth + 1
    table = polynomial.at(*np.mgrid[:side, :side])
    most_attention, most_gelu = attention_sampled.max(), gelu_sampled.max()
    most_sites = (attention_sampled + gelu_sampled).max()
    least_step = min(_mean_step(table[: most_attention + 1, 0]), _mean_step(table[0, : most_gelu + 1])) / 2
    for attention, gelu in np.ndindex(table.shape):
        is_beyond = attention > most_attention or gelu > most_gelu or attention + gelu > most_sites
        before = [*table[:attention, gelu], *table[attention, :gelu], np.inf]
        table[attention, gelu] = min(table[attention, gelu], min(before) - is_beyond * least_step)
    return MapSurface(table)


def _mean_step(walk: Floats) -> float:
    return float(walk[0] - walk.min()) / max(len(walk) - 1, 1)
