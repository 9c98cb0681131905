"""Each task's metric and divergence, against scikit-learn and torch's distributions."""

import pytest
import torch
from sklearn.metrics import f1_score, r2_score
from torch.distributions import Bernoulli, kl_divergence

from vitprune.pruning.metrics import Reference
from vitprune.pruning.tasks import TASKS

DENSE, OUTPUTS, TARGETS = torch.randn(3, 200, 3, generator=torch.Generator().manual_seed(0))
NO_LABELS = torch.full((200,), -1)


def test_multi_label_scores_are_the_sample_f1_and_the_binary_divergences():
    labels = (TARGETS > 0.5).float()
    score = Reference(DENSE, labels, task=TASKS["multi-label"]).score(OUTPUTS)
    assert score.accuracy == pytest.approx(
        100 * f1_score(labels, OUTPUTS > 0, average="samples", zero_division=1)
    )
    expected = kl_divergence(Bernoulli(logits=DENSE), Bernoulli(logits=OUTPUTS)).sum(dim=1)
    assert score.divergences == pytest.approx(expected.numpy(), abs=1e-5)


def test_regression_scores_are_the_coefficient_of_determination():
    units = torch.tensor([1, 100, 0.01])
    targets, dense, outputs = (units * (TARGETS + share * DENSE) for share in (0, 0.2, 0.5))
    score = Reference(dense, targets, task=TASKS["regression"]).score(outputs)
    assert score.accuracy == pytest.approx(100 * r2_score(targets, outputs), abs=1e-3)
    assert score.agreement == pytest.approx(100 * r2_score(dense, outputs), abs=1e-3)


def test_an_embeddings_length_does_not_count():
    reference = Reference(DENSE, NO_LABELS, task=TASKS["embeddings"])
    assert reference.score(7 * DENSE).accuracy == pytest.approx(100)
    assert reference.score(-DENSE).accuracy == pytest.approx(-100)


@pytest.mark.parametrize("name", TASKS)
def test_distillation_leads_to_the_dense_models_predictions(name):
    task, outputs = TASKS[name].scaled_to(DENSE), OUTPUTS.clone().requires_grad_()
    optimiser = torch.optim.Adam([outputs], 0.05)
    for _ in range(300):
        optimiser.zero_grad()
        task.distillation_loss(outputs, DENSE).backward()
        optimiser.step()
    assert Reference(DENSE, NO_LABELS, task=task).score(outputs.detach()).accuracy > 99
