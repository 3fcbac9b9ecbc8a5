"""`padwise score`."""

from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

import padwise
from padwise.cli import inference, options

if TYPE_CHECKING:
    from padwise.checkpoint.checkpoint import Checkpoint


@options.taking(
    "prompt_field", "completion_field", "messages_field", "no_template", "chat_template", *inference.OPTIONS
)
def score(
    context: Context,
    model: options.WholeModel,
    data: options.Data,
    output: options.TableOutput,
    logprobs: Annotated[
        bool, Option("--logprobs", help="Also give each scored token's id and log-probability.")
    ] = False,
    max_length: Annotated[
        int | None, Option(min=1, metavar="N", help="Score longer rows in windows of N tokens; by default the context.")
    ] = None,
    stride: Annotated[
        int | None, Option(min=1, metavar="N", help="The new tokens in each later window; by default half of it.")
    ] = None,
    max_batch_tokens: Annotated[
        int | None,
        Option(min=1, metavar="N", help="The most tokens in one call of the model; by default 512, or 4,096 on a GPU."),
    ] = None,
    pair_field: Annotated[
        str | None, Option(metavar="COLUMN", help="The column of continuations, which are scored after the text.")
    ] = None,
    **shared: Any,
) -> None:
    """Give each row's log-probability, and the perplexity of all.

    It scores all of a text, the answer to a prompt, or a chat's assistant turns. A row with several answers gets a
    score for each, and its prompt is computed once. After a kill, the same command resumes.
    """
    from padwise.jobs.kinds import SCORE

    engine = options.keywords(context.params, "max_length", "stride", *options.ENGINE)

    def start(checkpoint: "Checkpoint") -> Any:
        scorer = padwise.Scorer(checkpoint, max_step_tokens=max_batch_tokens, **engine)
        from padwise.jobs.scoring import score_rows

        return partial(score_rows, scorer, gives_each_token=logprobs)

    inference.run(SCORE, context.params, start)
