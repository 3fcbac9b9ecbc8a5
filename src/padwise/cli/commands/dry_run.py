"""`padwise dry-run`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from padwise.cli import options
from padwise.cli.reporting import Form, Output, Strict, finish_with
from padwise.options import ModelOptions


@options.taking("ignore", "tokenizer", "chat_template")
def dry_run(
    command: Annotated[list[str], Argument(metavar="-- COMMAND...", help="What you run, such as python train.py.")],
    batches: Annotated[int, Option(min=1, metavar="N", help="How many batches to run, in each process.")] = 4,
    rows: Annotated[int, Option(min=1, metavar="N", help="The most rows of the data set to check.")] = 2000,
    timeout: Annotated[
        int, Option(min=0, metavar="SECONDS", help="Report on what was seen by then. 0 is no limit.")
    ] = 3600,
    form: Form = "text",
    output: Output = None,
    overwrite: options.Overwrite = False,
    strict: Strict = False,
    allow_host: Annotated[
        list[str] | None, Option(metavar="HOST", help="Let the command send to this host, such as a reward server.")
    ] = None,
    **shared: Any,
) -> None:
    """Run a script through its first batches, and check them. It may train, generate, score or embed.

    The script is not edited, and its Python need not have padwise. Forward and backward passes run, in a sandbox:
    no weight is updated, no file is changed, nothing is published, and no later step of the command runs. Its own
    output goes to standard error.
    """
    from padwise.audit.checks.training.dry_run.dry_run import dry_run
    from padwise.audit.checks.training.dry_run.process import Limits

    files, tokenizer = list(filter(os.path.isfile, command)), shared["tokenizer"]
    if output:
        options.check_output(output, overwrite, [], [tokenizer, shared["chat_template"], *files])
    given = ModelOptions(tokenizer=tokenizer, chat_template=shared["chat_template"])
    report = dry_run(command, Limits(batches, rows, timeout), shared["ignore"] or (), given, allow_host or ())
    # A batch has no file, so its findings are shown at the script, or at the launcher's config.
    if script := next((file for file in files if not Path(file).name.startswith("python")), None):
        report = replace(report, _known_paths=replace(report._paths, main=script))
    finish_with(report, form, output, overwrite=overwrite, strict=strict)
