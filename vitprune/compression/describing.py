"""What a run says of its plan and its predictors, once the search is over."""

from dataclasses import replace

from vitprune.core.profile import Profile
from vitprune.core.result import Result
from vitprune.predictor.lattice import map_picture
from vitprune.predictor.lever_shares import lever_shares
from vitprune.predictor.problem import Problem
from vitprune.predictor.validation import held_out_fit, lies_outside
from vitprune.report import figures
from vitprune.report.run_log import RunLog


def described(result: Result, profile: Profile, log: RunLog) -> Result:
    """Returns the result with the predictors' own figures, and draws the plan in TensorBoard."""
    plan = result.plan
    if not profile.has_sites:
        if plan is not None:
            log.picture("plan/chosen", figures.layer_picture(plan, profile))
        return result
    walks = [each for each in profile.samples if each.origin == "walk"]
    log.picture("map/surface", figures.map_surface(map_picture(profile), walks))
    if plan is None or not result.searchers:
        return result
    log.picture("plan/chosen", figures.plan_picture(plan, profile.depth))
    if lies_outside(
        replace(profile, samples=tuple(each for each in profile.samples if each.origin != "search")), plan
    ):
        log.note(
            "No sample in the profile removes as many layers of both kinds as the plan does, "
            "so its predicted accuracy is an extrapolation. Measured figures are not affected."
        )
    shares = lever_shares(Problem.of(profile).latency_model, plan) if result.verified_file else None
    return replace(result, predictor=held_out_fit(profile), lever_shares=shares)
