"""DECORE's training: one keep-or-drop agent for each channel, with REINFORCE on the model's answers."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.distributions import Bernoulli

from vitprune.core.progress import Progress
from vitprune.pruning.layers import hooked, marked
from vitprune.pruning.tasks import CLASSIFICATION
from vitprune.pruning.width.groups import Group

# The published agents start at 6.9 and train for 260 epochs. These start lower, and learn faster.
FIRST_WEIGHT, LEARNING_RATE = 2.0, 0.1
WRONG_ANSWER_PENALTY = 5.0


def train_agents(
    model: nn.Module,
    groups: Sequence[Group],
    batches: Sequence[tuple[Tensor, Tensor]],
    seed: int,
    progress: Progress,
) -> list[Tensor]:
    """Each agent's weight, greater for a channel that should stay. A batch is images and classes."""
    weights = [torch.full((group.units,), FIRST_WEIGHT, requires_grad=True) for group in groups]
    optimiser, generator = torch.optim.Adam(weights, LEARNING_RATE), torch.Generator().manual_seed(seed)
    for images, answers in progress.track("Training DECORE's agents", batches):
        kept = [
            torch.bernoulli(each.detach().sigmoid().expand(len(images), -1), generator=generator)
            for each in weights
        ]
        is_right = _masked_logits(model, groups, kept, images).argmax(dim=1).cpu() == answers
        gains = torch.where(is_right, 1.0, -WRONG_ANSWER_PENALTY)
        optimiser.zero_grad()
        for weight, actions in zip(weights, kept, strict=True):
            rewards = gains * (1 - actions).sum(dim=1)
            log_probabilities = Bernoulli(logits=weight).log_prob(actions).sum(dim=1)
            (-(rewards - rewards.mean()) * log_probabilities).mean().backward()
        optimiser.step()
    return [each.detach() for each in weights]


@torch.no_grad()
def _masked_logits(
    model: nn.Module, groups: Sequence[Group], kept: Sequence[Tensor], images: Tensor
) -> Tensor:
    layers, masks = marked(model), dict[str, Tensor]()
    for group, actions in zip(groups, kept, strict=True):
        for member in group.members:
            if member.side == "in":
                mask = torch.where(member.unit_of < 0, 1.0, actions[:, member.unit_of])
                masks[member.name] = mask * masks.get(member.name, 1)

    def mask_inputs(name: str, inputs: Tensor) -> Tensor:
        mask = masks[name].to(inputs).repeat_interleave(len(inputs) // len(images), dim=0)
        mask = mask.view(*mask.shape, *[1] * (inputs.ndim - 2))
        return inputs * (mask.movedim(1, -1) if isinstance(layers[name], nn.Linear) else mask)

    with hooked({name: layers[name] for name in masks}, mask_inputs):
        return CLASSIFICATION.canonical(model(images))
