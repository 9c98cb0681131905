"""PPO's network, and its weights as a stored `Policy`."""

import re
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

from vitprune.core.errors import InputError, first_line
from vitprune.core.plan import Floats, Masks
from vitprune.core.problem import BUDGET, SIZE, SPEEDUP, Policy, Problem
from vitprune.envs.dynamics import (
    GAPS_IF_KEPT,
    GAPS_NOW,
    LIMITS_SET,
    OBSERVATION_SIZE,
    OBSERVATION_VERSION,
    PLACE,
    Episodes,
    observation_space,
)

# The first is Stable-Baselines3's plain `MlpPolicy`.
PLAIN_NETWORK, GUARDED_NETWORK = 1, 2
NET_ARCH = {"pi": [128, 128], "vf": [64, 64]}
PLACES = 24
GAP_FREQUENCIES = (4.0, 8.0, 16.0, 32.0)
CERTAIN_LOGIT = 50.0


class FineFeatures(BaseFeaturesExtractor):
    """Adds the site's place and the missing speed at a finer grain, for near values need unlike actions."""

    def __init__(self, space: spaces.Space[Any]) -> None:
        super().__init__(space, OBSERVATION_SIZE + PLACES + 2 * len(GAP_FREQUENCIES))

    def forward(self, observations: Tensor) -> Tensor:
        places = (1 - (observations[:, PLACE, None] * PLACES - torch.arange(PLACES)).abs()).relu()
        angles = observations[:, GAPS_NOW + SPEEDUP, None].relu().sinh() * torch.tensor(GAP_FREQUENCIES)
        return torch.cat([observations, places, angles.sin(), angles.cos()], dim=1)


class GuardedPolicy(ActorCriticPolicy):
    """Never takes an action that the observation shows to miss the target for certain."""

    def __init__(self, *spaces_and_rate: Any, **settings: Any) -> None:
        ours: dict[str, Any] = {
            "net_arch": NET_ARCH,
            "activation_fn": nn.ReLU,
            "features_extractor_class": FineFeatures,
        }
        settings = ours | settings
        super().__init__(*spaces_and_rate, **settings)

    def logits(self, observations: Tensor) -> Tensor:
        features = self.pi_features_extractor(observations)
        must_remove = (observations[:, [GAPS_IF_KEPT + each for each in (SPEEDUP, BUDGET, SIZE)]] > 0).any(1)
        must_keep = (observations[:, LIMITS_SET + BUDGET] > 0) & (observations[:, GAPS_NOW + BUDGET] <= 0)
        forced = torch.stack([must_keep, must_remove], dim=1)
        learned = self.action_net(self.mlp_extractor.forward_actor(features))
        return torch.where(forced.any(dim=1, keepdim=True), CERTAIN_LOGIT * forced, learned)

    def get_distribution(self, obs: Any) -> Distribution:
        return self.action_dist.proba_distribution(self.logits(obs))

    def forward(self, obs: Tensor, deterministic: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        distribution = self.get_distribution(obs)
        actions = distribution.get_actions(deterministic)
        return actions, self.predict_values(obs), distribution.log_prob(actions)

    def evaluate_actions(self, obs: Any, actions: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        distribution = self.get_distribution(obs)
        return self.predict_values(obs), distribution.log_prob(actions), distribution.entropy()


def roll_out(network: BasePolicy, problem: Problem, limits: Floats, deterministic: bool = True) -> Masks:
    """The plan of one episode for each row of limits."""
    episodes = Episodes(problem)
    observations = episodes.reset(limits)
    while not episodes.done:
        observations, _ = episodes.step(network.predict(observations, deterministic=deterministic)[0])
    return episodes.masks


def stored(network: BasePolicy) -> Policy:
    weights = {name: tensor.numpy().copy() for name, tensor in network.state_dict().items()}
    return Policy(weights, OBSERVATION_VERSION, GUARDED_NETWORK)


def restored(policy: Policy, source: object = "The policy") -> ActorCriticPolicy:
    kinds = {PLAIN_NETWORK: ActorCriticPolicy, GUARDED_NETWORK: GuardedPolicy}
    if policy.observation_version != OBSERVATION_VERSION or policy.network not in kinds:
        raise InputError(f"{source} comes from a newer vitprune. Upgrade to use it.")
    net_arch = {"pi": _widths(policy, "policy_net"), "vf": _widths(policy, "value_net")}
    network = kinds[policy.network](observation_space(), spaces.Discrete(2), lambda _: 0.0, net_arch=net_arch)
    try:
        network.load_state_dict({name: torch.tensor(array) for name, array in policy.weights.items()})
    except RuntimeError as error:
        raise InputError(f"{source} holds no policy of vitprune's: {first_line(error)}.") from error
    if not all(np.isfinite(array).all() for array in policy.weights.values()):
        raise InputError(f"{source} has weights that are not finite. Train the policy again.")
    return network


def _widths(policy: Policy, part: str) -> list[int]:
    matches = (re.fullmatch(rf"mlp_extractor\.{part}\.(\d+)\.bias", name) for name in policy.weights)
    return [policy.weights[match[0]].size for match in sorted(filter(None, matches), key=lambda m: int(m[1]))]
