"""Draw a repair for a terminal: each fix with its edits, then what is left."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from padwise.editing.change import FileChange
from padwise.editing.fix import FixResult
from padwise.terminal import SEVERITY_STYLES, cell, grid, heading
from padwise.wording import count

_LONGEST = 400


def repair_report(repair: FixResult, *, is_written: bool) -> Iterator[RenderableType]:
    yield cell(repair.report.model, "bold")
    if first := repair.changes[: len(repair.changes) - sum(len(each.changes) for each in repair.fixed)]:
        yield from (heading("Tokenizer", "as it was given"), _edits(first))
    for each in repair.fixed:
        yield from (heading(each.finding.rule, "" if each.is_safe else "unsafe"), _edits(each.changes))

    rows = []
    for finding in repair.report.findings:
        remedy = repair.refusals.get(finding.rule, "--unsafe fixes it." if finding.fix == "unsafe" else finding.remedy)
        lines = [cell(finding.rule, "bold"), cell(finding.message), cell(remedy, "dim")]
        rows.append((cell(finding.severity, SEVERITY_STYLES[finding.severity]), Text("\n").join(lines)))
    if rows:
        yield from (heading("Left"), grid(rows))
    verb = "fixed" if is_written else "to fix"
    done = f"{count(len(repair.fixed), 'finding')} {verb}" if repair.fixed else "Nothing to fix"
    yield Text()
    yield cell(f"{done}; {'the copy is written' if is_written else 'nothing was written'}.", "bold")


def _edits(changes: Sequence[FileChange]) -> RenderableType:
    lines = []
    for change in changes:
        before, after = change.before, change.after
        if isinstance(before, list) and isinstance(after, list) and len(json.dumps(after)) > _LONGEST:
            before, after = (
                [e for e in before if e not in change.after] or None,
                [e for e in after if e not in change.before],
            )
        lines.append(cell(": ".join(filter(None, (change.file, change.key))), "dim"))
        lines += [] if before is None else [cell(f"- {_shown(before)}", "red")]
        lines += [cell(f"+ {_shown(after)}", "green")] if change.key or after else []
    return grid([[line] for line in lines])


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}…"
