"""How a command gives its report, and the exit status that goes with it."""

import json
from typing import Annotated, Literal, NoReturn

from typer import Exit, Option

import padwise
from padwise.cli import options
from padwise.locations.reports import TEXT_MARK
from padwise.records.outputs.file import atomic_file

Format = Literal["text", "json", "sarif", "html", "github", "markdown"]
Form = Annotated[Format, Option("--format", help="The report's format.")]
Output = Annotated[
    str | None, Option("--output", "-o", metavar="FILE", help="Write the report here, and the findings to stderr.")
]
Strict = Annotated[bool, Option("--strict", help="Exit 1 on warnings too.")]


def finish_with(
    report: "padwise.Report", form: Format, output: str | None, *, overwrite: bool, strict: bool
) -> NoReturn:
    from padwise.audit.report.text import print_findings, print_report

    if output:
        print_findings(report, options.console(stderr=True))
        mark = f"{TEXT_MARK}\n" if form in ("text", "github") else ""  # the others show what they are
        with atomic_file(output, overwrite=overwrite) as file:
            file.write((mark + _written(report, form)).encode(errors="backslashreplace"))
    elif form == "text":
        print_report(report, options.console())
    else:
        print(_written(report, form), end="")
    has_warnings = any(finding.severity == "warning" for finding in report.findings)
    raise Exit(0 if report.ok and not (strict and has_warnings) else 1)


def _written(report: "padwise.Report", form: Format) -> str:
    from padwise.audit.report.annotations import as_annotations

    match form:
        case "json" | "sarif":
            return json.dumps(report.to_dict() if form == "json" else report.to_sarif(), indent=2) + "\n"
        case "html":
            return report.to_html().encode("ascii", "xmlcharrefreplace").decode()
        case "github":
            return as_annotations(report, report._paths)
        case "markdown":
            return report.to_markdown()
        case "text":
            return str(report)
