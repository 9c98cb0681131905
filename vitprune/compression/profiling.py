"""The profile of a run: the measurements that the predictors are fitted to."""

from dataclasses import replace
from functools import partial

from vitprune.agents.greedy import greedy_plan
from vitprune.compression.layer_tables import measure_tables
from vitprune.compression.merges import fastest_setting
from vitprune.compression.model_timing import time_plans, timing_probes, with_checked_timings
from vitprune.compression.site_samples import borrowed_samples, reuse_samples, sample_sites, train_walks
from vitprune.compression.space import SearchSpace
from vitprune.core.config import Config
from vitprune.core.plan import Plan
from vitprune.core.profile import Profile
from vitprune.core.target import Target
from vitprune.evaluator.evaluator import Evaluator
from vitprune.predictor import probes
from vitprune.predictor.units import Layers
from vitprune.pruning.trainer import TrainOptions
from vitprune.run import Run
from vitprune.store.bundled import open_profile
from vitprune.store.run_folder import PROFILE

# Building and timing a model takes about as long as this many probes.
PROBES_PER_TIMING = 10


def measure_profile(space: SearchSpace, evaluator: Evaluator | None, run: Run) -> Profile:
    """Returns the profile of the model that cuts are made from.

    Without an evaluator, it is the stored one.
    """
    with run.stage("profile"):
        if evaluator:
            profile = (_site_profile if space.has_sites else _layer_profile)(space, evaluator, run)
        else:
            assert space.stored
            profile = space.device.retimed(space.stored) if space.device else space.stored
            if run.runtime.deployment != profile.deployment:
                run.log.note(
                    f"These predictions hold for the profile's deployment alone: {profile.deployment}."
                )
        # A profile that took long is kept, even if it shows the target to be out of reach.
        if run.journal.folder:
            run.write(PROFILE, profile)
    return profile


def timed_sites(evaluator: Evaluator, config: Config, levers: tuple[str, ...]) -> Profile:
    """Returns a profile of ViTPrune-v0 with its timings, and no samples yet."""
    profile = measure_tables(evaluator, config, levers)
    return with_checked_timings(profile, time_plans(evaluator, timing_probes(profile, 0)))


def _usable_stored(space: SearchSpace, evaluator: Evaluator) -> Profile | None:
    """Returns the stored profile, if it is of the model that the evaluator cuts.

    A resumed run must choose from the same measurements as before, so what its search added is left out.
    """
    stored = space.stored
    if not stored or stored.base.image_size != evaluator.base_size:
        return None
    if space.config.profile:
        return replace(stored, setting=stored.base) if stored.layout else stored
    if any(each.plan.merge for each in stored.timings) and stored.layout and not stored.timed_on:
        # The journal has all that such a profile held before its merges were tried.
        return None
    return replace(stored, samples=tuple(each for each in stored.samples if each.origin != "search"))


def _site_profile(space: SearchSpace, evaluator: Evaluator, run: Run) -> Profile:
    """Times whole models, and then scores each site alone and MAP's walks."""
    config, profile, levers = space.config, _usable_stored(space, evaluator), space.levers
    if space.device:
        profile = space.device.retimed(profile or measure_tables(evaluator, config, levers))
    elif not profile or ("bits" in levers and "bits" not in profile.levers):
        kept = ("accuracy", "samples", "borrowed", "trained_walks", "images") if profile else ()
        profile = replace(
            timed_sites(evaluator, config, levers), **{name: getattr(profile, name) for name in kept}
        )
    if config.map_from and not profile.borrowed:
        profile = replace(
            profile, borrowed=borrowed_samples(open_profile(config.map_from), profile.depth, config.map_from)
        )
    profile = reuse_samples(profile, evaluator)
    if "bits" in levers:
        profile = profile.with_samples(
            [evaluator.sample(replace(profile.base, linear_precision="int8"), "site")]
        )
        if not space.deployed(Plan(), profile).is_quantized:
            run.log.note(
                "int8 was measured to be no faster, or to lose too much, so the model stays in float."
            )
    if config.stop_after != "profile" and not config.optimize and "resolution" not in levers:
        space.check_reachable(fastest_setting(space, profile, evaluator))
    save = partial(run.write, PROFILE)
    save(profile)
    profile = sample_sites(profile, evaluator, save, walks="depth" in levers and not config.profile)
    if config.sample_epochs:
        run.log.note("MAP alone, which map and the lattice use, predicts the finetuned accuracy.")
        profile = train_walks(profile, evaluator, TrainOptions(config.sample_epochs, seed=config.seed), save)
    return profile


def _layer_profile(space: SearchSpace, evaluator: Evaluator, run: Run) -> Profile:
    """Estimates each cut's error from gradients, and corrects that by as many probes as the budget has."""
    stored = _usable_stored(space, evaluator)
    profile = stored or measure_tables(evaluator, space.config, space.levers)
    profile = space.device.retimed(profile) if space.device else profile
    if stored:
        return profile
    run.open_folder()
    units, count = Layers(profile, space.levers), evaluator.budget.probes
    single = [*probes.site_probes(units), *probes.group_probes(units)]
    rows = run.log.track("Probing cuts", [*probes.kind_probes(units), *single[:count]])
    profile = profile.with_samples(evaluator.sample(units.decode(row), "site") for row in rows)

    def with_trials(profile: Profile, title: str, plans: list[Plan]) -> Profile:
        for plan in run.log.track(title, plans):
            profile = space.with_timings(
                profile.with_samples([evaluator.sample(plan, "site")]), [plan], evaluator
            )
        return profile

    whole, uncut = probes.width_probes(units, space.config.seed), len(units.starts)
    profile = with_trials(profile, "Timing each precision", whole[:uncut])
    if timings := max(count - len(single), 0) // PROBES_PER_TIMING:
        profile = with_trials(
            profile, "Timing cut models", [*_first_guesses(space, profile), *whole[uncut:]][:timings]
        )
    return profile


def _first_guesses(space: SearchSpace, profile: Profile) -> list[Plan]:
    """Returns depth alone and width alone toward the target, which fit the predictors where they are used."""
    problem = space.problem(profile, space.aim.target)
    if problem.target == Target() or not {"depth", "width"} <= set(space.levers):
        return []
    alone = (problem.units.restricted([lever, "bits"]) for lever in ("depth", "width"))
    return [greedy_plan(replace(problem, units=each)) for each in alone]
