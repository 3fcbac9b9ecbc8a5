"""A report as the object that `--format json` writes."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from padwise.audit.finding import Finding
from padwise.audit.report.results import Results

SCHEMA = 1
_STOPPING_KEYS = ("token", "replies", "is_from_data", "logprob", "base_logprob")


def as_json_object(report: Results) -> dict[str, Any]:
    spec = report.spec
    data = report.data and asdict(report.data) | {"lengths": list(report.data.lengths.items())}
    probe = {name: asdict(result) | {"ok": result.ok} for name, result in (report.probe or {}).items()}
    document = {
        "schema": SCHEMA,
        "model": report.model,
        "ok": report.ok,
        "complete": report.complete,
        "stop_ids": spec.stop_ids,
        "effective_stop_ids": spec.effective_stop_ids,
        "roles": {role: token and asdict(token) for role, token in spec.roles.items()},
        "markers": [asdict(marker) for marker in spec.markers],
        "padding_side": spec.padding_side,
        "position_offset": spec.position_offset,
        "embedding_rows": spec.embedding_rows,
        "context_length": spec.context_length,
        "sources": spec.sources,
        "findings": [_finding(finding) for finding in report.findings],
        "skipped": [asdict(skipped) for skipped in report.skipped],
        "data": data,
        "probe": probe or None,
        "stopping": report.stopping and {key: getattr(report.stopping, key) for key in _STOPPING_KEYS},
        "recipe": report.recipe,
        "against": report.against and asdict(report.against),
        "compared": report.compared and vars(report.compared),
        "server": report.server and report.server.to_dict(),
        "held_back": report.held_back,
    }
    return {key: _as_json(value) for key, value in document.items()}


def _finding(finding: Finding) -> dict[str, Any]:
    public = {key: value for key, value in vars(finding).items() if not key.startswith("_")}
    return public | {"locations": list(map(asdict, finding.locations)), "fix": finding.fix}


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_json(item) for key, item in value.items()}
    return [_as_json(item) for item in value] if isinstance(value, list | tuple) else value
