"""`--recipe paper`."""

import copy

import pytest
import torch

from tests.inputs.trained import open_lab
from vitprune import InputError, Plan
from vitprune.core.config import Config
from vitprune.pruning import paper
from vitprune.pruning.distil import DistilOptions, Shelf

OPTIONS = DistilOptions(3, recipe="paper")


@pytest.fixture(scope="module")
def teacher(images):
    return open_lab(images).teacher


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr(paper, "IMAGES_PER_STEP", 28)
    monkeypatch.setattr(paper, "IMAGES_PER_PART", 16)
    monkeypatch.setattr(paper, "RATE_PER_IMAGE", 1e-4)


def damaged(teacher, plan):
    model = teacher.repair(plan).model
    torch.nn.init.zeros_(model.head.weight)
    return model


def test_it_mends_a_model_at_another_image_size_and_stops_and_resumes_exactly(teacher):
    model, states = damaged(teacher, Plan((1,), (0,), 12)), []
    before, resumed = teacher.score(model, 12), copy.deepcopy(model)
    shelf = Shelf(put=lambda state: states.append(copy.deepcopy(state)))
    trained = teacher.train(model, 12, before, OPTIONS, shelf)
    assert trained.epochs == len(states) == 3
    assert trained.score.accuracy > before.accuracy + 20
    assert not torch.equal(states[0]["ema/head.weight"], states[0]["now/head.weight"])

    teacher.train(resumed, 12, before, OPTIONS, shelf._replace(take=lambda: states[0]))
    assert len(states) == 5
    torch.testing.assert_close(states[4], states[2], atol=0, rtol=0)


def test_each_epoch_reads_other_views_of_distinct_images_a_part_at_a_time(teacher, monkeypatch):
    parts, read = [], paper.read_batch

    def watched(images, indices):
        pixels, labels = read(images, indices)
        parts.append(dict(zip(indices, pixels.clone(), strict=True)))
        return pixels, labels

    monkeypatch.setattr(paper, "read_batch", watched)
    model = damaged(teacher, Plan((1,)))
    teacher.train(model, None, teacher.score(model), DistilOptions(2, recipe="paper"))
    assert list(map(len, parts)) == [16, 12] * 6
    first, second = ({key: each[key] for each in half for key in each} for half in (parts[:6], parts[6:]))
    assert len(first) == len(second) == 84
    assert not any(torch.equal(first[index], second[index]) for index in first.keys() & second.keys())


def test_the_recipe_has_its_own_length_and_takes_no_time_limit():
    assert (Config(recipe="paper").most_epochs, Config(recipe="paper", epochs=2).most_epochs) == (400, 2)
    with pytest.raises(InputError, match="not --time-limit"):
        Config(recipe="paper", time_limit=5)
