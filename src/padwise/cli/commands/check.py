"""`padwise check`."""

from typing import Annotated, Any

from typer import Argument, Context, Option

import padwise
from padwise.cli import options
from padwise.cli.reporting import Form, Output, Strict, finish_with
from padwise.errors import PadwiseError
from padwise.locations.paths import expand


@options.taking(
    "ray",
    "workers",
    *options.AUDIT,
    *options.COLUMNS,
    *options.FILES,
    *options.IMAGES,
    *options.ENCODER,
    *options.MODEL,
)
def check(
    context: Context,
    model: options.Model,
    data: Annotated[
        list[str] | None,
        Argument(metavar="[DATA]...", help="Files, folders, globs, URIs, hub data sets, or - for stdin."),
    ] = None,
    run: Annotated[bool, Option("--run", help="Load the weights, and test padding, stopping and loss.")] = False,
    form: Form = "text",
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
    max_length: Annotated[
        int | None, Option(min=1, metavar="N", help="The length that you train at; the model's context by default.")
    ] = None,
    batch_size: Annotated[int, Option(min=1, metavar="N", help="The batch size that fill is worked out for.")] = 8,
    max_lost: Annotated[
        float, Option(min=0, max=1, metavar="SHARE", help="Losing more than this share of characters is an error.")
    ] = 0.01,
    **shared: Any,
) -> None:
    """Audit a model's tokens, its data and its padding.

    Reports the special tokens and what is wrong with them, what DATA will lose, how much compute padding will waste,
    and how to batch this model safely. Only --run and --against need the weights.
    """
    ray, workers = shared["ray"], shared["workers"]
    if output:
        files, _ = expand(data or [], options.read_options(shared))
        options.check_output(output, overwrite, files, [*options.model_parts(model, shared), against, shared["base"]])
    if (ray and not data) or (workers and not ray):
        raise PadwiseError("--ray shares out DATA, and --workers counts its workers. Give those, or leave it out.")
    with options.cluster(ray, workers) as cluster:
        report = options.call(padwise.check, context, progress=True, cluster=cluster)
    finish_with(report, form, output, overwrite=overwrite, strict=strict)
