"""Run a command until its first batches are recorded, and report on them."""

import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from padwise.audit.checks.training.dry_run.checking import check_records, recorded_models
from padwise.audit.checks.training.dry_run.process import Limits, record
from padwise.audit.report.report import Report
from padwise.audit.rules.registry import known_rules
from padwise.checkpoint.reading import read_checkpoint, template_text
from padwise.errors import PadwiseError
from padwise.options import ModelOptions
from padwise.wording import count, listed


def dry_run(
    command: Sequence[str],
    limits: Limits,
    ignore: Collection[str],
    options: ModelOptions,
    allowed_hosts: Collection[str] = (),
) -> Report:
    """Run and check a command. If it fails or calls no model, raise `PadwiseError` with any errors seen so far."""
    known_rules(ignore)
    if tokenizer := options.get("tokenizer"):
        read_checkpoint(tokenizer).require_backend()
    if template := options.get("chat_template"):
        options = options | {"chat_template": template_text(template)}
    with TemporaryDirectory(prefix="padwise-") as name:
        outcome = record(command, Path(name).resolve(), limits, allowed_hosts)
        models, failure, held_back = recorded_models(outcome.records), outcome.failure, outcome.held_back
        if not failure and not models:
            failure = "it ended before it gave ids to a model"
            if "updating" in held_back:
                failure = "it trained a model in which padwise saw no ids go to an nn.Embedding"
            elif outcome.has_timed_out:
                failure = f"it gave no ids to a model within {count(limits.seconds, 'second')}. Raise --timeout"
        has_trained = bool(models and models[0].batches_for("train"))
        is_cut_short = outcome.has_timed_out and outcome.expects_training and not has_trained
        report = None
        if models:
            report = check_records(models, ignore, options, has_failed=bool(failure), is_cut_short=is_cut_short)
    if failure or report is None:
        sys.stderr.write(outcome.log)  # as the command would have, without its redirection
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
