"""A chart in SVG. Places are percentages, so that it fills any width while its text keeps one size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from matplotlib.ticker import MaxNLocator

from vitprune.outputs.report.markup import Html, tag

RADIUS_PX = {"front": 3, "rival": 5, "chosen": 9, "dense": 6, "delivered": 6}
MARGIN_SHARE = 0.05


@dataclass(frozen=True)
class Series:
    """`style` is a key of `RADIUS_PX`, and a class in the style sheet. Points are (x, y, description)."""

    style: str
    label: str
    points: Sequence[tuple[float, float, str]]


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    downward: bool

    @classmethod
    def over(cls, values: Sequence[float], least_margin: float, downward: bool = False) -> "_Axis":
        margin = max(MARGIN_SHARE * (max(values) - min(values)), least_margin)
        return cls(min(values) - margin, max(values) + margin, downward)

    @property
    def ticks(self) -> list[float]:
        ticks = MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(self.low, self.high)
        return [round(float(tick), 6) + 0.0 for tick in ticks if self.low <= tick <= self.high]

    def place(self, value: float) -> str:
        share = (value - self.low) / (self.high - self.low)
        return f"{100 * (1 - share if self.downward else share):.2f}%"


def scatter(series: Sequence[Series], x_title: str, y_title: str, x_goal: float | None) -> Html:
    """Joins the points of a `front`, and draws a line at `x_goal`."""
    series = [each for each in series if each.points]
    points = [point for each in series for point in each.points]
    x = _Axis.over([point[0] for point in points] + ([x_goal] if x_goal else []), least_margin=0.01)
    y = _Axis.over([point[1] for point in points], least_margin=0.2, downward=True)
    marks = list(_grid(x, y))
    if x_goal:
        marks.append(tag("line", x1=x.place(x_goal), x2=x.place(x_goal), y1=0, y2="100%", class_="goal"))
        marks.append(tag("text", "target", x=x.place(x_goal), y=-6, text_anchor="middle"))
    marks += [mark for each in series for mark in _marks(each, x, y)]
    return tag(
        "figure",
        tag("div", y_title, class_="y-title"),
        tag("div", tag("svg", *marks, role="img", aria_label=f"{y_title} against {x_title}"), class_="plot"),
        tag("div", x_title, class_="x-title"),
        tag("figcaption", *map(_legend_entry, series)),
    )


def _grid(x: _Axis, y: _Axis) -> Iterator[Html]:
    for tick in x.ticks:
        yield tag("line", x1=x.place(tick), x2=x.place(tick), y1=0, y2="100%", class_="grid")
        yield tag("text", f"{tick:g}", x=x.place(tick), y="100%", dy=20, text_anchor="middle")
    for tick in y.ticks:
        yield tag("line", y1=y.place(tick), y2=y.place(tick), x1=0, x2="100%", class_="grid")
        yield tag("text", f"{tick:g}", y=y.place(tick), x=-10, dy=4, text_anchor="end")


def _marks(series: Series, x: _Axis, y: _Axis) -> Iterator[Html]:
    if series.style == "front":
        for (x1, y1, _), (x2, y2, _) in pairwise(sorted(series.points)):
            yield tag("line", x1=x.place(x1), y1=y.place(y1), x2=x.place(x2), y2=y.place(y2), class_="front")
    for across, up, description in series.points:
        yield _dot(series, x.place(across), y.place(up), tag("title", description))


def _dot(series: Series, x: str, y: str, *children: Html) -> Html:
    return tag("circle", *children, cx=x, cy=y, r=RADIUS_PX[series.style], class_=series.style)


def _legend_entry(series: Series) -> Html:
    return tag("span", tag("svg", _dot(series, "50%", "50%"), aria_hidden="true"), series.label)
