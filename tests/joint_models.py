"""Small models of each kind that JointCompress-v0 takes, and a profile whose answers are known."""

import timm
import torch
from torch import nn
from torch.utils.data import TensorDataset

from tests.helpers import randomise
from vitprune.budget import choose_budget
from vitprune.core.config import JOINT_ENV, Config
from vitprune.core.deployment import Deployment
from vitprune.core.layout import KEPT_SHARES, GroupFacts, KernelCost, LayerFacts
from vitprune.core.profile import Profile
from vitprune.evaluator.evaluator import Evaluator
from vitprune.loading.load import load
from vitprune.workload import Objects

DEPLOYMENT = Deployment("cpu", "onnx", 1, 1)
RESNET = {"channels": (8, 16, 16, 16), "layers": (1, 1, 1, 1), "num_classes": 3}
BRIEF = {"env": JOINT_ENV, "n_timesteps": 500, "evaluations": 1, "epochs": 1, "num_threads": 1}


def tiny_resnet():
    return randomise(timm.create_model("resnet18", **RESNET))


def tiny_mlp(seed=0):
    layers = [nn.Linear(6, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)]
    model = randomise(nn.Sequential(*layers), seed)
    # Centred, so that it gives both classes.
    model[-1].bias.data -= model(torch.randn(200, 6, generator=torch.Generator().manual_seed(0))).mean(dim=0)
    return model


@torch.no_grad()
def rows_for(model, count=600, shape=(6,)):
    """Labelled as the model would label them."""
    values = torch.randn(count, *shape, generator=torch.Generator().manual_seed(0))
    return TensorDataset(values, model(values).argmax(dim=1))


def open_evaluator(model, data, **flags):
    config = Config.of(
        {"env": JOINT_ENV, "in_memory_model": True, "in_memory_data": True, "batch_size": 1, "num_threads": 1}
        | flags
    )
    workload = load(config, given=Objects(model, data))
    return Evaluator(workload, choose_budget(workload, config, config.levers))


def chain_profile(errors=(1.0, 0.1), int8_factors=(0.5, 2.0, 0.5)):
    """Three linear layers of 1 ms. The first two set a width, and int8 slows the second."""
    names, widths = "abc", tuple(round(64 * share) for share in KEPT_SHARES)
    groups = tuple(
        GroupFacts(name, "channels", widths, tuple(error * (1 - share) ** 2 for share in (*KEPT_SHARES, 0)))
        for name, error in zip(names, errors, strict=False)
    )

    def layer(index):
        costs = tuple(
            KernelCost(precision, read, written, factor * read * written)
            for precision, factor in (("float32", 1), ("int8", int8_factors[index]))
            for read in (1, 0.5)
            for written in (1, 0.5)
        )
        reads, writes = ({names[each]: 1.0} if 0 <= each < 2 else {} for each in (index - 1, index))
        return LayerFacts(names[index], False, 64, 64, 1, 64 * 64, reads, writes, {"int8": 0.001}, costs)

    params, layers = 3 * 64 * 64, tuple(map(layer, range(3)))
    return Profile(
        JOINT_ENV, "chain", "0", "none", "top1", DEPLOYMENT, 90, 3, 0, params, 4 * params, groups, layers
    )
