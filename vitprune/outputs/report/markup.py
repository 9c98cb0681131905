"""HTML in which every plain string is escaped, so that no class or file name can become markup."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from typing import Literal

from vitprune.core.text import printable

VOID_TAGS = ("img", "meta")
MISSING = "\N{EN DASH}"


@dataclass(frozen=True)
class Html:
    source: str


Content = Html | str | None
Basis = Literal["measured", "predicted"]


@dataclass(frozen=True)
class Section:
    """`name` is its anchor, and what `vitprune report --json` lists."""

    name: str
    title: str
    body: Sequence[Content]


def tag(name: str, /, *children: Content, **attributes: object) -> Html:
    """`class_` is `class`, and `aria_label` is `aria-label`. Whatever is None is left out."""
    listed = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escaped(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    inner = "".join(each.source if isinstance(each, Html) else _escaped(each or "") for each in children)
    return Html(f"<{name}{listed}>" + ("" if name in VOID_TAGS else f"{inner}</{name}>"))


def _escaped(text: str) -> str:
    """Escapes markup, and spells out the control characters that would hide or reverse text."""
    return escape("\n".join(map(printable, text.split("\n"))))


def badge(basis: Basis) -> Html:
    return tag("span", basis, class_=f"badge {basis}")


def based(text: str, basis: Basis) -> Html:
    """A heading that says where the numbers under it come from."""
    return tag("span", text, " ", badge(basis))


def remark(*text: Content) -> Html:
    return tag("p", *text, class_="remark")


def number(value: float | None, unit: str = "", digits: int = 2) -> str:
    return MISSING if value is None else f"{value:z,.{digits}f}{unit}"


def table(headers: Sequence[Content], rows: Iterable[Sequence[Content]]) -> Html:
    """The first cell of a row names it."""
    head = tag("tr", *(tag("th", header, scope="col") for header in headers))
    body = (tag("tr", tag("th", row[0], scope="row"), *(tag("td", cell) for cell in row[1:])) for row in rows)
    return tag("div", tag("table", tag("thead", head), tag("tbody", *body)), class_="scroll")
