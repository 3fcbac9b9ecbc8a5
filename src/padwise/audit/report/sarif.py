"""A report as SARIF 2.1.0, which code-scanning services read."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from padwise.audit.finding import Finding, Location
from padwise.audit.report.results import Results
from padwise.audit.rules.registry import RULES
from padwise.locations.remote import is_uri
from padwise.version import __version__

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_MOST_ROWS = 100  # for each finding; services refuse long logs


def as_sarif(report: Results) -> dict[str, Any]:
    names = dict.fromkeys(finding.rule for finding in report.findings)
    skipped = [
        {"level": "note", "message": _message(f"Skipped {each.rule}: {each.reason}.")} for each in report.skipped
    ]
    run = {
        "tool": {"driver": {"name": "padwise", "version": __version__, "rules": list(map(_rule, names))}},
        "invocations": [{"executionSuccessful": True, "toolExecutionNotifications": skipped}],
        "results": [result for finding in report.findings for result in _results(report, finding)],
    }
    return {"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}


def _rule(name: str) -> dict[str, Any]:
    rules = [rule for rule in RULES if rule.name == name]  # one name can have a check at several stages
    explanation = "\n\n".join(text for rule in rules for text in (rule.summary, *rule.explanation))
    return {
        "id": name,
        "shortDescription": {"text": rules[0].summary},
        "help": {"text": explanation},
        "defaultConfiguration": {"level": rules[0].severities[0]},
    }


def _results(report: Results, finding: Finding) -> Iterator[dict[str, Any]]:
    """Viewers show a result at its first location only, so each row is a result of its own."""
    places = finding.locations or (Location(),)
    for group in [places] if finding.rows is None else [[place] for place in places[:_MOST_ROWS]]:
        row = f" Row {group[0].row}: {group[0].excerpt}" if group[0].row and group[0].excerpt else ""
        yield {
            "ruleId": finding.rule,
            "level": finding.severity,
            "message": _message(f"{finding.message} {finding.remedy}{row}"),
            "locations": [_location(report, place) for place in group[:10]],
        }


def _message(text: str) -> dict[str, str]:
    """Brackets would make a link of a user's text."""
    return {"text": text.replace("\\", "\\\\").replace("[", "\\[").replace("]", "\\]")}


def _location(report: Results, place: Location) -> dict[str, Any]:
    model, line = Path(report.model), place.line
    if place.row is not None and place.file:
        name = place.file
    else:
        name = str(model / place.file if place.file and "." in place.file and not model.is_file() else model)
        line = _line_of(Path(name), place.key)
        if not model.exists():
            name = f"https://huggingface.co/{name.replace(f'{model}/', f'{model}/blob/main/', 1)}"
    physical = {"artifactLocation": {"uri": _uri(name)}} | ({"region": {"startLine": line}} if line else {})
    label = place.key or (place.row and f"row {place.row}")
    return {"physicalLocation": physical} | ({"logicalLocations": [{"name": label}]} if label else {})


def _line_of(path: Path, key: str | None) -> int | None:
    if not key or path.suffix != ".json" or not path.is_file():
        return None
    with path.open(encoding="utf-8", errors="replace") as lines:
        return next((number for number, line in enumerate(lines, 1) if f'"{key.rpartition(".")[2]}"' in line), None)


def _uri(name: str) -> str:
    """Relative where the file is under the current folder, as services want it."""
    if is_uri(name):
        return quote(name, safe=":/%")
    path = Path(name).absolute()
    return (
        quote(path.relative_to(Path.cwd()).as_posix(), errors="replace")
        if path.is_relative_to(Path.cwd())
        else path.as_uri()
    )
