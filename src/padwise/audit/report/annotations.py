"""A report as the workflow commands from which GitHub Actions makes annotations."""

from padwise.audit.finding import Finding
from padwise.audit.model_paths import ModelPaths
from padwise.audit.report.anchors import Anchor, anchors_of, described
from padwise.audit.report.results import Results
from padwise.audit.report.text import as_plain_text
from padwise.wording import printable

_COMMANDS = {"error": "error", "warning": "warning", "note": "notice"}
_MOST_PLACES = 5  # of one finding
_IN_A_MESSAGE = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_IN_A_PROPERTY = _IN_A_MESSAGE | str.maketrans({":": "%3A", ",": "%2C"})


def as_annotations(report: Results, paths: ModelPaths) -> str:
    """Write the annotations, then the text report. GitHub shows only a few, so each finding's first place leads."""
    ranked = [
        (rank, _command(finding, anchor))
        for finding in report.findings
        for rank, anchor in enumerate(anchors_of(finding, paths, _MOST_PLACES))
    ]
    if not report.complete:
        ranked.insert(0, (0, "::warning title=padwise::The check is incomplete. The log lists what could not run.\n"))
    return "".join(line for _, line in sorted(ranked, key=lambda each: each[0])) + as_plain_text(report)


def _command(finding: Finding, anchor: Anchor) -> str:
    properties = {"file": anchor.path, "line": str(anchor.line)} if anchor.is_in_repository else {}
    properties["title"] = f"padwise {finding.rule}"
    written = ",".join(f"{name}={printable(value).translate(_IN_A_PROPERTY)}" for name, value in properties.items())
    message = "\n".join(map(printable, [described(finding, anchor), *finding.drawing]))
    return f"::{_COMMANDS[finding.severity]} {written}::{message.translate(_IN_A_MESSAGE)}\n"
