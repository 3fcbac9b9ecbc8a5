"""`padwise check`."""

import json
from enum import Enum
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option

import padwise
from padwise.cli import options
from padwise.cli.project import ignored_rules
from padwise.errors import PadwiseError
from padwise.locations.paths import expand
from padwise.records.outputs.file import atomic_file


class Format(str, Enum):
    text = "text"
    json = "json"
    sarif = "sarif"
    html = "html"


def check(
    context: Context,
    model: options.Model,
    data: Annotated[
        list[str] | None,
        Argument(metavar="[DATA]...", help="Files, folders, globs, URIs, hub data sets, or - for stdin."),
    ] = None,
    run: Annotated[bool, Option("--run", help="Load the weights, and test each way of padding.")] = False,
    form: Annotated[Format, Option("--format", help="The report's format.")] = Format.text,
    output: Annotated[str | None, Option("--output", "-o", metavar="FILE", help="Write the report here.")] = None,
    overwrite: options.Overwrite = False,
    strict: Annotated[bool, Option("--strict", help="Exit 1 on warnings too.")] = False,
    against: Annotated[
        str | None, Option(metavar="BASE", help="Report what changed from the model that this was made from.")
    ] = None,
    ignore: options.Ignore = None,
    max_length: Annotated[
        int | None, Option(min=1, metavar="N", help="The length that you train at; the model's context by default.")
    ] = None,
    batch_size: Annotated[int, Option(min=1, metavar="N", help="The batch size that fill is worked out for.")] = 8,
    max_lost: Annotated[
        float, Option(min=0, max=1, metavar="SHARE", help="Losing more than this share of characters is an error.")
    ] = 0.01,
    ray: options.Ray = None,
    workers: options.Workers = None,
    text_field: options.TextField = None,
    pair_field: options.PairField = None,
    prompt_field: options.PromptField = None,
    completion_field: options.CompletionField = None,
    messages_field: options.MessagesField = None,
    encoding: options.Encoding = None,
    data_format: options.DataFormat = None,
    split: options.Split = None,
    subset: options.Subset = None,
    documents: options.Documents = False,
    no_template: options.NoTemplate = False,
    allow_control: options.AllowControl = None,
    revision: options.Revision = None,
    tokenizer: options.Tokenizer = None,
    chat_template: options.ChatTemplate = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Audit a model's tokens, its data and its padding.

    Reports the special tokens and what is wrong with them, what DATA will lose, how much compute padding will waste,
    and how to batch this model safely. Only --run needs the weights.
    """
    from padwise.audit.report.text import print_report

    if output:
        files, _ = expand(data or [], options.read_options(context.params))
        options.check_output(output, overwrite, files, [model, tokenizer, chat_template, against])
    if (ray and not data) or (workers and not ray):
        raise PadwiseError("--ray shares out DATA, and --workers counts its workers. Give those, or leave it out.")
    with options.cluster(ray, workers) as cluster:
        report = padwise.check(
            model,
            data or None,
            run,
            against=against,
            ignore=ignored_rules(Path.cwd(), ignore),
            max_length=max_length,
            batch_size=batch_size,
            max_lost=max_lost,
            allow_control=allow_control,
            use_template=not no_template,
            text_field=text_field,
            pair_field=pair_field,
            prompt_field=prompt_field,
            completion_field=completion_field,
            messages_field=messages_field,
            encoding=encoding,
            data_format=data_format,
            split=split,
            subset=subset,
            documents=documents,
            tokenizer=tokenizer,
            chat_template=chat_template,
            revision=revision,
            trust_remote_code=trust_remote_code,
            progress=True,
            cluster=cluster,
        )

    if form is Format.text and not output:
        print_report(report, options.console())
    else:
        text = _written(report, form)
        if output:
            with atomic_file(output, overwrite=overwrite) as file:
                file.write(text.encode(errors="backslashreplace"))
        else:
            print(text, end="")
    has_warnings = any(finding.severity == "warning" for finding in report.findings)
    raise Exit(0 if report.ok and not (strict and has_warnings) else 1)


def _written(report: "padwise.Report", form: Format) -> str:
    if form in (Format.json, Format.sarif):
        return json.dumps(report.to_dict() if form is Format.json else report.to_sarif(), indent=2) + "\n"
    return str(report) if form is Format.text else report.to_html().encode("ascii", "xmlcharrefreplace").decode()
