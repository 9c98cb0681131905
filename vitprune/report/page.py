"""Fills the report's template with a run's figures."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from vitprune.core import card
from vitprune.core.target import BYTES_PER_MB, Target
from vitprune.core.text import printable
from vitprune.report import charts, tables, wording
from vitprune.report.record import RunRecord


def _shown(value: object) -> object:
    """Spells out the control characters that would hide or reverse text. Jinja then escapes any markup."""
    return "\n".join(map(printable, value.split("\n"))) if type(value) is str else value


_TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    finalize=_shown,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals.update(
    charts=charts, files=card, tables=tables, wording=wording, no_target=Target(), megabyte=BYTES_PER_MB
)
_TEMPLATES.filters.update(number=tables.number, repr=repr)


def page(run: RunRecord) -> str:
    """Returns the report as HTML. A section whose data the run lacks is left out."""
    return _TEMPLATES.get_template("page.html").render(run=run, result=run.result)
