"""The findings of `vitprune analyze` and `vitprune leaderboard`, as lines for the terminal."""

import statistics
from collections.abc import Iterator

from vitprune.core.analysis import (
    KIND_NAMES,
    Analysis,
    DegreeStudy,
    RecoveryStudy,
    StabilityStudy,
    TransferStudy,
)
from vitprune.core.leaderboard import Leaderboard
from vitprune.core.result import Estimate
from vitprune.report.wording import plan_in_brief


def leaderboard_lines(board: Leaderboard) -> Iterator[str]:
    yield "Measured true regret: the error above the best plan's, and the top-1 below it (95% intervals)."
    for table in board.tables:
        (low, high), (lead, *others) = table.speedups, table.standings
        yield ""
        yield f"{table.table}: {table.plans:,} plans of {table.source}."
        yield f"{board.flags.seeds} seeds, at predicted speed-ups of {low:.2f}x to {high:.2f}x."
        for count in board.flags.evaluations:
            yield f"After {count} evaluations ({count * table.passes.evaluation:,} image passes):"
            for each in table.standings:
                columns = (each.regret_percent, each.regret_points, each.above_lead_percent)
                percent, points, gap = (column[count - 1] for column in columns)
                verb = "beats" if gap.low > 0 else "loses to" if gap.high < 0 else "ties with"
                verdict = f"{lead.searcher} {verb} it" if each in others else ""
                regrets = f"{_spread(percent)}%  {_spread(points)} points"
                name = each.searcher.ljust(max(map(len, board.flags.searchers)))
                yield f"  {name} {regrets}  {verdict}".rstrip()
        seconds = ", ".join(f"{each.searcher} {each.seconds:.1f}" for each in table.standings)
        yield f"Measured seconds for one search: {seconds}."


def _spread(mean: Estimate) -> str:
    return f"{mean.measured:z5.2f} ± {mean.high - mean.measured:.2f}"


def study_lines(analysis: Analysis) -> Iterator[str]:
    yield f"Studies of {analysis.source}"
    if analysis.degree:
        yield from degree_lines(analysis.degree)
    if analysis.stability:
        yield _stability_line(analysis.stability)
    if analysis.transfer:
        yield _transfer_line(analysis.transfer)
    if analysis.gradients:
        ratio = analysis.gradients.gelu_over_attention
        yield f"The median gradient measured at a GELU is {ratio:.3g} times that at an attention layer."
    if analysis.recovery:
        yield from _recovery_lines(analysis.recovery)
    if analysis.criteria:
        yield "Each criterion's plan, measured on validation images after the quick repair:"
        for each in analysis.criteria:
            yield f"  {each.name}: {each.accuracy:.1f}%, {each.divergence:.3f} nats from dense"
            yield f"    {plan_in_brief(each.plan)}"


def degree_lines(study: DegreeStudy) -> Iterator[str]:
    yield f"Leave-two-out errors over {study.samples} samples, in points:"
    for errors in study.errors:
        chosen = "  (chosen)" if errors.degree == study.chosen else ""
        yield f"  degree {errors.degree}: MAE {errors.mae:.4f}, RMSE {errors.rmse:.4f}{chosen}"


def _stability_line(study: StabilityStudy) -> str:
    kept, moved_one, *moved_more = study.layers_moved
    return (
        f"Under noise, the predicted split of {study.attention} attention layers and {study.gelu} GELUs "
        f"stays in {kept:.1f}% of the refits, moves one layer in {moved_one:.1f}% "
        f"and more in {sum(moved_more):.1f}%."
    )


def _transfer_line(study: TransferStudy) -> str:
    layers = statistics.mean(abs(each.own_attention - each.borrowed_attention) for each in study.splits)
    points = statistics.mean(each.predicted_loss_points for each in study.splits)
    return (
        f"The MAP of {study.source} is {layers:.1f} layers off, at a predicted cost of {points:.2f} points "
        f"(means over budgets of 1 to {len(study.splits)})."
    )


def _recovery_lines(study: RecoveryStudy) -> Iterator[str]:
    def step(before: float | None, after: float | None) -> str:
        return "not possible" if before is None else f"{before:.1f}% and then {after:.1f}%"

    yield (
        f"The last block, before and after {study.epochs:g} epochs, measured on validation images "
        f"(dense {study.dense:.1f}%):"
    )
    for site in study.last_block:
        cut = step(site.cut, site.cut_and_finetuned)
        repaired = step(site.repaired, site.repaired_and_finetuned)
        yield f"  without its {KIND_NAMES[site.kind]}: cut {cut}; repaired {repaired}"
