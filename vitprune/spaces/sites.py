"""The search space of ViTPrune-v0: sites, with tokens, resolution and bits as choices around them."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

from vitprune.agents.loop import Screening
from vitprune.core.config import JOINT_ENV, Config
from vitprune.core.errors import InputError
from vitprune.core.plan import Floats, Plan, Precision
from vitprune.core.profile import LatencyTable, Layout, Profile, Sample
from vitprune.core.progress import SILENT, Progress
from vitprune.core.result import OnTarget, Result
from vitprune.core.target import Target
from vitprune.envs.bundled import open_profile
from vitprune.evaluator.evaluator import Evaluator
from vitprune.outputs import figures
from vitprune.outputs.run_folder import PROFILE
from vitprune.predictor.sites.costs import PlanCosts, lever_shares, plan_speedup
from vitprune.predictor.sites.error_curve import dense_sample
from vitprune.predictor.sites.fit import build_problem, map_surface
from vitprune.predictor.sites.lattice import LatticeProblem, learn_ranking
from vitprune.predictor.sites.problem import SiteProblem
from vitprune.predictor.sites.reach import check_reachable
from vitprune.predictor.sites.settings import fastest_plan
from vitprune.predictor.sites.validation import held_out_fit, lies_outside
from vitprune.pruning.trainer import TrainOptions
from vitprune.run import Run
from vitprune.spaces.base import SearchSpace
from vitprune.spaces.grid import Grid
from vitprune.spaces.site_latency import measure_table
from vitprune.spaces.site_samples import (
    borrowed_samples,
    reuse_samples,
    sample_plans,
    start_profile,
    train_walks,
)
from vitprune.workload import Workload

INT8 = Plan(linear_precision="int8")
MIN_INT8_SPEEDUP, MAX_INT8_DROP_POINTS = 1.03, 5


class SiteSpace(SearchSpace[Profile]):
    """Plans are searched and scored in float. With bits, int8 enters their costs, and is added afterwards."""

    profile_type = Profile
    problem_type = SiteProblem
    takes_any_model = False
    precisions = ("int8",)
    refused = dict.fromkeys(
        ("width", "fewer_params", "importance", "env_kwargs"),
        f"needs --env {JOINT_ENV}, whose actions choose each layer's width. Give that, or leave it out.",
    )
    aim_margin, trial_margin = 1.03, 1.02
    times_every_plan = False

    def __init__(self, config: Config, progress: Progress = SILENT) -> None:
        super().__init__(config, progress)
        if "depth" not in self.levers and (config.budget is not None or config.on_profile_alone):
            raise InputError("--budget, and a search without a model, remove layers. Add depth to --levers.")
        if self.table and not self.table.latency:
            raise self.table_error(f"is of {JOINT_ENV}")
        self._samples: list[Sample] = []
        self._rankings: dict[Plan, Floats] = {}

    @property
    def searchers(self) -> tuple[str, ...]:
        return self.config.searchers if "depth" in self.levers else ()

    def profile_terms(self, profile: Profile, workload: Workload) -> dict[str, tuple[object, object]]:
        assert workload.layout
        return {"image sizes": (_outline(profile.layout), _outline(workload.layout))}

    def check_table(self, workload: Workload, has_same_structure: bool) -> None:
        assert workload.layout
        self._table_for(workload.layout, has_same_structure)

    def measure_table(self, evaluator: Evaluator) -> dict[str, object]:
        latency = measure_table(evaluator, dict.fromkeys(self._precisions, self.varies_setting))
        return {"layout": evaluator.workload.layout, "latency": latency}

    def with_table(self, profile: Profile) -> Profile:
        assert self.table
        latency = self._table_for(profile.layout)
        return replace(
            profile, latency=latency, deployment=self.table.deployment, timed_on=self.table.machine
        )

    def forecast(self, plan: Plan) -> OnTarget:
        table = self.table
        assert table and table.layout and table.latency
        if plan.is_joint or not table.latency.covers(
            plan.linear_precision, bool(plan.image_size or plan.merge)
        ):
            raise self.table_error(f"has no costs for the plan ({plan})")
        costs, mask = PlanCosts(table.layout, table.latency, plan.setting), plan.mask(table.layout.depth)
        predictions = float(costs.speedup(mask)), float(costs.latency_ms(mask))
        return OnTarget(table.machine, table.deployment, *predictions, table.latency.check_error_percent)

    def measure_profile(self, evaluator: Evaluator, run: Run) -> Profile:
        config = self.config
        profile = self._timed_profile(evaluator)
        if config.stop_after != "profile" and not config.optimize:
            self.check_reachable(profile)
        save = partial(run.write, PROFILE)
        save(profile)
        if not config.profile:
            profile = sample_plans(profile, evaluator, save)
        if config.sample_epochs:
            self.progress.note("MAP alone, which map and the lattice use, predicts the finetuned accuracy.")
            profile = train_walks(
                profile, evaluator, TrainOptions(config.sample_epochs, seed=config.seed), save
            )
        return profile

    def dense_latency_ms(self, profile: Profile | None = None) -> float:
        timed = profile or self.table
        assert timed and timed.layout and timed.latency
        return PlanCosts(timed.layout, timed.latency).dense_latency_ms

    def check_limits(self, profile: Profile) -> None:
        if "bits" in self.config.levers and not profile.latency.covers("int8"):
            raise InputError(
                f"{self.source} has no costs in int8. Give --model and --data, or leave out bits."
            )
        costs = PlanCosts(profile.layout, profile.latency, self._fastest(profile).setting)
        check_reachable(costs, self.aim.target, self.greatest_speedup(profile), ",".join(self.levers))

    def greatest_speedup(self, profile: Profile) -> float:
        return plan_speedup(profile.layout, profile.latency, self._fastest(profile))

    def screening(self, evaluator: Evaluator) -> Screening:
        return Screening(evaluator.screen, evaluator.image_passes)

    def deployed(self, plan: Plan, profile: Profile) -> Plan:
        return replace(plan, linear_precision=self._precision(profile))

    def grid(self, profile: Profile, target: Target, evaluator: Evaluator) -> Grid | None:
        if self.searchers and not (self.varies_setting and target.speedup):
            return None

        def measure(plan: Plan) -> float:
            return self.speedup(self.deployed(plan, profile), evaluator)

        problem = build_problem(profile, target, Plan(), precision := self._precision(profile))
        return Grid(profile, problem, precision, self.levers, evaluator, measure)

    def problem(
        self,
        profile: Profile,
        target: Target,
        setting: Plan,
        samples: Collection[Sample],
        evaluator: Evaluator | None,
    ) -> SiteProblem:
        samples = [evaluator.sample(setting), *samples] if evaluator and setting != Plan() else samples
        problem = build_problem(profile.with_samples(samples), target, setting, self._precision(profile))
        if evaluator:
            problem = replace(problem, learn_scores=partial(evaluator.site_scores, seed=self.config.seed))
        if self.config.search_space != "lattice":
            return problem
        if setting not in self._rankings:
            self._rankings[setting] = learn_ranking(problem)
        return LatticeProblem.of(problem, self._rankings[setting])

    def record_samples(self, profile: Profile, samples: Collection[Sample], run: Run) -> None:
        self._samples += samples
        run.write(PROFILE, profile.with_samples(self._samples))

    def describe(self, result: Result, profile: Profile, run: Run) -> Result:
        walked = [sample for sample in profile.samples if sample.origin == "walk"]
        run.log.picture("map/surface", figures.map_surface(map_surface(profile), walked))
        if (plan := result.plan) is None or not result.searchers:
            return result
        run.log.picture("plan/chosen", figures.plan_picture(plan, profile.layout.depth))
        if lies_outside(profile, plan):
            self.progress.note(
                f"No sample in the profile removes as many layers of both kinds as the plan ({plan}), "
                "so its predicted accuracy is an extrapolation. Measured figures are not affected."
            )
        shares = lever_shares(profile.layout, profile.latency, plan) if result.verified_file else None
        return replace(
            result, predictor=held_out_fit(profile.with_samples(self._samples)), lever_shares=shares
        )

    @property
    def _precisions(self) -> tuple[Precision | None, ...]:
        return (None, "int8") if "bits" in self.levers else (None,)

    def _precision(self, profile: Profile) -> Precision | None:
        """int8 if it is a lever, helps with speed or size, and loses little accuracy."""
        if "bits" not in self.levers or not profile.latency.covers("int8"):
            return None
        in_float, in_int8 = (plan_speedup(profile.layout, profile.latency, each) for each in (Plan(), INT8))
        drops = (
            dense_sample(profile.samples).accuracy - each.accuracy
            for each in profile.samples
            if each.plan == INT8
        )
        is_useful = in_int8 >= MIN_INT8_SPEEDUP * in_float or self.config.max_size_mb
        return "int8" if is_useful and next(drops, 0) <= MAX_INT8_DROP_POINTS else None

    def _fastest(self, profile: Profile) -> Plan:
        precision = self._precision(profile)

        def predict(plan: Plan) -> float:
            return plan_speedup(profile.layout, profile.latency, replace(plan, linear_precision=precision))

        return replace(fastest_plan(profile.layout, predict, self.levers), linear_precision=precision)

    def _timed_profile(self, evaluator: Evaluator) -> Profile:
        """The stored profile or a new one, with all the costs that this run needs."""
        profile = self.stored or start_profile(evaluator)
        if self.config.map_from and not self.stored:
            other = open_profile(self.config.map_from, Profile)
            profile = replace(
                profile, borrowed=borrowed_samples(other, profile.layout.depth, self.config.map_from)
            )
        profile = reuse_samples(self.with_table(profile) if self.table else profile, evaluator)
        if "bits" in self.levers:
            profile = profile.with_samples([evaluator.sample(Plan(), "walk"), evaluator.sample(INT8, "site")])
        # Settings are timed only at the precision that the search will use, which is most often the last.
        wanted = dict.fromkeys(self._precisions, False) | {self._precisions[-1]: self.varies_setting}
        for _ in range(2):
            if not all(profile.latency.covers(*each) for each in wanted.items()):
                profile = replace(profile, latency=measure_table(evaluator, wanted))
            wanted = dict.fromkeys(wanted, False) | {self._precision(profile): self.varies_setting}
        if "bits" in self.levers and not self._precision(profile):
            self.progress.note(
                "int8 was measured to be no faster, or to lose too much, so the model stays in float."
            )
        return profile

    def _table_for(self, layout: Layout, has_same_structure: bool = True) -> LatencyTable:
        table = self.table
        assert table and table.layout and table.latency
        # The size is left out, since it changes with the number of classes.
        if not has_same_structure or replace(layout, size_bytes=1) != replace(table.layout, size_bytes=1):
            outlines = f"{table.model}: {_outline(table.layout)}; here: {_outline(layout)}"
            raise self.table_error(f"is of another model, image size or task ({outlines})")
        if not table.latency.covers(None, self.varies_setting):
            raise self.table_error("has no costs for tokens and resolution")
        if "bits" in self.levers and not table.latency.covers("int8"):
            raise self.table_error("has no costs in int8")
        return table.latency


def _outline(layout: Layout) -> str:
    return f"{layout.depth} blocks, width {layout.blocks[0].width}, {layout.blocks[0].tokens} tokens"
