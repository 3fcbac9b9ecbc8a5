"""How a command gives its report, and the exit status that goes with it."""

import json
from enum import Enum
from typing import Annotated, NoReturn

from typer import Exit, Option

import padwise
from padwise.cli import options
from padwise.records.outputs.file import atomic_file


class Format(str, Enum):
    text = "text"
    json = "json"
    sarif = "sarif"
    html = "html"


Form = Annotated[Format, Option("--format", help="The report's format.")]
Output = Annotated[str | None, Option("--output", "-o", metavar="FILE", help="Write the report here.")]
Strict = Annotated[bool, Option("--strict", help="Exit 1 on warnings too.")]


def finish_with(
    report: "padwise.Report", form: Format, output: str | None, *, overwrite: bool, strict: bool
) -> NoReturn:
    from padwise.audit.report.text import print_report

    if form is Format.text and not output:
        print_report(report, options.console())
    else:
        text = _written(report, form)
        if output:
            with atomic_file(output, overwrite=overwrite) as file:
                file.write(text.encode(errors="backslashreplace"))
        else:
            print(text, end="")
    has_warnings = any(finding.severity == "warning" for finding in report.findings)
    raise Exit(0 if report.ok and not (strict and has_warnings) else 1)


def _written(report: "padwise.Report", form: Format) -> str:
    if form in (Format.json, Format.sarif):
        return json.dumps(report.to_dict() if form is Format.json else report.to_sarif(), indent=2) + "\n"
    return str(report) if form is Format.text else report.to_html().encode("ascii", "xmlcharrefreplace").decode()
