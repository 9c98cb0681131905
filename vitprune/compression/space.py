"""The search space of a run: its levers and searchers, and the `Problem` that a profile gives."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from types import MappingProxyType
from typing import Any

from vitprune.agents.policy import LAYER_NETWORKS, restored
from vitprune.agents.ppo import check_hyperparams
from vitprune.agents.registry import searcher_class
from vitprune.compression.target_device import TargetDevice
from vitprune.core.aim import Aim
from vitprune.core.config import ALL_LEVERS, DEPTH_ENV, JOINT_ENV, SETTING_LEVERS, Config
from vitprune.core.errors import InputError
from vitprune.core.flags import flag
from vitprune.core.plan import PRECISIONS, Floats, Plan, Precision
from vitprune.core.policy import Policy
from vitprune.core.profile import Profile, Sample, TimedPlan
from vitprune.core.progress import SILENT, Progress
from vitprune.core.target import Target
from vitprune.evaluator.evaluator import TRIAL_WINDOWS, Evaluator
from vitprune.predictor.lattice import learn_ranking, on_lattice
from vitprune.predictor.precisions import pinned_precision, without_slow_int4
from vitprune.predictor.problem import Problem, Reward
from vitprune.predictor.reach import check_reachable
from vitprune.predictor.units import EVERY_LEVER
from vitprune.pruning.levers import LEVERS
from vitprune.runtimes.base import Engine
from vitprune.store.bundled import POLICIES, open_profile
from vitprune.store.run_folder import PROFILE, read_policy
from vitprune.workload import Workload

# Each image size on trial has at most this share of the last one's side.
SIZE_RATIO = 0.88
# A CNN's side is counted in this many parts, as a ViT's is in patches, and keeps at least so many of them.
CNN_PARTS, MIN_CNN_PARTS = 14, 3


@dataclass(frozen=True)
class Rules:
    """What differs between the searches of the two environments.

    Attributes:
        precisions: The low precisions that it searches.
        refused: The levers and the flags that it cannot take, and `refusal` the reason.
        aim_margin: The factor by which the search aims above a speed-up, so that the verdict confirms it.
        trial_margin: The factor by which a plan must exceed the speed-up in a trial timing.
        times_every_plan: Whether each evaluated plan is timed too, and not only the best few.
    """

    precisions: tuple[Precision, ...]
    refused: tuple[str, ...]
    refusal: str
    aim_margin: float
    trial_margin: float
    times_every_plan: bool


RULES = {
    DEPTH_ENV: Rules(
        precisions=("int8",),
        refused=("width", "fewer_params", "importance", "env_kwargs"),
        refusal=f"needs --env {JOINT_ENV}, whose actions choose each layer's width",
        aim_margin=1.03,
        trial_margin=1.02,
        times_every_plan=False,
    ),
    JOINT_ENV: Rules(
        precisions=PRECISIONS,
        refused=("budget", "search_space", "map_from", "sample_epochs"),
        refusal=f"needs --env {DEPTH_ENV}, whose predictor counts the sites",
        aim_margin=1.055,
        trial_margin=1.03,
        times_every_plan=True,
    ),
}


class SearchSpace:
    """The plans that a run may search. The constructor checks the flags, and reads the files that they name.

    Attributes:
        has_sites: Whether its units are the sites of ViTPrune-v0, and not layers.
        levers: The levers of this run.
        searchers: Each searcher's class, the lead's first.
        aim: The target, in the search's own terms.
        stored: The profile of `--profile`, or of the run that is resumed.
        device: The machine of a `--latency-table`, which then takes the place of every timing in the search.
    """

    def __init__(
        self, config: Config, progress: Progress = SILENT, agents: Mapping[str, Any] = MappingProxyType({})
    ) -> None:
        self.config, self.progress, self.rules = config, progress, RULES[config.env]
        self.has_sites, self.aim = config.env == DEPTH_ENV, Aim(config.target)
        searched = {*EVERY_LEVER, *SETTING_LEVERS} - set(self.rules.refused)
        offered = tuple(name for name in LEVERS if name in searched)
        if config.on_profile_alone and config.levers == ALL_LEVERS:
            offered = tuple(name for name in offered if name not in SETTING_LEVERS)
        self.levers = offered if config.levers == ALL_LEVERS else config.levers
        self._check_flags(offered)
        self._reward = Reward.of(config.env_kwargs)
        flags = "--algo and --compare take"
        self.searchers = {name: searcher_class(name, config.env, flags, agents) for name in config.searchers}
        self._check_ppo()
        self.device = TargetDevice(config.latency_table, config.env) if config.latency_table else None
        self.source = self._profile_source()
        self.stored = open_profile(self.source, config.env) if self.source else None
        self._rankings: dict[Plan, Floats | None] = {}

    @property
    def varies_setting(self) -> bool:
        return bool(set(SETTING_LEVERS) & set(self.levers))

    @property
    def given_policy(self) -> Policy | None:
        """The policy of `-i`, which PPO takes as it is."""
        config = self.config
        if config.trained_agent and not config.own_agent and self._reward.reward != "target":
            raise InputError("-i pretrained was trained on the default reward. Leave out -i or --env-kwargs.")
        return read_policy(config.own_agent or POLICIES / config.env) if config.trained_agent else None

    @property
    def initial_policy(self) -> Policy | None:
        """The pretrained policy, unless the run has another network or reward than it was trained with."""
        differs = "policy_kwargs" in self.config.hyperparams or self._reward.reward != "target"
        return None if differs or self.config.from_scratch else read_policy(POLICIES / self.config.env)

    def usable_levers(self, workload: Workload) -> tuple[str, ...]:
        """Returns the levers that the model and the runtime allow.

        Any other that the user named is an error.
        """
        precisions = [each for each in workload.runtime.linear_precisions if each in self.rules.precisions]
        refusals = {
            name: why for name in self.levers if (why := LEVERS[name].refusal(workload.dense, precisions))
        }
        # JointCompress-v0 has depth by default, and takes CNNs too.
        optional = self.levers if self.config.levers == ALL_LEVERS else ["depth"][: len(self.levers) - 1]
        for name, why in refusals.items():
            if name not in optional:
                raise InputError(f"--levers {name} cannot be used here, so leave it out. {why}")
        return tuple(name for name in self.levers if name not in refusals)

    def check_workload(self, workload: Workload) -> None:
        """Settles the levers, and refuses a table or a profile that was measured for something else."""
        if (task := workload.card.task) != "classify" and "decore" in (
            self.config.importance,
            *self.searchers,
        ):
            raise InputError(f"decore is rewarded for right classes, which --task {task} has none of.")
        self.levers = self.usable_levers(workload)
        if self.device:
            self.levers = self.device.usable_levers(workload, self.levers, self.progress)
        if self.config.levers == ALL_LEVERS:
            self.progress.note(f"These --levers work on this model and runtime: {', '.join(self.levers)}.")
        if self.stored:
            self._check_profile(self.stored, workload)

    def check_reachable(self, profile: Profile) -> None:
        """Refuses a target that no plan under the profile's setting meets."""
        if "bits" in self.config.levers and "bits" not in profile.levers and self.has_sites:
            raise InputError(
                f"{self.source} has no costs in int8. Give --model and --data, or leave out bits."
            )
        problem, target = self.problem(profile, self.aim.target), self.config.target
        if problem.target.speedup != target.speedup and (problem.target.speedup or 1) > max(
            problem.greatest_speedup, 1
        ):
            raise InputError(
                f"The target, {target}, is out of reach: the fastest plan is predicted to be "
                f"{self.aim.in_words(problem.greatest_speedup)}. Ask for less."
            )
        check_reachable(problem)

    def image_sizes(self, workload: Workload) -> list[int]:
        """Returns the smaller sizes that are finetuned before any cut is searched, the largest first."""
        if self.config.profile and self.stored:
            return list(filter(None, [self.stored.base.image_size]))
        if "resolution" not in self.levers:
            return []
        sizes, layout = [min(workload.card.input_shape[1:])], workload.layout
        step = layout.patch_size if layout else max(sizes[0] // CNN_PARTS, 1)
        least = step * (2 if layout else MIN_CNN_PARTS)
        while (smaller := int(SIZE_RATIO * sizes[-1] / step) * step) >= least:
            sizes.append(smaller)
        return list(takewhile(workload.takes_size, sizes[1:]))

    def deployed(self, plan: Plan, profile: Profile) -> Plan:
        """Returns a searched plan with any precision that all its layers get."""
        return replace(plan, linear_precision=self._pinned(profile))

    def deployed_speedup(self, plan: Plan, evaluator: Evaluator, engine: Engine | None = None) -> float:
        """Returns the speed-up over the dense float model, where the model will be deployed."""
        return self.device.speedup(plan) if self.device else evaluator.deployed_speedup(plan, engine).measured

    def measure(self, plan: Plan, evaluator: Evaluator) -> TimedPlan:
        """Returns a plan's speed-up on the runtime that is searched on and, where it matters, its size."""
        is_quick = self.rules.times_every_plan
        sizes = evaluator.size(plan) if self.config.max_size_mb or is_quick else (None, None)
        if self.device:
            return TimedPlan(plan, self.device.speedup(plan), *sizes)
        return TimedPlan(plan, evaluator.speedup(plan, 1 if is_quick else TRIAL_WINDOWS).measured, *sizes)

    def with_timings(self, profile: Profile, plans: Collection[Plan], evaluator: Evaluator) -> Profile:
        """Returns the profile with these plans timed. A table's own prediction would be no evidence."""
        return (
            profile if self.device else profile.with_timings(self.measure(each, evaluator) for each in plans)
        )

    def problem(
        self,
        profile: Profile,
        target: Target,
        samples: Collection[Sample] = (),
        evaluator: Evaluator | None = None,
    ) -> Problem:
        """Returns the search for a target, with predictors fitted to the profile and these samples."""
        pinned, profile = self._pinned(profile), profile.with_samples(samples)
        if evaluator and self.rules.times_every_plan:
            profile = self.with_timings(profile, [each.plan for each in samples], evaluator)
        if not self.has_sites:
            # A layer's cut is judged against --max-drop only after its finetuning.
            target = replace(target, max_drop=None)
            is_for_speed = not (target.max_size_mb or self.config.own_agent) and self._reward == Reward()
            profile = without_slow_int4(profile) if is_for_speed else profile
        problem = Problem.of(profile, target, self.levers, self._reward, pinned)
        if evaluator:
            learn_sites = partial(evaluator.site_scores, seed=self.config.seed)
            learn_channels = partial(evaluator.channel_scores, [each.name for each in profile.groups])
            problem = replace(problem, learn_sites=learn_sites, learn_channels=learn_channels)
        if self.config.search_space != "lattice" or (not evaluator and not self.config.on_profile_alone):
            return problem
        if profile.base not in self._rankings:
            self._rankings[profile.base] = on_lattice(problem, learn_ranking(problem)).ranking
        return on_lattice(problem, self._rankings[profile.base])

    def _pinned(self, profile: Profile) -> Precision | None:
        takes_int8 = self.has_sites and "bits" in self.levers
        return pinned_precision(profile, bool(self.config.max_size_mb)) if takes_int8 else None

    def _check_profile(self, profile: Profile, workload: Workload) -> None:
        if profile.timed_on and not self.device:
            raise InputError(
                f"{self.source} holds the timings of another machine ({profile.timed_on}). "
                "Give its --latency-table as well, or make a new profile."
            )
        # A profile serves fewer levers than it was measured for, but not without those of its setting.
        # Sites' samples serve any levers, since their timings can be taken anew.
        needs_setting = profile.base != Plan() or (profile.setting != Plan() and not profile.layout)
        covers = (self.has_sites or set(self.levers) <= set(profile.levers)) and (
            self.varies_setting or not needs_setting
        )
        pairs = {
            "weights": (profile.fingerprint, workload.fingerprint),
            "metrics": (profile.metric, workload.metric_name),
            "deployments": (workload.deployment if self.device else profile.deployment, workload.deployment),
            "input shapes": (
                (profile.input_shape or workload.card.input_shape)[-2:],
                workload.card.input_shape[-2:],
            ),
            "criteria in --importance": (profile.importance, self.config.importance),
            "--levers": (",".join(self.levers if covers else profile.levers), ",".join(self.levers)),
        }
        for name, (its, ours) in pairs.items():
            if its != ours:
                raise InputError(
                    f"{self.source} was measured for other {name} ({its}; here: {ours}). "
                    "Give the same flags, or make a new profile."
                )
        if profile.data != workload.splits.name:
            self.progress.note(
                f"{self.source} was measured on {profile.data}, so its predictions may not fit "
                f"{workload.splits.name}."
            )

    def _check_flags(self, offered: tuple[str, ...]) -> None:
        config = self.config
        config.check_search()
        for name in self.rules.refused:
            if name in self.levers or getattr(config, name, {}) != getattr(Config, name, {}):
                given = f"--levers {name}" if name in LEVERS else f"{flag(name)} {getattr(config, name)}"
                raise InputError(f"{given} {self.rules.refusal}. Give that, or leave it out.")
        if not self.levers or not set(self.levers) <= set(offered):
            raise InputError(
                f"In {config.env}, --levers takes all, or some of {','.join(offered)}, not "
                f"'{','.join(self.levers)}'."
            )
        if not set(self.levers) - set(SETTING_LEVERS) and (config.max_size_mb or config.fewer_params):
            raise InputError("Tokens and resolution make no model smaller. Add depth or bits to --levers.")
        if self.varies_setting and config.on_profile_alone:
            raise InputError(
                "Tokens and resolution are chosen by trial. Give --model and --data, or no --levers."
            )
        if (
            self.has_sites
            and "depth" not in self.levers
            and (config.budget is not None or config.on_profile_alone)
        ):
            raise InputError("--budget, and a search without a model, remove layers. Add depth to --levers.")
        if not self.has_sites and config.stop_after == "search" and config.target.wants_fastest:
            raise InputError("--max-drop alone is judged on finetuned models. Leave out --stop-after.")

    def _check_ppo(self) -> None:
        if self.config.hyperparams:
            check_hyperparams(self.config.hyperparams)
        if policy := self.given_policy:
            restored(policy, source := f"-i {self.config.trained_agent}")
            if (policy.network in LAYER_NETWORKS) == self.has_sites:
                raise InputError(f"{source} is not a policy of {self.config.env}. Check --env.")

    def _profile_source(self) -> Path | None:
        config, agent = self.config, self.config.own_agent
        if not config.profile and agent and config.on_profile_alone:
            return agent if agent.is_dir() else agent.parent
        return config.profile or (config.out if config.out and (config.out / PROFILE).exists() else None)
