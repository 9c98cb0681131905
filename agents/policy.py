"""PPO's networks, and their weights as a stored `Policy`."""

import re
from abc import abstractmethod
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
from vitprune.envs.episodes import Episodes
from vitprune.envs.layer_episodes import MODEL_FREE, SUMMARY
from vitprune.envs.plan_env import EPISODES, looks_ahead
from vitprune.envs.site_episodes import GAPS_IF_KEPT, GAPS_NOW, LIMITS_SET, PLACE
from vitprune.predictor.problem import BUDGET, SIZE, SPEEDUP, Problem
from vitprune.predictor.units import Rows

# A saved policy names its observation's version. Any change to an observation needs a new one.
OBSERVATION_VERSION, LOOKAHEAD_VERSION = 1, 2
# Each environment has Stable-Baselines3's `MlpPolicy`, and then a network of its own.
PLAIN_NETWORK, MASKED_NETWORK = 1, 2
LAYER_NETWORKS = LAYER_NETWORK, SCORING_NETWORK = 3, 4
NET_ARCH = {"pi": [128, 128], "vf": [64, 64]}
PLACES = 24
GAP_FREQUENCIES = (4.0, 8.0, 16.0, 32.0)
CERTAIN_LOGIT = 50.0
SCORER_WIDTH = 64


class EncodedFeatures(BaseFeaturesExtractor):
    """The observation, with positional encodings of the site's place and of the missing speed."""

    def __init__(self, space: spaces.Space[Any]) -> None:
        super().__init__(space, spaces.flatdim(space) + PLACES + 2 * len(GAP_FREQUENCIES))

    def forward(self, observations: Tensor) -> Tensor:
        places = (1 - (observations[:, PLACE, None] * PLACES - torch.arange(PLACES)).abs()).relu()
        angles = observations[:, GAPS_NOW + SPEEDUP, None].relu().sinh() * torch.tensor(GAP_FREQUENCIES)
        return torch.cat([observations, places, angles.sin(), angles.cos()], dim=1)


class LogitsPolicy(ActorCriticPolicy):
    """A policy whose actor is its `logits`, with `CERTAIN_LOGIT` added or taken where a mask decides."""

    @abstractmethod
    def logits(self, observations: Tensor) -> Tensor: ...

    @torch.no_grad()
    def is_free(self, observations: Tensor, actions: Tensor) -> Tensor:
        """Whether the network, and not its mask, decides on each action."""
        return self.logits(observations).gather(1, actions[:, None])[:, 0].abs() != CERTAIN_LOGIT

    def get_distribution(self, obs: Any) -> Distribution:
        return self.action_dist.proba_distribution(self.logits(obs))

    def forward(self, obs: Tensor, deterministic: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        distribution = self.get_distribution(obs)
        actions = distribution.get_actions(deterministic)
        return actions, self.predict_values(obs), distribution.log_prob(actions)

    def evaluate_actions(self, obs: Any, actions: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        distribution = self.get_distribution(obs)
        return self.predict_values(obs), distribution.log_prob(actions), distribution.entropy()


class MaskedPolicy(LogitsPolicy):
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


class ScoringPolicy(LogitsPolicy):
    """A policy that scores each of a layer's actions with one network, from its saving and its rollout.

    It masks an action that repeats an earlier one, or that would put the target out of reach.
    """

    def __init__(self, *spaces_and_rate: Any, **settings: Any) -> None:
        settings.setdefault("net_arch", NET_ARCH | {"pi": []})
        super().__init__(*spaces_and_rate, **settings)

    def _build(self, lr_schedule: Any) -> None:
        super()._build(lr_schedule)
        self.action_net = nn.Sequential(
            nn.Linear(len(MODEL_FREE) + 4, SCORER_WIDTH),
            nn.ReLU(),
            nn.Linear(SCORER_WIDTH, SCORER_WIDTH),
            nn.ReLU(),
            nn.Linear(SCORER_WIDTH, 1),
        )
        self.optimizer = self.optimizer_class(self.parameters(), lr_schedule(1), **self.optimizer_kwargs)

    def logits(self, observations: Tensor) -> Tensor:
        error, saving, beyond_reach, reduced_cost, excess = observations[:, SUMMARY:].chunk(5, dim=1)
        is_same = (error[:, :, None] == error[:, None]) & (saving[:, :, None] == saving[:, None])
        allowed = ~is_same.tril(-1).any(dim=2) & (beyond_reach == beyond_reach.amin(dim=1, keepdim=True))
        # Errors differ by orders of magnitude between models, so the network sees none.
        own = torch.stack([saving, reduced_cost, reduced_cost == 0, excess], dim=2)[allowed]
        summary = observations[:, MODEL_FREE][allowed.nonzero()[:, 0]]
        scores = self.action_net(torch.cat([summary, own], dim=1))[:, 0]
        return torch.full(allowed.shape, -CERTAIN_LOGIT).masked_scatter(allowed, scores)


def episodes_for(network: BasePolicy, problem: Problem) -> Episodes:
    """Returns the episodes on a problem whose observations a policy reads."""
    return EPISODES[problem.profile.has_sites, looks_ahead(network.observation_space)](problem)


def roll_out(
    network: BasePolicy,
    problem: Problem,
    count: int,
    limits: Floats | None = None,
    deterministic: bool = True,
) -> Rows:
    """The plans of so many episodes."""
    episodes = episodes_for(network, problem)
    observations = episodes.reset(count, limits)
    while not episodes.done:
        observations, _ = episodes.step(network.predict(observations, deterministic=deterministic)[0])
    return episodes.rows


def stored(network: BasePolicy) -> Policy:
    weights = {name: tensor.numpy().copy() for name, tensor in network.state_dict().items()}
    kinds = {MaskedPolicy: MASKED_NETWORK, ScoringPolicy: SCORING_NETWORK}
    kind = next((number for own, number in kinds.items() if isinstance(network, own)), LAYER_NETWORK)
    return Policy(
        weights, LOOKAHEAD_VERSION if looks_ahead(network.observation_space) else OBSERVATION_VERSION, kind
    )


def restored(policy: Policy, source: object = "The policy") -> ActorCriticPolicy:
    kinds = {PLAIN_NETWORK: ActorCriticPolicy, MASKED_NETWORK: MaskedPolicy}
    kinds |= {LAYER_NETWORK: ActorCriticPolicy, SCORING_NETWORK: ScoringPolicy}
    versions = OBSERVATION_VERSION, LOOKAHEAD_VERSION
    if policy.network not in kinds or policy.observation_version not in versions:
        raise InputError(f"{source} comes from a newer vitprune. Upgrade to use it.")
    episodes = EPISODES[policy.network not in LAYER_NETWORKS, policy.observation_version == LOOKAHEAD_VERSION]
    net_arch = {"pi": _widths(policy, "policy_net"), "vf": _widths(policy, "value_net")}
    network = kinds[policy.network](*episodes.spaces(), lambda _: 0.0, net_arch=net_arch)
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
