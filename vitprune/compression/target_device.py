"""The device of a `--latency-table`, which a run aims at from another machine."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from vitprune.compression.model_timing import CHECK_PLANS, with_checked_timings
from vitprune.core.config import AUTO, SETTING_LEVERS, Config
from vitprune.core.errors import InputError
from vitprune.core.flags import flag
from vitprune.core.plan import Plan
from vitprune.core.profile import Profile
from vitprune.core.progress import Progress
from vitprune.core.result import OnTarget
from vitprune.predictor.problem import Problem
from vitprune.pruning.levers import LEVERS
from vitprune.pruning.sizes import structure
from vitprune.store.profiles import read_latency_table
from vitprune.workload import Workload


class TargetDevice:
    """Predicts speeds on another machine from its latency table.

    Attributes:
        times: The table's profile, which has timings alone.
    """

    def __init__(self, path: Path, env: str) -> None:
        self._path, self.table = path, read_latency_table(path)
        self.times = self.table.profile
        if self.times.env != env:
            raise self._error(f"is of {self.times.env}")
        # A bundle's script has no latency model to check.
        if self.times.check_error_percent is None and len(self.times.timings) > CHECK_PLANS:
            self.times = with_checked_timings(replace(self.times, timings=()), self.times.timings)

    def usable_levers(
        self, workload: Workload, levers: Collection[str], progress: Progress
    ) -> tuple[str, ...]:
        """Returns the levers that the table has times for. One that is of another model is an error."""
        times, layout = self.times, workload.layout
        # The size is left out, since it changes with the number of classes.
        same_blocks = (
            not (times.layout and layout)
            or replace(layout, size_bytes=times.layout.size_bytes) == times.layout
        )
        same_size = times.input_shape[-2:] in ((), workload.card.input_shape[-2:])
        if not (same_blocks and same_size and self.table.structure == structure(workload.dense)):
            raise self._error(f"is of another model, image size or task ({times.model})")
        lacking = [name for name in levers if name not in times.levers]
        if set(lacking) - set(SETTING_LEVERS) or len(lacking) == len(levers):
            raise self._error(f"has costs only for --levers {','.join(times.levers)}")
        if lacking:
            progress.note(
                f"The latency table has no costs for {' and '.join(lacking)}, so the run does without."
            )
        return tuple(name for name in levers if name not in lacking)

    def retimed(self, profile: Profile) -> Profile:
        """Returns a profile with the table's times in place of its own."""
        times, layers = self.times, self.times.layers
        own_parts, timed_parts = (each.layout and each.layout.blocks[-1].width for each in (profile, times))
        is_same = len(profile.groups) == len(times.groups) and own_parts == timed_parts
        if not profile.has_sites:
            is_same = [each.name for each in profile.layers] == [each.name for each in layers]
            layers = tuple(
                replace(
                    own,
                    rows=timed.rows,
                    costs=timed.costs,
                    errors={key: own.errors[key] for key in own.errors if key in timed.errors},
                )
                for own, timed in zip(profile.layers, layers, strict=False)
            )
        if not is_same or (profile.setting != Plan() and not set(SETTING_LEVERS) & set(times.levers)):
            raise self._error(f"is of another model or image size ({times.model})")
        # A table of sites may know the layers under other names than the profile does.
        named = zip(times.groups if profile.has_sites else profile.groups, profile.groups, strict=True)
        taken = (
            "deployment",
            "latency_ms",
            "between_ms",
            "timings",
            "check_error_percent",
            "image_size",
            "layout",
        )
        return replace(
            profile,
            groups=tuple(replace(timed, errors=own.errors) for timed, own in named),
            layers=layers,
            levers=times.levers if profile.has_sites else profile.levers,
            timed_on=self.table.machine,
            **{name: getattr(times, name) for name in taken},
        )

    def speedup(self, plan: Plan) -> float:
        """Returns a plan's predicted speed-up. A plan that the table lacks a cost of is an error."""
        times = self.times
        kernels = {each.name: each.errors for each in times.layers}
        if (
            any(lever.is_used_by(plan) and name not in times.levers for name, lever in LEVERS.items())
            or not all(each in kernels.get(name, ()) for name, each in (plan.precisions or {}).items())
            or not plan.low_precisions <= {each for own in kernels.values() for each in own}
        ):
            raise self._error(f"has no costs for the plan ({plan})")
        if plan.attention or plan.gelu or plan.merge:
            plan.check_fits(times.layout.depth if times.layout else times.depth)
        model = Problem.of(replace(times, setting=plan.in_float.setting)).latency_model
        # The target's own timing of the same shapes and precisions knows better than the model does.
        alike = (
            each.speedup / model.speedup(each.plan)
            for each in times.timings
            if (each.plan.in_float, each.plan.low_precisions) == (plan.in_float, plan.low_precisions)
        )
        return next(alike, 1.0) * model.speedup(plan)

    def forecast(self, plan: Plan, found_by: str, best_baseline: str | None) -> OnTarget:
        """Returns the speed on the target of a plan's model, or of the baseline that `found_by` names."""
        conversions, times = self.table.conversions, self.times
        speedup = conversions.get(found_by) or self.speedup(plan)
        return OnTarget(
            self.table.machine,
            times.deployment,
            speedup,
            times.latency_ms / speedup,
            times.check_error_percent,
            speedup / conversions[best_baseline] if best_baseline else None,
        )

    def _error(self, fault: str) -> InputError:
        return InputError(
            f"--latency-table {self._path} {fault}. "
            "Run vitprune latency with this run's model flags, --env, --runtime and --levers. "
            "For optimize, give it --bundle, or --env JointCompress-v0 --levers all."
        )


def on_table_runtime(config: Config) -> Config:
    """Returns the settings with a latency table's runtime, batch size and dtype, if baselines need those."""
    if not (config.latency_table and config.measures_baselines):
        return config
    there = read_latency_table(config.latency_table).profile.deployment
    taken = {"runtime": there.runtime, "batch_size": there.batch_size, "dtype": there.dtype}
    usual = Config.of({"optimize": config.optimize, "runtime": AUTO})
    for name, its in taken.items():
        if getattr(config, name) not in (its, getattr(usual, name)):
            raise InputError(
                f"--latency-table {config.latency_table} has the baselines of {there}. "
                f"Leave out {flag(name)} {getattr(config, name)}."
            )
    return replace(config, runtime=there.runtime, batch_size=there.batch_size, dtype=there.dtype)
