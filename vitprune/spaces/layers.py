"""The search space of JointCompress-v0: a width and a precision for each layer, after HAD-MC 2.0."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

import numpy as np

from vitprune import migrations
from vitprune.agents.greedy import Greedy
from vitprune.core.config import DEPTH_ENV, Config
from vitprune.core.errors import InputError
from vitprune.core.joint import JointProfile, Trial
from vitprune.core.plan import PRECISIONS, Floats, Plan
from vitprune.core.profile import Sample
from vitprune.core.progress import SILENT, Deadline, Progress
from vitprune.core.result import OnTarget, Result
from vitprune.core.target import Target
from vitprune.evaluator.evaluator import Evaluator
from vitprune.outputs import figures
from vitprune.predictor.layers import probes
from vitprune.predictor.layers.actions import LayerActions
from vitprune.predictor.layers.problem import LayerProblem, Reward
from vitprune.predictor.sites.settings import Schedule, image_sizes, merging
from vitprune.run import Run
from vitprune.spaces.base import SearchSpace
from vitprune.spaces.layer_tables import measure_tables, under_setting
from vitprune.workload import Workload

# Of the time left: the profile's share, and within it those of the single groups and of the settings.
PROFILE_SHARE, GROUPS_SHARE, SETTINGS_SHARE = 0.35, 0.3, 0.6
# The share of the speed-up, on a log scale, that each image size on trial gives.
RESOLUTION_SHARES = (0.2, 0.4)
MERGE_STEP = 0.25
# About how the error grows with the speed-up. It makes trials that missed their aim comparable.
ERROR_ELASTICITY = 2


@dataclass(frozen=True, order=True)
class SettingTrial:
    """A setting's profile, ordered by the speed-up that its fastest plan lacks and then by its error."""

    shortfall: float
    error: float
    profile: JointProfile = field(compare=False)


