"""A report as SARIF 2.1.0, within what GitHub's code scanning accepts."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from textwrap import shorten
from typing import Any
from urllib.parse import quote

from padwise.audit.model_paths import ModelPaths
from padwise.audit.report.anchors import Anchor, anchors_of, described
from padwise.audit.report.results import Results
from padwise.audit.rules.registry import RULES
from padwise.version import __version__
from padwise.wording import printable

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_MOST_RESULTS = 5000  # GitHub keeps no more
_MOST_ROWS = 100  # of one finding
_LONGEST_DESCRIPTION = 1000  # GitHub's limit
_LONGEST_MESSAGE = 4000


def as_sarif(report: Results, paths: ModelPaths) -> dict[str, Any]:
    names = dict.fromkeys(finding.rule for finding in report.findings)
    skipped = [
        {"level": "note", "message": _message(f"Skipped {each.rule}: {each.reason}.")} for each in report.skipped
    ]
    run = {
        "tool": {"driver": {"name": "padwise", "version": __version__, "rules": list(map(_rule, names))}},
        "invocations": [{"executionSuccessful": report.complete, "toolExecutionNotifications": skipped}],
        "results": list(_results(report, paths)),
    }
    return {"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}


def _rule(name: str) -> dict[str, Any]:
    rules = [rule for rule in RULES if rule.name == name]  # one name can have a check at several stages
    manual = "\n\n".join(text for rule in rules for text in (rule.summary, *rule.explanation))
    return {
        "id": name,
        "shortDescription": {"text": rules[0].summary},
        "fullDescription": {"text": shorten(manual, _LONGEST_DESCRIPTION, placeholder=" …")},
        "help": {"text": manual},
        "defaultConfiguration": {"level": rules[0].severities[0]},
    }


def _results(report: Results, paths: ModelPaths) -> Iterator[dict[str, Any]]:
    """Yield a result for each row, since GitHub shows a result at its first location only."""
    most = max(1, min(_MOST_ROWS, _MOST_RESULTS // max(len(report.findings), 1)))
    repeats = Counter[str]()
    for finding in report.findings:
        anchors = anchors_of(finding, paths, most)
        for anchor in anchors if finding.rows is not None else anchors[:1]:
            # Without the line and the message, which change when rows are added above it.
            identity = repr((finding.rule, _uri(anchor), anchor.location.key, anchor.location.excerpt))
            repeats[identity] += 1
            fingerprint = f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}:{repeats[identity]}"
            # The upload action hashes the lines of the files that it has, and warns if it is given another hash.
            kind = "padwise/v1" if anchor.is_in_repository else "primaryLocationLineHash"
            yield {
                "ruleId": finding.rule,
                "level": finding.severity,
                "message": _message(described(finding, anchor)),
                "locations": [_location(anchor)],
                "partialFingerprints": {kind: fingerprint},
            }


def _message(text: str) -> dict[str, str]:
    """Shorten and escape a message. In SARIF, brackets would make a link, and braces a placeholder."""
    text = printable(text if len(text) <= _LONGEST_MESSAGE else f"{text[:_LONGEST_MESSAGE]}…")
    return {"text": re.sub(r"[\\\[\]]", r"\\\g<0>", text).replace("{", "{{").replace("}", "}}")}


def _location(anchor: Anchor) -> dict[str, Any]:
    region = {"startLine": anchor.line, "startColumn": 1, "endLine": anchor.line}
    return {"physicalLocation": {"artifactLocation": {"uri": _uri(anchor)}, "region": region}}


def _uri(anchor: Anchor) -> str:
    """Make a relative URI. GitHub rejects the whole upload if one URI's scheme differs from the checkout's."""
    parts = [part.strip("<>:") for part in re.split(r"[/\\]", anchor.path) if part.strip(".")]
    path = anchor.path if anchor.is_in_repository else "/".join(["external", *parts])
    return quote(path, errors="backslashreplace")
