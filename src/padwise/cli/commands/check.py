"""`padwise check`."""

from typing import Annotated

from typer import Argument, Context, Option

import padwise
from padwise.cli import options
from padwise.cli.reporting import Form, Format, Output, Strict, finish_with
from padwise.errors import PadwiseError
from padwise.locations.paths import expand


def check(
    context: Context,
    model: options.Model,
    data: Annotated[
        list[str] | None,
        Argument(metavar="[DATA]...", help="Files, folders, globs, URIs, hub data sets, or - for stdin."),
    ] = None,
    run: Annotated[bool, Option("--run", help="Load the weights, and test padding, stopping and loss.")] = False,
    form: Form = Format.text,
    output: Output = None,
    overwrite: options.Overwrite = False,
    strict: Strict = False,
    against: Annotated[
        str | None, Option(metavar="BASE", help="Compare with the model that this was made from.")
    ] = None,
    server: Annotated[
        str | None, Option(metavar="URL", help="Compare a running server's ids and stopping with the model's.")
    ] = None,
    served_model: Annotated[
        str | None, Option(metavar="NAME", help="The server's name for the model, where it serves several.")
    ] = None,
    base: options.Base = None,
    no_weights: options.NoWeights = False,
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
    and how to batch this model safely. Only --run and --against need the weights.
    """
    if output:
        files, _ = expand(data or [], options.read_options(context.params))
        options.check_output(output, overwrite, files, [model, tokenizer, chat_template, against, base])
    if (ray and not data) or (workers and not ray):
        raise PadwiseError("--ray shares out DATA, and --workers counts its workers. Give those, or leave it out.")
    with options.cluster(ray, workers) as cluster:
        report = padwise.check(
            model,
            data or None,
            run,
            against=against,
            base=base,
            weights=not no_weights,
            server=server,
            served_model=served_model,
            ignore=ignore or (),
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

    finish_with(report, form, output, overwrite=overwrite, strict=strict)
