"""The search space of JointCompress-v0: a width and a precision for each layer, after HAD-MC 2.0."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from itertools import takewhile

from vitprune import migrations
from vitprune.agents.greedy import greedy_plan
from vitprune.core.config import DEPTH_ENV, Config
from vitprune.core.errors import InputError
from vitprune.core.joint import JointProfile, Trial
from vitprune.core.plan import PRECISIONS, Floats, Plan
from vitprune.core.profile import Layout, Sample
from vitprune.core.progress import SILENT, Progress
from vitprune.core.result import OnTarget, Result
from vitprune.core.target import Target
from vitprune.evaluator.evaluator import Evaluator
from vitprune.outputs import figures
from vitprune.predictor.layers import probes
from vitprune.predictor.layers.actions import LayerActions
from vitprune.predictor.layers.problem import LayerProblem, Reward
from vitprune.predictor.sites.settings import fastest_plan
from vitprune.run import Run
from vitprune.spaces.base import SearchSpace
from vitprune.spaces.layer_merges import MergeSearch
from vitprune.spaces.layer_tables import measure_tables, under_setting, without_slow_int4
from vitprune.workload import Workload

# Building and timing a model takes about as long as this many probes.
PROBES_PER_TIMING = 10
# With fewer patches, a merge's own operators take about as long as the tokens that it saves.
MIN_MERGED_PATCHES = 40
# Each image size on trial has at most this share of the last one's side.
SIZE_RATIO = 0.88
# A CNN's side is counted in this many parts, as a ViT's is in patches, and keeps at least so many of them.
CNN_PARTS, MIN_CNN_PARTS = 14, 3


class LayerSpace(SearchSpace[JointProfile]):
    profile_type = JointProfile
    problem_type = LayerProblem
    takes_any_model = True
    refused = dict.fromkeys(
        ("budget", "search_space", "map_from", "sample_epochs"),
        f"needs --env {DEPTH_ENV}, whose predictor counts the sites. Give that, or leave it out.",
    )
    aim_margin, trial_margin = 1.055, 1.03
    times_every_plan = True

    def __init__(self, config: Config, progress: Progress = SILENT) -> None:
        super().__init__(config, progress)
        self._reward = Reward.of(config.env_kwargs)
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

    def image_sizes(self, workload: Workload) -> list[int]:
        if self.config.profile and self.stored:
            return list(filter(None, [self.stored.base.image_size]))
        if "resolution" not in self.levers or self.table:
            return []
        sizes, layout = [min(workload.card.input_shape[1:])], workload.layout
        step = layout.patch_size if layout else max(sizes[0] // CNN_PARTS, 1)
        least = step * (2 if layout else MIN_CNN_PARTS)
        while (smaller := int(SIZE_RATIO * sizes[-1] / step) * step) >= least:
            sizes.append(smaller)
        return list(takewhile(workload.takes_size, sizes[1:]))

    def measure_profile(self, evaluator: Evaluator, run: Run) -> JointProfile:
        """Estimates each cut's error from gradients, and corrects that by the probes of the budget."""
        stored = self.stored if self.stored and self.stored.base.image_size == evaluator.base_size else None
        if stored and not self.config.profile and any(each.plan.merge for each in stored.trials):
            # A resumed run must choose its merges from the same trials as before. The journal has those.
            stored = None
        profile = stored or measure_tables(evaluator, self.config.importance, self.levers)
        profile = self.with_table(profile) if self.table else profile
        if stored:
            return profile
        run.open_folder()
        if self.varies_setting and self.table:
            self.progress.note(
                "The latency table has costs at one image size, so tokens and resolution stay."
            )
        actions, count = LayerActions(profile, self.levers), evaluator.budget.probes
        single = [*probes.site_probes(actions), *probes.group_probes(actions)]
        for choices in self.progress.track("Probing cuts", [*probes.kind_probes(actions), *single[:count]]):
            sample = self.evaluate(actions.plan(choices), evaluator)
            profile = profile.with_trials(
                Trial(sample.plan, accuracy=sample.accuracy, logit_error=sample.logit_error)
            )
        whole = self._whole_plans(profile)
        uncut = [plan for plan in whole if plan.in_float == profile.base]
        for plan in self.progress.track("Timing each precision", uncut):
            profile = profile.with_trials(self._tried(plan, evaluator))
        if timings := max(count - len(single), 0) // PROBES_PER_TIMING:
            cut = [*self._initial_plans(profile), *(plan for plan in whole if plan not in uncut)]
            for plan in self.progress.track("Timing cut models", cut[:timings]):
                profile = profile.with_trials(self._tried(plan, evaluator))
        return profile

    def aimed_at(self, profile: JointProfile, target: Target, evaluator: Evaluator) -> JointProfile:
        layout = self._layout_to_merge(profile, evaluator)
        if not (layout and target.speedup):
            return profile
        under = partial(under_setting, workload=evaluator.workload)
        search = MergeSearch(
            under(profile, profile.base),
            layout,
            self.trial_margin * target.speedup,
            under,
            partial(
                self._problem, target=replace(target, speedup=self.aim_margin * target.speedup, max_drop=None)
            ),
            partial(self._tried, evaluator=evaluator),
            lambda plan: evaluator.sample(plan).logit_error or 0,
        )
        with self.progress.task("Trying merges", 1):
            return search.best()

    def speedup_ceiling(self, profile: JointProfile, evaluator: Evaluator) -> float:
        if not (layout := self._layout_to_merge(profile, evaluator)):
            return self.greatest_speedup(profile)

        def greatest(merges: Plan) -> float:
            setting = replace(merges, image_size=profile.base.image_size)
            return self.greatest_speedup(under_setting(profile, setting, evaluator.workload))

        return greatest(fastest_plan(layout, greatest, ["tokens"]))

    def _layout_to_merge(self, profile: JointProfile, evaluator: Evaluator) -> Layout | None:
        """Returns the profiled model's layout, if merging its tokens is worth a trial."""
        layout = evaluator.teacher.worker.base.layout
        if (
            not layout
            or "tokens" not in self.levers
            or self.table
            or profile.setting.image_size != evaluator.base_size
        ):
            return None
        has_other_cuts = {"depth", "width"} & set(self.levers)
        return None if has_other_cuts and layout.patches() < MIN_MERGED_PATCHES else layout

    def setting(self, profile: JointProfile) -> Plan:
        return profile.setting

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
