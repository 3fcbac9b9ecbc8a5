"""Run a command until its first batches are recorded, and report on them."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from padwise.audit.dry_run.checking import check_records
from padwise.audit.dry_run.process import recorded
from padwise.audit.recording.recorder import RECORD
from padwise.audit.report.report import Report
from padwise.audit.rules.registry import require_known
from padwise.errors import PadwiseError


def dry_run(command: Sequence[str], batches: int, ignore: Collection[str], tokenizer: str | None) -> Report:
    """Raises `PadwiseError` if the command fails or trains on no batch, with the errors in any batch that it got to."""
    require_known(ignore)
    with TemporaryDirectory(prefix="padwise-") as name:
        with recorded(command, Path(name), batches) as running:
            failure = running.wait()
        records = {path.parent: json.loads(path.read_bytes()) for path in sorted(Path(name).glob(f"*/{RECORD}"))}
        if not failure and not any(record["trained"] for record in records.values()):
            failure = (
                "it ran no backward pass" if records else "it ended before it trained a transformers model on a batch"
            )
        report = check_records(records, ignore, tokenizer, has_failed=bool(failure)) if records else None
    if failure or report is None:
        errors = [
            f"{each.rule}: {each.message}" for each in (report.findings if report else ()) if each.severity == "error"
        ]
        found = f" What it got to has errors. {' '.join(errors)}" if errors else ""
        raise PadwiseError(f"The dry run is not complete: {failure}.{found}")
    return report
