"""Run a command until its first batches are recorded, and report on them."""

import json
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from padwise.audit.checks.training.dry_run.checking import check_records
from padwise.audit.checks.training.dry_run.process import record
from padwise.audit.recorder.notes import RECORD
from padwise.audit.report.report import Report
from padwise.audit.rules.registry import known_rules
from padwise.checkpoint.reading import read_checkpoint
from padwise.errors import PadwiseError
from padwise.wording import listed


def dry_run(
    command: Sequence[str],
    batches: int,
    ignore: Collection[str],
    tokenizer: str | None,
    allowed_hosts: Collection[str] = (),
) -> Report:
    """Run and check a command. If it fails or trains on no batch, raise `PadwiseError` with any errors seen so far."""
    known_rules(ignore)
    if tokenizer:
        read_checkpoint(tokenizer).require_backend()
    with TemporaryDirectory(prefix="padwise-") as name:
        folder, failure, held_back, log = record(command, Path(name).resolve(), batches, allowed_hosts)
        records = {path.parent: json.loads(path.read_bytes()) for path in sorted(folder.glob(f"*/{RECORD}"))}
        if not failure and not any(each["trained"] for each in records.values()):
            failure = (
                "it ran no backward pass" if records else "it ended before it trained a transformers model on a batch"
            )
        report = check_records(records, ignore, tokenizer, has_failed=bool(failure)) if records else None
    if failure or report is None:
        sys.stderr.write(log)  # as the command would have, without its redirection
        raise PadwiseError(f"The dry run is not complete: {failure}.{_errors_in(report)}{_possible_causes(held_back)}")
    return replace(report, held_back=held_back)


def _errors_in(report: Report | None) -> str:
    errors = [each for each in (report.findings if report else ()) if each.severity == "error" and not each.unchecked]
    said = " ".join(f"{each.rule}: {each.message}" for each in errors)
    return f" What it got to has errors. {said}" if errors else ""


def _possible_causes(held_back: Mapping[str, Sequence[str]]) -> str:
    if not held_back:
        return ""
    actions = "; ".join(f"{action} {listed(targets)}" for action, targets in held_back.items())
    remedy = " If it needs a server's answer, pass --allow-host HOST." if "sending" in held_back else ""
    return f" Held back: {actions}.{remedy}"
