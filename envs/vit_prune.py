"""ViTPrune-v0."""

from vitprune.core.config import DEPTH_ENV
from vitprune.envs.plan_env import PlanEnv, TargetLike
from vitprune.envs.tasks import Profiles, Tasks
from vitprune.store import bundled


class ViTPruneEnv(PlanEnv):
    """An environment that decides, site by site, what to remove from a vision transformer.

    An episode visits the 2L sites in order: attention 0, GELU 0, attention 1, and so on. Accuracy and
    latency are predicted from a profile of measurements, so a step runs no model.

    ## Actions
    `Discrete(2)`: 0 keeps the site and 1 removes it. Both are always legal.

    ## Observations
    37 floats, whatever L is. Shares are of the dense model's figure. Points and gaps pass through asinh.

    | Index | Meaning |
    |---|---|
    | 0, 1 | Share of the sites visited; 1 at a GELU and 0 at an attention layer |
    | 2, 3 | Share of the attention layers, and of the GELUs, removed so far |
    | 4-6 | So far: points lost, share of latency saved, share of size saved |
    | 7-9 | What removing this site adds to those three |
    | 10-12 | What removing all remaining sites adds to those three |
    | 13-16 | Which limits the target sets: speed-up, drop, budget, size |
    | 17-24 | The gap to each limit now (above 0 when short of it), then its sign |
    | 25-32 | The gaps if this site stays and all later ones go, then their signs |
    | 33-36 | The gaps if only those later sites go that lose less for their saving than this one |

    With `lookahead`, 7 more follow, which let one policy serve any model. Each action's plan is completed
    with later sites, in greedy search's order, up to the target's limit.

    | Index | Meaning |
    |---|---|
    | 37 | The return of that plan if this site goes, less its return if the site stays |
    | 38, 39 | Whether the plan meets the target: if the site stays, and if it goes |
    | 40, 41 | Its gap to the limit, likewise |
    | 42, 43 | The value that the site which crosses the limit costs, likewise |

    ## Rewards
    They sum to the predicted accuracy in percent, less a penalty of over 100 for a plan that misses the
    target or keeps no attention layer. Under a target of `max_drop` alone, the percentage of latency
    saved takes accuracy's place. A step's reward is what its action changed, the penalty falls as soon as
    a miss is certain, and the last step adds the dense model's accuracy.

    ## Start
    `reset(options={"speedup": 1.5})` names the target by `Target`'s fields; `options={"target": target}`
    works too. Without options, it is the constructor's target, or else a drawn speed-up at which
    some plan is predicted to keep nine tenths of the accuracy.

    ## End
    The episode terminates after the last site. Its last `info` holds `plan`, `predicted_accuracy`,
    `predicted_speedup` and `is_success`. The accuracy of a plan that keeps no attention layer is 0.

    ## Arguments
    - `profile`: a run's `profile.json`, or a bundled profile's name. The default is DINOv2-small on a CPU.
      Each `reset` draws from a list of those, from the split `training` or `held-out`, from `generated`
      profiles, or by a function of a NumPy generator.
    - `target`: a `Target`, or a mapping of its fields, for every episode.
    - `render_mode`: `ansi` or `rgb_array`. Both show the attention layers over the GELUs. A site is kept
      (`#`, blue), removed (`-`, red), being decided (`?`, yellow) or still ahead (`.`, grey).
    - `lookahead`: whether the observation has a rollout of each action. A step is then slower.
    """

    def __init__(
        self,
        profile: Profiles = bundled.DEFAULT,
        target: TargetLike = None,
        render_mode: str | None = None,
        lookahead: bool = False,
    ) -> None:
        super().__init__(Tasks(profile, DEPTH_ENV), target, render_mode, lookahead)
