"""The interface of a search space, and the checks that all of them share."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import ClassVar, Generic, TypeVar

from vitprune.agents.loop import Screening
from vitprune.agents.policy import LAYER_NETWORKS, restored
from vitprune.agents.ppo import check_hyperparams
from vitprune.agents.registry import searchers_for
from vitprune.core.aim import Aim
from vitprune.core.config import ALL_LEVERS, JOINT_ENV, Config
from vitprune.core.device_table import DeviceTable
from vitprune.core.errors import InputError
from vitprune.core.flags import flag
from vitprune.core.joint import JointProfile, Trial
from vitprune.core.plan import PRECISIONS, Plan, Precision
from vitprune.core.policy import Policy
from vitprune.core.profile import Profile, Sample
from vitprune.core.progress import SILENT, Progress
from vitprune.core.result import OnTarget, Result
from vitprune.core.storage import read_json
from vitprune.core.target import Target
from vitprune.envs.bundled import POLICIES, open_profile
from vitprune.evaluator.evaluator import TRIAL_WINDOWS, Evaluator
from vitprune.outputs.run_folder import PROFILE, read_policy
from vitprune.predictor.base import Problem
from vitprune.pruning.levers import LEVERS
from vitprune.pruning.sizes import structure
from vitprune.run import Run
from vitprune.spaces.grid import Grid
from vitprune.workload import Workload

SETTING_LEVERS = ("tokens", "resolution")

P = TypeVar("P", Profile, JointProfile)


class SearchSpace(ABC, Generic[P]):
    """The plans that an environment searches: how they are profiled, and the `Problem` that a profile gives.

    The constructor checks the flags, and reads the files that they name.

    Attributes:
        takes_any_model: Whether it can search a model that is not a transformer of a known family.
        precisions: The low precisions that it searches.
        refused: The levers and the flags that it cannot take, with the reasons.
        aim_margin: The factor by which the search aims above a speed-up, so that the verdict confirms it.
        trial_margin: The factor by which a plan must exceed the speed-up in a trial timing.
        times_every_plan: Whether each evaluated plan is timed too, and not only the best few.
        levers: The levers of this run.
        aim: The target, in the search's own terms.
        stored: The profile of `--profile`, or of the run that is resumed.
        table: The `--latency-table`, which then takes the place of every timing in the search.
    """

    profile_type: type[P]
    problem_type: ClassVar[type[Problem]]
    takes_any_model: ClassVar[bool]
    precisions: ClassVar[tuple[Precision, ...]] = PRECISIONS
    refused: ClassVar[Mapping[str, str]]
    aim_margin: float
    trial_margin: float
    times_every_plan: ClassVar[bool]

    def __init__(self, config: Config, progress: Progress = SILENT) -> None:
        self.config, self.progress = config, progress
        self.aim = Aim(config.target)
        offered = tuple(name for name in LEVERS if name not in self.refused)
        if config.on_profile_alone and config.levers == ALL_LEVERS:
            offered = tuple(name for name in offered if name not in SETTING_LEVERS)
        self.levers = offered if config.levers == ALL_LEVERS else config.levers
        self._check_flags(offered)
        self._check_searchers()
        self.table = read_json(config.latency_table, DeviceTable) if config.latency_table else None
        self.source = self._profile_source()
        self.stored: P | None = open_profile(self.source, self.profile_type) if self.source else None

    @property
    def varies_setting(self) -> bool:
        return bool(set(SETTING_LEVERS) & set(self.levers))

    @property
    def searchers(self) -> tuple[str, ...]:
        return self.config.searchers

    @property
    def given_policy(self) -> Policy | None:
        """The policy of `-i`, which PPO takes as it is."""
        config = self.config
        if config.trained_agent and not config.own_agent and self._has_other_reward:
            raise InputError("-i pretrained was trained on the default reward. Leave out -i or --env-kwargs.")
        return read_policy(config.own_agent or POLICIES / config.env) if config.trained_agent else None

    @property
    def initial_policy(self) -> Policy | None:
        """The pretrained policy, unless the run has another network or reward than it was trained with."""
        differs = "policy_kwargs" in self.config.hyperparams or self._has_other_reward
        return None if differs else read_policy(POLICIES / self.config.env)

    @property
    def _has_other_reward(self) -> bool:
        return self.config.env_kwargs.get("reward", "target") != "target"

    def usable_levers(self, workload: Workload) -> tuple[str, ...]:
        """The levers that the model and the runtime allow. Any other that the user named is an error."""
        precisions = [each for each in workload.runtime.linear_precisions if each in self.precisions]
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
        self.levers = self.usable_levers(workload)
        if self.config.levers == ALL_LEVERS:
            self.progress.note(f"The levers that this model and runtime allow: {', '.join(self.levers)}.")
        if self.table:
            self.check_table(workload, self.table.structure == structure(workload.dense))
        if self.stored:
            self.check_profile(self.stored, workload)

    def check_profile(self, profile: P, workload: Workload) -> None:
        if profile.timed_on and not self.table:
            raise InputError(
                f"{self.source} holds the timings of another machine ({profile.timed_on}). "
                "Give its --latency-table as well, or make a new profile."
            )
        pairs = {
            "weights": (profile.fingerprint, workload.fingerprint),
            "metrics": (profile.metric, workload.metric_name),
            "deployments": (workload.deployment if self.table else profile.deployment, workload.deployment),
            **self.profile_terms(profile, workload),
        }
        for name, (its, ours) in pairs.items():
            if its != ours:
                raise InputError(
                    f"{self.source} was measured for other {name} ({its}; here: {ours}). "
                    "Give the same flags, or make a new profile."
                )
        if profile.data != workload.splits.name:
            self.progress.note(
                f"{self.source} was measured on {profile.data}, "
                f"so its predictions may not fit {workload.splits.name}."
            )

    def table_error(self, fault: str) -> InputError:
        return InputError(
            f"--latency-table {self.config.latency_table} {fault}. "
            "Run vitprune latency with this run's model flags, --env, --runtime and --levers."
        )

    def check_reachable(self, profile: P) -> None:
        wanted, target = self.aim.target.speedup, self.config.target
        if (
            self.aim.target != target
            and wanted
            and wanted > max(greatest := self.greatest_speedup(profile), 1)
        ):
            raise InputError(
                f"The target, {target}, is out of reach: the fastest plan is predicted to be "
                f"{self.aim.in_words(greatest)}. Ask for less."
            )
        self.check_limits(profile)

    def speedup(self, plan: Plan, evaluator: Evaluator) -> float:
        if self.table:
            return self.forecast(plan).predicted_speedup
        return evaluator.speedup(plan, 1 if self.times_every_plan else TRIAL_WINDOWS).measured

    def measure(self, plan: Plan, evaluator: Evaluator) -> Trial:
        """The plan's speed-up and, where it matters, its size."""
        size_bytes, params = (
            evaluator.size(plan) if self.config.max_size_mb or self.times_every_plan else (None, None)
        )
        return Trial(plan, self.speedup(plan, evaluator), size_bytes=size_bytes, params=params)

    def evaluate(self, plan: Plan, evaluator: Evaluator) -> Sample:
        return evaluator.sample(plan)

    def screening(self, evaluator: Evaluator) -> Screening | None:
        """The screening of plans, if they rank well enough without their repair."""
        return None

    def deployed(self, plan: Plan, profile: P) -> Plan:
        """A searched plan, with the choices that are made outside the environment."""
        return plan

    def grid(self, profile: P, target: Target, evaluator: Evaluator) -> Grid | None:
        """The searcher of settings that comes before the others, if there is one."""
        return None

    def aimed_at(self, profile: P, target: Target, evaluator: Evaluator) -> P:
        """The profile under the setting that suits the target, where the profile holds the setting."""
        return profile

    def speedup_ceiling(self, profile: P, evaluator: Evaluator) -> float:
        """The greatest speed-up under any setting, and not only under the one that the profile holds."""
        return self.greatest_speedup(profile)

    def setting(self, profile: P) -> Plan:
        """The setting that the profile holds."""
        return Plan()

    def image_sizes(self, workload: Workload) -> list[int]:
        """Returns the smaller sizes that are finetuned before any cut is searched, the largest first."""
        return []

    def record_samples(self, profile: P, samples: Collection[Sample], run: Run) -> None:
        """Stores the search's samples, where later runs can use them."""

    @abstractmethod
    def profile_terms(self, profile: P, workload: Workload) -> dict[str, tuple[object, object]]:
        """Further things that a stored profile and this run must agree on, by their plural names."""

    @abstractmethod
    def check_table(self, workload: Workload, has_same_structure: bool) -> None: ...

    @abstractmethod
    def measure_table(self, evaluator: Evaluator) -> dict[str, object]:
        """This space's fields of a `DeviceTable`."""

    @abstractmethod
    def with_table(self, profile: P) -> P:
        """The profile with the timings of the `table`."""

    @abstractmethod
    def forecast(self, plan: Plan) -> OnTarget:
        """The `table`'s prediction. A plan that it lacks a cost of is an error."""

    @abstractmethod
    def measure_profile(self, evaluator: Evaluator, run: Run) -> P:
        """Returns the profile of the model that the evaluator makes its cuts from."""

    @abstractmethod
    def check_limits(self, profile: P) -> None:
        """Refuses an aim that no plan meets."""

    @abstractmethod
    def dense_latency_ms(self, profile: P | None = None) -> float:
        """By the profile, or else by the `table`."""

    @abstractmethod
    def greatest_speedup(self, profile: P) -> float: ...

    @abstractmethod
    def problem(
        self,
        profile: P,
        target: Target,
        setting: Plan,
        samples: Collection[Sample],
        evaluator: Evaluator | None,
    ) -> Problem:
        """The search under a setting, with predictors that are fitted to the profile and these samples."""

    @abstractmethod
    def describe(self, result: Result, profile: P, run: Run) -> Result:
        """The result with this space's own figures. It also draws the plan in TensorBoard."""

    def _check_flags(self, offered: tuple[str, ...]) -> None:
        config = self.config
        config.check_search()
        for name, why in self.refused.items():
            if name in self.levers or getattr(config, name, {}) != getattr(Config, name, {}):
                given = f"--levers {name}" if name in LEVERS else f"{flag(name)} {getattr(config, name)}"
                raise InputError(f"{given} {why}")
        if not self.levers or not set(self.levers) <= set(offered):
            raise InputError(
                f"In {config.env}, --levers takes all, or some of {','.join(offered)}, "
                f"not '{','.join(self.levers)}'."
            )
        if not set(self.levers) - set(SETTING_LEVERS) and (config.max_size_mb or config.fewer_params):
            raise InputError("Tokens and resolution make no model smaller. Add depth or bits to --levers.")
        if self.varies_setting and config.on_profile_alone:
            raise InputError(
                "Tokens and resolution are chosen by trial. Give --model and --data, or no --levers."
            )

    def _check_searchers(self) -> None:
        config = self.config
        offered = searchers_for(self.problem_type)
        for name in config.searchers:
            if name not in offered:
                raise InputError(
                    f"In {config.env}, --algo and --compare take {', '.join(offered)}, not {name}."
                )
        if config.hyperparams:
            check_hyperparams(config.hyperparams)
        if policy := self.given_policy:
            restored(policy, source := f"-i {config.trained_agent}")
            if (policy.network in LAYER_NETWORKS) != (config.env == JOINT_ENV):
                raise InputError(f"{source} is not a policy of {config.env}. Check --env.")

    def _profile_source(self) -> Path | None:
        config, agent = self.config, self.config.own_agent
        if not config.profile and agent and config.on_profile_alone:
            return agent if agent.is_dir() else agent.parent
        return config.profile or (config.out if config.out and (config.out / PROFILE).exists() else None)
