"""Profile: the trials that fit the tables' estimates to real models, and the choice of a setting."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from vitprune.agents.joint.simple import greedy_plans
from vitprune.core.config import Config
from vitprune.core.errors import InputError
from vitprune.core.joint import GROUP_KINDS, JointProfile, Trial
from vitprune.core.plan import PRECISIONS, Plan
from vitprune.core.progress import Deadline
from vitprune.core.target import Target
from vitprune.envs.bundled import open_joint_profile
from vitprune.outputs.run_folder import PROFILE
from vitprune.predictor.joint.problem import JointProblem
from vitprune.predictor.joint.space import REMOVED, Choices, Space, action
from vitprune.predictor.settings import image_sizes, merging
from vitprune.pruning.cut import Surgeon
from vitprune.pruning.sizes import describe_layout
from vitprune.stages.joint.lab import JointLab
from vitprune.stages.joint.load import JointWorkload
from vitprune.stages.joint.survey import survey, under_setting

PROBED_LEVELS = {"channels": 3, "heads": 2, "ffn": 3, "embedding": 1}
PROBED_SITES = 2
LONE_LEVEL = 6
LONE_TIME_SHARE = 0.3
RANDOM_WIDTHS = 3
# The share of the speed-up, on a log scale, that each size on trial gives.
RESOLUTION_SHARES = (0.2, 0.4)
MERGE_STEP = 0.25
# About how the error grows with the speed-up. It puts trials that missed their aim on a level.
ERROR_ELASTICITY = 2
SETTING_TIME_SHARE = 0.6


def measure_profile(
    lab: JointLab, config: Config, deadline: Deadline, once_traced: Callable[[], object] = lambda: None
) -> JointProfile:
    profile = survey(lab, config.importance, config.levers)
    once_traced()
    space = Space(profile, config.levers)
    for choices in lab.progress.track("Probing each kind of cut", list(_probes(space))):
        profile = profile.with_trials(lab.trial(space.plan(choices), exported=False))
    probed_by = deadline.share(LONE_TIME_SHARE)
    for choices in lab.progress.track("Probing each group", list(_lone_probes(space))):
        if not probed_by.passed:
            profile = profile.with_trials(lab.trial(space.plan(choices), exported=False))
    if config.target.speedup and config.varies_setting:
        profile = _best_setting(profile, lab, config, deadline.share(SETTING_TIME_SHARE))
    space = Space(profile, config.levers)
    for choices in lab.progress.track("Trying whole models", list(_samples(space, config.seed))):
        if deadline.passed and space.levels(choices).any():
            break
        profile = profile.with_trials(lab.trial(space.plan(choices)))
    return profile


def random_choices(space: Space, rng: np.random.Generator) -> Choices:
    """Its depth of cut and its share of each precision are drawn too, or all plans would cost alike."""
    levels = rng.binomial(REMOVED, rng.uniform(0.1, 0.8), len(space))
    precisions = rng.choice(len(PRECISIONS), len(space), p=rng.dirichlet([1, 2, 0.5, 0.5]))
    return space.legal(action(levels, precisions))


def _probes(space: Space) -> Iterator[Choices]:
    """Each kind of group narrowed alone, and the least harmful sites of each kind removed."""
    groups = space.profile.groups
    for kind in GROUP_KINDS:
        own = sorted(
            (i for i, group in enumerate(groups) if group.kind == kind), key=lambda i: groups[i].errors[-1]
        )
        for chosen, level in ((own, PROBED_LEVELS[kind]), (own[:PROBED_SITES], REMOVED)):
            levels = np.zeros(len(space), dtype=int)
            levels[space.owners[chosen]] = level
            choices = space.legal(action(levels, 0))
            if choices.any() and (level < REMOVED or choices.max() == action(REMOVED, 0)):
                yield choices


def _lone_probes(space: Space) -> Iterator[Choices]:
    """Each group alone, deeply cut. The greatest estimates come first, as they can be most wrong."""
    for group in np.argsort([-each.errors[LONE_LEVEL] for each in space.profile.groups]):
        choices = space.legal(action(LONE_LEVEL * (np.arange(len(space)) == space.owners[group]), 0))
        if choices.any():
            yield choices


def _samples(space: Space, seed: int) -> Iterator[Choices]:
    """Whole widths at each precision, and then random widths at several."""
    rng = np.random.default_rng(seed)
    yield from np.unique(space.meaning[:, : len(PRECISIONS)].T, axis=0)
    for _ in range(RANDOM_WIDTHS):
        mixed = random_choices(space, rng)
        yield mixed
        yield from (space.legal(action(mixed // len(PRECISIONS), precision)) for precision in (0, 1))


def _best_setting(profile: JointProfile, lab: JointLab, config: Config, deadline: Deadline) -> JointProfile:
    """Each setting gets greedy search's plan for the rest of the target, which is really evaluated."""
    wanted, shape = config.target.speedup or 1.0, tuple(lab.workload.batch(1).shape[1:])
    layout = describe_layout(Surgeon(lab.workload.dense), shape)
    sizes: list[int | None] = [None]
    if "resolution" in config.levers and (smaller := image_sizes(layout)):
        ideal = (shape[-1] / wanted ** (share / 2) for share in RESOLUTION_SHARES)
        sizes += [smaller[int(np.abs(np.subtract(smaller, each)).argmin())] for each in ideal]
    tried: dict[tuple[int | None, float], tuple[float, JointProfile]] = {}

    def attempt(size: int | None, strength: float) -> None:
        if (
            (size, strength) in tried
            or (strength and "tokens" not in config.levers)
            or (tried and deadline.passed)
        ):
            return
        own = under_setting(profile, merging(layout, size, "ward", "alternate", strength), lab)
        trial = _greedy_trial(own, config.target, config, lab)
        assert trial.logit_error is not None and trial.speedup
        tried[size, strength] = (
            trial.logit_error * (wanted / trial.speedup) ** ERROR_ELASTICITY,
            own.with_trials(trial),
        )

    for size, strength in lab.progress.track(
        "Trying settings", [*((each, 0) for each in sizes), (None, 2 * MERGE_STEP)]
    ):
        attempt(size, strength)
    size, strength = min(tried, key=lambda each: tried[each][0])
    attempt(size, strength + MERGE_STEP)
    return min(tried.values(), key=lambda each: each[0])[1]


