"""The measurements of `--fallback`: a small model's threshold, and the time of the pair on real images."""

from dataclasses import replace

import numpy as np
import torch

from vitprune.core.fallback import loosest_threshold
from vitprune.core.plan import Floats
from vitprune.core.result import FallbackFigures
from vitprune.evaluator.baselines import Baselines
from vitprune.evaluator.evaluator import Candidate, Evaluator, Fallback
from vitprune.pruning.batches import Images, run_over
from vitprune.pruning.fallback import margins
from vitprune.runtimes.base import Engine
from vitprune.runtimes.timing import InOrder

MIN_TIMED_IMAGES, TIMED_IMAGES = 8, 128


def paired(small: Candidate, baselines: Baselines, evaluator: Evaluator, max_drop: float) -> Candidate:
    """Returns the model with the best baseline behind it, and with the pair's score on the selection images.

    A model that keeps the limit alone is returned as it is, and so is one that no threshold can save.
    """
    teacher, large = evaluator.teacher, baselines.candidate(baselines.best)
    selection, own = teacher.selection, teacher.outputs(small.engine or small.model, small.plan.image_size)
    passed, gaps = baselines.best_outputs, margins(own)
    alone, behind = (selection.score(each).correct for each in (own, passed))
    dense = teacher.dense_score.correct
    if not (threshold := loosest_threshold(gaps.numpy(), alone, behind, dense, max_drop)):
        return small
    is_passed = gaps < threshold
    return replace(
        small,
        score=selection.score(torch.where(is_passed[:, None], passed, own)),
        fallback=Fallback(large, threshold, float(is_passed.float().mean())),
    )


class PairTimer(InOrder):
    """Times a pair on about `count` of the images, in their order.

    Each path weighs as much as its share of all the images, so a small sample still gives their mean.
    """

    def __init__(self, pair: Engine, small: Engine, images: Images, threshold: float, count: float) -> None:
        gaps = margins(run_over(small, images, "cpu", batch_size=1)[0]).numpy()
        # The least and the greatest margin are among these, so any path that an image takes is timed.
        ranks = np.linspace(0, len(gaps) - 1, int(np.clip(count, MIN_TIMED_IMAGES, TIMED_IMAGES)))
        places = np.unique(gaps.argsort()[ranks.round().astype(int)])
        self._threshold, self._share = threshold, float(np.mean(gaps < threshold))
        self._is_passed = passed = gaps[places] < threshold
        weights = np.where(passed, self._share, 1 - self._share) / np.where(passed, sum(passed), sum(~passed))
        super().__init__([pair.timer(images[place][0][None]) for place in places.tolist()], weights)

    def figures(self, mean_ms: float, large_ms: float) -> FallbackFigures:
        """Returns the pair's figures. If no image was passed on, the slow path is the sum of both models."""
        calls_ms: Floats = np.array(self.passes_ms)
        p50_ms, p90_ms = np.percentile(self.calls_ms, [50, 90]).tolist()
        slow_ms = np.median(calls_ms[:, self._is_passed]) if self._is_passed.any() else p50_ms + large_ms
        return FallbackFigures(self._threshold, self._share, mean_ms, p50_ms, p90_ms, float(slow_ms))
