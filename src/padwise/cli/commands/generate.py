"""`padwise generate`."""

from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

import padwise
from padwise.cli import inference, options
from padwise.errors import PadwiseError, RecordError

if TYPE_CHECKING:
    from padwise.checkpoint.checkpoint import Checkpoint


@options.taking("prompt_field", "messages_field", "no_template", "chat_template", *inference.OPTIONS)
def generate(
    context: Context,
    model: options.WholeModel,
    data: options.Data,
    output: options.TableOutput,
    max_new_tokens: Annotated[int | None, Option(metavar="N", help="The most tokens for each row.")] = None,
    temperature: Annotated[float | None, Option(metavar="T", help="0 is greedy.")] = None,
    top_k: Annotated[int | None, Option(metavar="N", help="Draw from the N likeliest tokens; 0 for all.")] = None,
    top_p: Annotated[float | None, Option(metavar="P", help="Draw from the likeliest tokens that add up to P.")] = None,
    min_p: Annotated[float | None, Option(metavar="P", help="Skip tokens under P times the likeliest.")] = None,
    repetition_penalty: Annotated[float | None, Option(metavar="X", help="Above 1, discourages seen tokens.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Makes each row's draws repeatable.")] = None,
    stop: Annotated[list[str] | None, Option(metavar="TEXT", help="End a row before this text. Repeatable.")] = None,
    logprobs: Annotated[int | None, Option(metavar="N", help="Give log-probabilities, with N alternatives.")] = None,
    row_settings: Annotated[
        bool, Option(help="Let a column named after a setting, such as seed, set it for its row.")
    ] = False,
    max_batch_size: options.MaxBatchSize = 32,
    cache_gb: options.CacheGb = None,
    **shared: Any,
) -> None:
    """Generate for each row, with continuous batching.

    Chats and prompts go through the model's template, without their last answer; texts are continued as they stand.
    Settings default to the model's generation config. With --row-settings, a column of the same name overrides one for
    its row. After a kill, the same command resumes.
    """
    from padwise.jobs.kinds import GENERATE
    from padwise.runtime.generation.request import SAMPLING_PARAM_NAMES, SamplingParams

    settings = {name: value for name in SAMPLING_PARAM_NAMES if (value := context.params.get(name)) not in (None, ())}
    try:
        SamplingParams().changed(settings)
    except RecordError as error:
        raise PadwiseError(f"{error}.") from error

    def start(checkpoint: "Checkpoint") -> Any:
        generator = padwise.Generator(
            checkpoint,
            max_batch_size,
            cache_gb=cache_gb,
            keep_prefixes=False,
            **options.keywords(shared, *options.ENGINE),
        )
        from padwise.jobs.generating import generate_rows

        return partial(generate_rows, generator, settings)

    inference.run(GENERATE, context.params, start, SAMPLING_PARAM_NAMES if row_settings else ())
