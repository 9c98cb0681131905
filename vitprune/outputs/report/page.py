"""The report's sections, in order, and the page around them."""

from collections.abc import Callable, Sequence
from importlib.resources import files

from vitprune.outputs.report import changes, course, depth, layers, outcome, search
from vitprune.outputs.report.markup import Html, Section, tag
from vitprune.outputs.report.run import RunRecord

# Each gives None for a run that lacks its data.
SECTIONS: tuple[Callable[[RunRecord], Section | None], ...] = (
    outcome.verdict,
    course.trade_off,
    outcome.baselines,
    outcome.steps,
    search.front,
    depth.blocks,
    layers.widths_and_precisions,
    depth.map_surface,
    search.searchers,
    outcome.predicted_against_measured,
    outcome.recovery,
    changes.classes,
    changes.images,
    course.time_spent,
    outcome.loading,
)
CONTENT_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def sections_of(run: RunRecord) -> list[Section]:
    return [section for make in SECTIONS if (section := make(run))]


def page(run: RunRecord, sections: Sequence[Section]) -> str:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=CONTENT_POLICY),
        tag("title", f"{run.title}: vitprune report"),
        tag("style", Html(files(__package__).joinpath("style.css").read_text(encoding="utf-8"))),
    )
    body = tag(
        "body",
        tag("header", tag("small", f"vitprune, {run.result.env}"), tag("h1", run.title)),
        *(tag("section", tag("h2", each.title), *each.body, id=each.name) for each in sections),
        class_={True: "met", False: "missed", None: None}[run.result.target_met],
    )
    return f"<!doctype html>\n{tag('html', head, body, lang='en').source}\n"
