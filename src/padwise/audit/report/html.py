"""A report as one HTML page, with no script and nothing to fetch."""

from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from padwise.audit.measure.run.layouts import LAYOUTS
from padwise.audit.report.results import Results
from padwise.audit.report.text import place_of, tally
from padwise.wording import count, listed, printable, share


def as_html(report: Results) -> str:
    environment = jinja2.Environment(
        autoescape=True, finalize=_visible, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "counted": count,
        "listed": listed,
        "share": share,
        "place": place_of,
        "number": "{:,}".format,
    }
    page, style = (files(__package__).joinpath(f"report.{kind}").read_text("utf-8") for kind in ("html", "css"))
    return environment.from_string(page).render(
        report=report, verdict=tally(report), layouts=LAYOUTS, style=Markup(style)
    )


def _visible(value: Any) -> Any:
    """Spell out a user's control characters, so that none can reorder a line."""
    return printable(value) if type(value) is str else value