class LayerSpace(SearchSpace[JointProfile]):
    profile_type = JointProfile
    problem_type = LayerProblem
    takes_any_model = True
    refused = dict.fromkeys(
        ("budget", "search_space", "map_from", "sample_epochs"),
        f"needs --env {DEPTH_ENV}, whose predictor counts the sites. Give that, or leave it out.",
    )
    # A busy machine slows large float kernels most, and was seen to add a tenth to a speed-up.
    aim_margin, trial_margin = 1.14, 1.1
    times_every_plan = True

    def __init__(self, config: Config, progress: Progress = SILENT) -> None:
        super().__init__(config, progress)
        self._reward = Reward.of(config.env_kwargs)
        if config.relative_to == "best":
            # The best baseline has the same kernels, and slows down alike.
            self.aim_margin, self.trial_margin = 1.06, 1.04
        if config.stop_after == "search" and config.target.wants_fastest:
            raise InputError("--max-drop alone is judged on finetuned models. Leave out --stop-after.")
        if self.table and not self.table.layers:
            raise self.table_error(f"is of {DEPTH_ENV}")

    def check_workload(self, workload: Workload) -> None:
        if (task := workload.card.task) != "classify" and "decore" in (
            self.config.importance,
            *self.searchers,
        ):
            raise InputError(f"decore is rewarded for right classes, which --task {task} has none of.")
        super().check_workload(workload)

    def profile_terms(self, profile: JointProfile, workload: Workload) -> dict[str, tuple[object, object]]:
        # A profile serves fewer levers than it was measured for, but not without those of its setting.
        covers = set(self.levers) <= set(profile.levers) and (
            self.varies_setting or profile.setting == Plan()
        )
        return {
            "input shapes": (profile.input_shape, workload.card.input_shape),
            "criteria in --importance": (profile.importance, self.config.importance),
            "--levers": (",".join(self.levers if covers else profile.levers), ",".join(self.levers)),
        }

    def check_table(self, workload: Workload, has_same_structure: bool) -> None:
        if not has_same_structure or self._timings.input_shape != workload.card.input_shape:
            raise self.table_error(f"is of another model, image size or task ({self._timings.model})")

    def measure_table(self, evaluator: Evaluator) -> dict[str, object]:
        profile = measure_tables(evaluator, self.config.importance, self.levers)
        timed = self._whole_plans(profile)
        trials = [
            Trial(plan, self.speedup(plan, evaluator)) for plan in self.progress.track("Timing models", timed)
        ]
        groups = tuple(replace(each, errors=(0,) * len(each.errors)) for each in profile.groups)
        layers = tuple(replace(each, errors=dict.fromkeys(each.errors, 0)) for each in profile.layers)
        return {"layers": replace(profile, accuracy=0, groups=groups, layers=layers, trials=tuple(trials))}

    def with_table(self, profile: JointProfile) -> JointProfile:
        timings = self._timings
        assert self.table
        if [each.name for each in profile.layers] != [each.name for each in timings.layers]:
            raise self.table_error(f"is of another model ({timings.model})")
        if profile.setting != Plan() or not {"depth", "width", "bits"} & set(self.levers) <= set(
            timings.levers
        ):
            raise self.table_error(
                f"has costs only for --levers {','.join(timings.levers)}, at one image size"
            )
        layers = tuple(
            replace(
                own,
                costs=timed.costs,
                errors={key: own.errors[key] for key in own.errors if key in timed.errors},
            )
            for own, timed in zip(profile.layers, timings.layers, strict=True)
        )
        return replace(
            profile,
            deployment=timings.deployment,
            timed_on=self.table.machine,
            latency_ms=timings.latency_ms,
            between_ms=timings.between_ms,
            layers=layers,
            trials=(
                *(replace(each, speedup=None) for each in profile.trials if each.accuracy is not None),
                *timings.trials,
            ),
        )

    def forecast(self, plan: Plan) -> OnTarget:
        problem = LayerProblem.of(self._timings, Target())
        row = problem.encode(plan)
        assert self.table
        if plan.in_float.setting != Plan() or ((problem.actions.legal(row) - row) % len(PRECISIONS)).any():
            raise self.table_error(f"has no costs for the plan ({plan})")
        speedup = float(problem.predict(row).speedup)
        return OnTarget(
            self.table.machine, self.table.deployment, speedup, self._timings.latency_ms / speedup
        )

    def measure_profile(
        self, evaluator: Evaluator, run: Run, check: Callable[[JointProfile], None]
    ) -> JointProfile:
        profile = self.stored or measure_tables(evaluator, self.config.importance, self.levers)
        profile = self.with_table(profile) if self.table else profile
        if self.stored:
            return profile
        run.open_folder()
        actions, deadline = LayerActions(profile, self.levers), run.deadline.share(PROFILE_SHARE)
        for choices in self.progress.track("Probing each kind of group", list(probes.kind_probes(actions))):
            profile = self.with_sample(profile, self.evaluate(actions.plan(choices), evaluator))
        for plan in self._whole_plans(profile):
            if not (plan.widths or plan.attention or plan.gelu):
                profile = profile.with_trials(self._trial(self.evaluate(plan, evaluator), evaluator))
        check(profile)
        probed_by = deadline.share(GROUPS_SHARE)
        for choices in self.progress.track("Probing each group", list(probes.group_probes(actions))):
            if not probed_by.passed:
                profile = self.with_sample(profile, self.evaluate(actions.plan(choices), evaluator))
        if self.varies_setting and self.table:
            self.progress.note(
                "The latency table has costs at one image size, so tokens and resolution stay."
            )
        elif self.varies_setting and self.aim.target.speedup:
            profile = self._best_setting(profile, evaluator, deadline.share(SETTINGS_SHARE))
        for plan in self.progress.track("Trying whole models", self._whole_plans(profile)):
            if deadline.passed and (plan.widths or plan.attention or plan.gelu):
                break
            profile = profile.with_trials(self._trial(self.evaluate(plan, evaluator), evaluator))
        return profile

    def with_sample(self, profile: JointProfile, sample: Sample) -> JointProfile:
        return profile.with_trials(
            Trial(sample.plan, accuracy=sample.accuracy, logit_error=sample.logit_error)
        )

    def dense_latency_ms(self, profile: JointProfile | None = None) -> float:
        return (profile or self._timings).latency_ms

    def check_limits(self, profile: JointProfile) -> None:
        LayerProblem.of(profile, self.aim.target, self.levers).check_reachable()

    def greatest_speedup(self, profile: JointProfile) -> float:
        return LayerProblem.of(profile, Target(), self.levers).greatest_speedup

    def evaluate(self, plan: Plan, evaluator: Evaluator) -> Sample:
        if (old := migrations.recall_trial(evaluator.journal, plan)) and old.accuracy is not None:
            return Sample(plan, old.accuracy, origin="search", logit_error=old.logit_error)
        return evaluator.sample(plan)

    def measure(self, plan: Plan, evaluator: Evaluator) -> Trial:
        old = migrations.recall_trial(evaluator.journal, plan)
        return old if old and old.speedup else super().measure(plan, evaluator)

    def problem(
        self,
        profile: JointProfile,
        target: Target,
        setting: Plan,
        samples: Collection[Sample],
        evaluator: Evaluator | None,
    ) -> LayerProblem:
        if evaluator is None:
            return LayerProblem.of(profile, target, self.levers, self._reward)

        def learn_channels() -> list[Floats]:
            return [
                evaluator.channels.scores("decore")[each.name].double().numpy() for each in profile.groups
            ]

        refitted = profile.with_trials(*(self._trial(each, evaluator) for each in samples))
        return replace(
            LayerProblem.of(refitted, target, self.levers, self._reward), learn_channels=learn_channels
        )

    def describe(self, result: Result, profile: JointProfile, run: Run) -> Result:
        if result.plan is not None:
            run.log.picture("plan/chosen", figures.layer_picture(result.plan, profile))
        return result

    @property
    def _timings(self) -> JointProfile:
        assert self.table and self.table.layers
        return self.table.layers

    def _whole_plans(self, profile: JointProfile) -> list[Plan]:
        actions = LayerActions(profile, self.levers)
        return list(dict.fromkeys(map(actions.plan, probes.whole_probes(actions, self.config.seed))))

    def _trial(self, sample: Sample, evaluator: Evaluator) -> Trial:
        trial = replace(
            self.measure(sample.plan, evaluator), accuracy=sample.accuracy, logit_error=sample.logit_error
        )
        # A table's own prediction is no evidence.
        return replace(trial, speedup=None) if self.table else trial

    def _best_setting(self, profile: JointProfile, evaluator: Evaluator, deadline: Deadline) -> JointProfile:
        """Each setting gets greedy search's plan for the rest of the target, which is really evaluated."""
        target, layout = replace(self.aim.target, max_drop=None), evaluator.workload.layout
        wanted = target.speedup
        assert layout and wanted
        smaller = image_sizes(layout) if "resolution" in self.levers else []
        ideals = [(layout.image_size or 0) / wanted ** (share / 2) for share in RESOLUTION_SHARES]
        sizes = [smaller[int(np.abs(np.subtract(smaller, each)).argmin())] for each in ideals if smaller]
        merges = "tokens" in self.levers
        # The alternate schedule spares the last two blocks.
        schedule: Schedule = "alternate" if layout.depth > 2 else "even"
        tried: dict[tuple[int | None, float], SettingTrial] = {}

        def attempt(size: int | None, strength: float) -> None:
            if (size, strength) in tried or (strength and not merges):
                return
            setting = merging(layout, size, "ward", schedule, strength)
            own = under_setting(profile, setting, evaluator.workload)
            plan = Greedy("greedy").propose(LayerProblem.of(own, target, self.levers))[0]
            sample = self.evaluate(plan, evaluator)
            trial = self._trial(sample, evaluator)
            assert trial.speedup
            own = own.with_trials(trial)
            tried[size, strength] = SettingTrial(
                shortfall=max(self.trial_margin * wanted - self.greatest_speedup(own), 0),
                error=sample.error * (wanted / trial.speedup) ** ERROR_ELASTICITY,
                profile=own,
            )

        first = [(None, 0.0), *((each, 0.0) for each in sizes), (None, 2 * MERGE_STEP)]
        for size, strength in self.progress.track("Trying settings", first):
            if not (tried and deadline.passed):
                attempt(size, strength)
        size, strength = min(tried, key=tried.__getitem__)
        if not deadline.passed:
            attempt(size, strength + MERGE_STEP)
        # Where the other levers cannot give the rest, the setting has to.
        strongest = [(smaller[-1] if smaller else None, each) for each in (2 * MERGE_STEP, 3 * MERGE_STEP, 1)]
        for size, strength in [*((each, 0.0) for each in smaller), *strongest]:
            if min(tried.values()).shortfall:
                attempt(size, strength)
        return min(tried.values()).profile
