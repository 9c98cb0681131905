"""The sections on the search: the front, and the searchers side by side."""

from vitprune.outputs import wording
from vitprune.outputs.report.markup import Section, badge, number, remark, table, tag
from vitprune.outputs.report.run import RunRecord
from vitprune.outputs.report.scatter import Series, scatter


def front(run: RunRecord) -> Section | None:
    result = run.result
    if not (result.front and result.searchers):
        return None

    def point(
        speedup: float, accuracy: float, name: object, dense: float = result.predicted_dense_accuracy
    ) -> tuple[float, float, str]:
        label = f"{name}: {speedup:.2f}x, {wording.accuracy(result, accuracy, dense, 1)}"
        return speedup, accuracy - dense * result.may_be_seen, label

    plans = {each.name: point(each.speedup, each.predicted_accuracy, each.name) for each in result.searchers}
    chosen = [plans.pop(result.found_by)] if result.found_by and result.found_by in plans else []
    traced = [point(each.speedup, each.predicted_accuracy, each.plan) for each in result.front]
    series = [
        Series("front", f"Front of {result.searchers[0].name}, predicted", traced),
        Series("rival", f"Plans of {', '.join(plans)}, predicted", list(plans.values())),
        Series("chosen", "Chosen plan, predicted", chosen),
    ]
    words = "The best plan found at each speed, as predicted after a quick repair on the selection images."
    if result.speedup and result.dense and result.pruned:
        dense = result.dense.accuracy
        series.append(Series("dense", "Dense model, measured", [point(1, dense, "Dense model", dense)]))
        delivered = point(result.speedup.measured, result.pruned.accuracy, "Delivered model", dense)
        series.append(Series("delivered", "Delivered model, measured", [delivered]))
        words += " The two measured points come from the test images, after the full recovery."
    goal = None if result.target.relative_to else result.target.speedup
    chart = scatter(
        series,
        "Speed-up over the dense float model",
        run.metric_heading + " (%)" * (not result.may_be_seen),
        goal,
    )
    return Section("front", "Speed against accuracy", [remark(words), chart])


def searchers(run: RunRecord) -> Section | None:
    result = run.result
    if not result.searchers:
        return None
    cards = []
    for each in result.searchers:
        is_chosen = each.name == result.found_by
        rows = (
            (
                run.metric_heading,
                wording.accuracy(result, each.predicted_accuracy, result.predicted_dense_accuracy, 1),
                wording.accuracy(result, each.selection_accuracy, result.selection_accuracy, 1),
            ),
            ("Speed-up", number(each.speedup, "x"), number(each.measured_speedup, "x")),
        )
        cards.append(
            tag(
                "div",
                tag("h3", each.name, tag("small", " chosen") if is_chosen else None),
                remark(str(each.plan).replace(",", ", ")),
                table(("", badge("predicted"), badge("measured")), rows),
                remark(f"{each.evaluations} plans evaluated, in a measured {each.seconds:.0f} s."),
                class_="chosen" if is_chosen else None,
            )
        )
    images = f"{result.scored_images:,}" if result.scored_images else "the"
    words = (
        f"Each searcher's best plan on {images} selection images: predicted after a quick repair, "
        "and measured after the full one."
    )
    body = [
        tag("p", result.comparison) if result.comparison else None,
        remark(words),
        tag("div", *cards, class_="cards"),
    ]
    return Section("searchers", "Searchers", body)
