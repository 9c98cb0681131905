"""The search space of JointCompress-v0: a width and a precision for each layer, after HAD-MC 2.0."""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import partial

from vitprune import migrations
from vitprune.agents.greedy import greedy_plan
from vitprune.core.config import DEPTH_ENV, Config
from vitprune.core.errors import InputError
from vitprune.core.joint import JointProfile, Trial
from vitprune.core.plan import PRECISIONS, Floats, Plan
from vitprune.core.profile import Sample
from vitprune.core.progress import NO_DEADLINE, SILENT, Deadline, Progress
from vitprune.core.result import OnTarget, Result
from vitprune.core.target import Target
from vitprune.evaluator.evaluator import Evaluator
from vitprune.outputs import figures
from vitprune.predictor.layers import probes
from vitprune.predictor.layers.actions import Choices, LayerActions
from vitprune.predictor.layers.problem import LayerProblem, Reward
from vitprune.predictor.sites.settings import fastest_plan
from vitprune.run import Run
from vitprune.spaces.base import SETTING_LEVERS, SearchSpace
from vitprune.spaces.layer_settings import SettingSearch, trial_error
from vitprune.spaces.layer_tables import measure_tables, under_setting, without_slow_int4
from vitprune.workload import Workload

# Of the time left, so that finetuning gets most of a run.
PROFILE_SHARE, SEARCH_SHARE = 0.1, 0.08
PROFILE_SHARE_ALONE = 0.5
# Past this, finetuning gains more from the time than the trial of another setting does.
MAX_PROFILE_SHARE = 0.25
# Of the profile's time. A site's estimate can be wrong tenfold, and its probe is the quickest.
SITES_SHARE = 0.25
# Of what is left of the profile's time.
GROUPS_SHARE, SETTINGS_SHARE = 0.2, 0.8
# Of the dense accuracy. A trial below this is not worth building as a finalist.
COLLAPSED_SHARE = 0.5


class LayerSpace(SearchSpace[JointProfile]):
    profile_type = JointProfile
    problem_type = LayerProblem
    takes_any_model = True
    refused = dict.fromkeys(
        ("budget", "search_space", "map_from", "sample_epochs"),
        f"needs --env {DEPTH_ENV}, whose predictor counts the sites. Give that, or leave it out.",
    )
    # A busy machine slows large float kernels most, which adds to a speed-up over them.
    aim_margin, trial_margin = 1.1, 1.07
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

    @property
    def search_share(self) -> float:
        return SEARCH_SHARE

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
        deadline = run.deadline.share(PROFILE_SHARE_ALONE if self.config.stop_after else PROFILE_SHARE)
        latest = min(run.deadline.share(1 if self.config.stop_after else MAX_PROFILE_SHARE), run.cutoff)
        sites_seconds, deadline = SITES_SHARE * deadline.seconds_left, min(deadline, run.cutoff)
        profile = self.stored or measure_tables(evaluator, self.config.importance, self.levers)
        profile = self.with_table(profile) if self.table else profile
        if self.stored:
            return profile
        run.open_folder()
        actions = LayerActions(profile, self.levers)

        def probed(profile: JointProfile, title: str, rows: Iterable[Choices], by: Deadline) -> JointProfile:
            for choices in self.progress.track(title, list(rows)):
                if not (by.passed or run.cutoff.passed):
                    profile = self.with_sample(profile, self.evaluate(actions.plan(choices), evaluator))
            return profile

        profile = probed(profile, "Probing each kind of group", probes.kind_probes(actions), NO_DEADLINE)
        for plan in self._whole_plans(profile):
            is_due = "int8" in (plan.precisions or {}).values() or not run.cutoff.passed
            if is_due and not (plan.widths or plan.attention or plan.gelu):
                profile = profile.with_trials(self._tried(plan, evaluator))
        check(profile)
        profile = probed(
            profile, "Probing each site", probes.site_probes(actions), Deadline.after(sites_seconds)
        )
        groups_by = deadline.share(GROUPS_SHARE)
        profile = probed(profile, "Probing each group", probes.group_probes(actions), groups_by)
        if self.varies_setting and self.table:
            self.progress.note(
                "The latency table has costs at one image size, so tokens and resolution stay."
            )
        profile = self.aimed_at(profile, self.aim.target, evaluator, deadline.share(SETTINGS_SHARE), latest)
        for plan in self.progress.track(
            "Trying whole models", self._initial_plans(profile) + self._whole_plans(profile)
        ):
            if not deadline.passed:
                profile = profile.with_trials(self._tried(plan, evaluator))
        return profile

    def aimed_at(
        self,
        profile: JointProfile,
        target: Target,
        evaluator: Evaluator,
        deadline: Deadline,
        latest: Deadline = NO_DEADLINE,
    ) -> JointProfile:
        if self.table or not (self.varies_setting and target.speedup):
            return profile
        aim = replace(target, speedup=self.aim_margin * target.speedup, max_drop=None)
        search = SettingSearch(
            under_setting(profile, Plan(), evaluator.workload),
            self.trial_margin * target.speedup,
            evaluator.workload,
            partial(self._problem, target=aim),
            partial(self._tried, evaluator=evaluator),
            lambda plan: evaluator.sample(plan).logit_error or 0,
        )
        with self.progress.task("Trying settings", 1):
            return search.best("resolution" in self.levers, "tokens" in self.levers, deadline, latest)

    def speedup_ceiling(self, profile: JointProfile, workload: Workload) -> float:
        if self.table or not (self.varies_setting and workload.layout):
            return self.greatest_speedup(profile)

        def greatest(setting: Plan) -> float:
            return self.greatest_speedup(under_setting(profile, setting, workload))

        return greatest(fastest_plan(workload.layout, greatest, set(self.levers) & set(SETTING_LEVERS)))

    def setting(self, profile: JointProfile) -> Plan:
        return profile.setting

    def other_settings(self, profile: JointProfile, target: Target) -> list[Plan]:
        least = self.trial_margin * (target.speedup or math.inf)
        trials = [
            t for t in profile.trials if t.plan.setting != profile.setting and (t.speedup or 0) >= least
        ]
        trials = [each for each in trials if (each.accuracy or 0) >= COLLAPSED_SHARE * profile.accuracy]
        return [each.plan for each in sorted(trials, key=partial(trial_error, profile=profile))]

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

        if setting != profile.setting:
            profile = under_setting(profile, setting, evaluator.workload)
        refitted = profile.with_trials(*(self._trial(each, evaluator) for each in samples))
        return replace(self._problem(refitted, target), learn_channels=learn_channels)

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

    def _tried(self, plan: Plan, evaluator: Evaluator) -> Trial:
        return self._trial(self.evaluate(plan, evaluator), evaluator)

    def _problem(self, profile: JointProfile, target: Target) -> LayerProblem:
        is_for_speed = not (target.max_size_mb or self.config.own_agent) and self._reward == Reward()
        return LayerProblem.of(
            without_slow_int4(profile) if is_for_speed else profile, target, self.levers, self._reward
        )

    def _initial_plans(self, profile: JointProfile) -> list[Plan]:
        """Depth alone and width alone, toward the target, to fit the predictor where it is used."""
        target = replace(self.aim.target, max_drop=None)
        if target == Target() or not {"depth", "width"} <= set(self.levers):
            return []
        problem = self._problem(profile, target)
        alone = (problem.actions.restricted([lever, "bits"]) for lever in ("depth", "width"))
        return [greedy_plan(replace(problem, actions=each)) for each in alone]
