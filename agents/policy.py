"""PPO's networks, and their weights as a stored `Policy`."""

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
from vitprune.core.plan import Floats
from vitprune.core.policy import Policy
from vitprune.envs.batched import dynamics_of
from vitprune.envs.layer_dynamics import LayerEpisodes
from vitprune.envs.site_dynamics import GAPS_IF_KEPT, GAPS_NOW, LIMITS_SET, PLACE, SiteEpisodes
from vitprune.predictor.base import Problem, Rows
from vitprune.predictor.sites.problem import BUDGET, SIZE, SPEEDUP

# A saved policy names this version, and any change to an observation must raise it.
OBSERVATION_VERSION = 1
# ViTPrune-v0 has the first two. The plain one and JointCompress-v0's are Stable-Baselines3's `MlpPolicy`.
PLAIN_NETWORK, MASKED_NETWORK, LAYER_NETWORK = 1, 2, 3
NET_ARCH = {"pi": [128, 128], "vf": [64, 64]}
PLACES = 24
GAP_FREQUENCIES = (4.0, 8.0, 16.0, 32.0)
CERTAIN_LOGIT = 50.0


class EncodedFeatures(BaseFeaturesExtractor):
    """The observation, with positional encodings of the site's place and of the missing speed."""

    def __init__(self, space: spaces.Space[Any]) -> None:
        super().__init__(space, SiteEpisodes.observation_size + PLACES + 2 * len(GAP_FREQUENCIES))

    def forward(self, observations: Tensor) -> Tensor:
        places = (1 - (observations[:, PLACE, None] * PLACES - torch.arange(PLACES)).abs()).relu()
        angles = observations[:, GAPS_NOW + SPEEDUP, None].relu().sinh() * torch.tensor(GAP_FREQUENCIES)
        return torch.cat([observations, places, angles.sin(), angles.cos()], dim=1)


class MaskedPolicy(ActorCriticPolicy):
    """A policy with action masking: it never takes an action that is certain to miss the target."""

    def __init__(self, *spaces_and_rate: Any, **settings: Any) -> None:
        ours: dict[str, Any] = {
            "net_arch": NET_ARCH,
            "activation_fn": nn.ReLU,
            "features_extractor_class": EncodedFeatures,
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


def roll_out(
    network: BasePolicy,
    problem: Problem,
    count: int,
    limits: Floats | None = None,
    deterministic: bool = True,
) -> Rows:
    """The plans of so many episodes."""
    episodes = dynamics_of(problem)(problem)
    observations = episodes.reset(count, limits)
    while not episodes.done:
        observations, _ = episodes.step(network.predict(observations, deterministic=deterministic)[0])
    return episodes.rows


def stored(network: BasePolicy) -> Policy:
    weights = {name: tensor.numpy().copy() for name, tensor in network.state_dict().items()}
    return Policy(
        weights, OBSERVATION_VERSION, MASKED_NETWORK if isinstance(network, MaskedPolicy) else LAYER_NETWORK
    )


def restored(policy: Policy, source: object = "The policy") -> ActorCriticPolicy:
    kinds = {PLAIN_NETWORK: ActorCriticPolicy, MASKED_NETWORK: MaskedPolicy, LAYER_NETWORK: ActorCriticPolicy}
    if policy.observation_version != OBSERVATION_VERSION or policy.network not in kinds:
        raise InputError(f"{source} comes from a newer vitprune. Upgrade to use it.")
    net_arch = {"pi": _widths(policy, "policy_net"), "vf": _widths(policy, "value_net")}
    dynamics = LayerEpisodes if policy.network == LAYER_NETWORK else SiteEpisodes
    network = kinds[policy.network](*dynamics.spaces(), lambda _: 0.0, net_arch=net_arch)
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