def _greedy_trial(profile: JointProfile, target: Target, config: Config, lab: JointLab) -> Trial:
    problem = JointProblem.of(profile, replace(target, max_drop=None), config.levers)
    plans = greedy_plans(problem)
    plan = problem.space.plan(plans[problem.outcome(plans).objective.argmax()])
    return lab.trial(plan)


def stored_profile(config: Config) -> JointProfile | None:
    source = config.profile or config.out
    if source and source.is_dir():
        source /= PROFILE
    return open_joint_profile(source) if source and (config.profile or source.exists()) else None


def check_belongs(profile: JointProfile, workload: JointWorkload, config: Config) -> None:
    pairs = {
        "weights": (profile.fingerprint, workload.fingerprint),
        "deployment": (profile.deployment, workload.deployment),
        "input shape": (profile.input_shape, workload.card.input_shape),
        "metric": (profile.metric, workload.metric_name),
        "--importance": (profile.importance, config.importance),
    }
    for name, (its, ours) in pairs.items():
        if its != ours:
            raise InputError(
                f"The profile of {config.profile or config.out} differs from this run in its {name}: {its}, "
                f"not {ours}. Measure a new one."
            )
    if not set(config.levers) <= set(profile.levers):
        raise InputError(
            f"This profile was measured for --levers {','.join(profile.levers)}. Measure a new one."
        )
    if profile.setting != Plan() and not config.varies_setting:
        raise InputError(f"This profile holds for {profile.setting}. Add tokens and resolution to --levers.")
