"""`--recipe paper`."""

import copy
from functools import partial

import pytest
import torch
from timm.scheduler import CosineLRScheduler

from tests.models.trained import open_evaluator
from vitprune import InputError, Plan
from vitprune.core.config import Config
from vitprune.pruning.recipes import paper
from vitprune.pruning.trainer import Checkpoint, TrainOptions

OPTIONS = TrainOptions(3, recipe="paper")


@pytest.fixture(scope="module")
def evaluator(images):
    return open_evaluator(images)


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr(paper, "IMAGES_PER_STEP", 28)
    monkeypatch.setattr(paper, "IMAGES_PER_PART", 16)
    monkeypatch.setattr(paper, "RATE_PER_IMAGE", 1e-4)


def damaged(evaluator, plan):
    model = evaluator.candidate(plan).model
    torch.nn.init.zeros_(model.head.weight)
    return model


def test_it_mends_a_model_at_another_image_size_and_stops_and_resumes_exactly(evaluator):
    model, states = damaged(evaluator, Plan((1,), (0,), 12)), []
    before, resumed = evaluator.teacher.score(model, 12), copy.deepcopy(model)
    checkpoint = Checkpoint(save=lambda state: states.append(copy.deepcopy(state)))
    train = partial(
        evaluator.teacher.worker.train,
        image_size=12,
        targets=None,
        selection=evaluator.teacher.selection,
        before=before,
        options=OPTIONS,
    )
    score, epochs = train(model, checkpoint=checkpoint)
    assert epochs == len(states) == 3
    assert score.accuracy > before.accuracy + 20
    assert not torch.equal(states[0]["ema/head.weight"], states[0]["now/head.weight"])

    train(resumed, checkpoint=checkpoint._replace(load=lambda: states[0]))
    assert len(states) == 5
    torch.testing.assert_close(states[4], states[2], atol=0, rtol=0)


def test_each_epoch_reads_other_views_of_distinct_images_a_part_at_a_time(evaluator, monkeypatch):
    parts, read = [], paper.read_batch

    def watched(images, indices):
        pixels, labels = read(images, indices)
        parts.append(dict(zip(indices, pixels.clone(), strict=True)))
        return pixels, labels

    monkeypatch.setattr(paper, "read_batch", watched)
    model = damaged(evaluator, Plan((1,)))
    evaluator.train(model, Plan((1,)), evaluator.teacher.score(model), TrainOptions(2, recipe="paper"))
    assert list(map(len, parts)) == [16, 12] * 6
    first, second = ({key: each[key] for each in half for key in each} for half in (parts[:6], parts[6:]))
    assert len(first) == len(second) == 84
    assert not any(torch.equal(first[index], second[index]) for index in first.keys() & second.keys())


def test_schedule_is_timms_cosine_with_warm_up(evaluator):
    model, images = evaluator.candidate(Plan()).model, evaluator.workload.calibration
    recipe = paper.PaperRecipe(model, model, images, None, None, TrainOptions(20))
    peak = recipe.optimiser.param_groups[0]["lr"]
    expected = CosineLRScheduler(recipe.optimiser, 60, lr_min=0.01 * peak, warmup_t=6, t_in_epochs=False)
    for step in range(60):
        expected.step_update(step)
        assert peak * recipe.rate_share(step / 60, None) == pytest.approx(
            recipe.optimiser.param_groups[0]["lr"]
        )


def test_the_recipe_has_its_own_length_and_takes_no_time_limit():
    assert (Config(recipe="paper").most_epochs, Config(recipe="paper", epochs=2).most_epochs) == (400, 2)
    with pytest.raises(InputError, match="not --time-limit"):
        Config(recipe="paper", time_limit=5)
