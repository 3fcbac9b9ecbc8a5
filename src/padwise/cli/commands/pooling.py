"""`padwise embed` and `padwise classify`."""

from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Context, Option

import padwise
from padwise.cli import inference, options

if TYPE_CHECKING:
    from padwise.checkpoint.checkpoint import Checkpoint

MaxLength = Annotated[
    int | None, Option(min=1, metavar="N", help="Cut texts to N tokens; by default the model's limit.")
]
Prompt = Annotated[str | None, Option(metavar="TEXT", help="Put this before each text.")]
PromptName = Annotated[str | None, Option(metavar="NAME", help="One of the model's prompts, such as query.")]


@options.taking(*inference.OPTIONS)
def embed(
    context: Context,
    model: options.WholeModel,
    data: options.Data,
    output: Annotated[
        str, Option("--output", "-o", metavar="FILE", help="The .npy, .parquet, .jsonl or .csv file to write.")
    ],
    pooling: options.Pooling = None,
    normalize: Annotated[
        bool | None, Option(help="Scale to length 1, or do not; by default as the model does.")
    ] = None,
    prompt: Prompt = None,
    prompt_name: PromptName = None,
    task: Annotated[
        Literal["query", "document"] | None, Option(help="Use the model's prompt and length for this task.")
    ] = None,
    max_length: MaxLength = None,
    max_batch_tokens: options.MaxBatchTokens = None,
    **shared: Any,
) -> None:
    """Embed each row's text, with no padding.

    Writes a float32 array with a row for each; of NaN where one failed. A table has the column `embedding`.
    After a kill, the same command resumes.
    """
    from padwise.jobs.kinds import EMBED

    engine = options.keywords(context.params, "max_length", "max_batch_tokens", *options.ENGINE)

    def start(checkpoint: "Checkpoint") -> Any:
        embedder = padwise.Embedder(checkpoint, pooling, normalize=normalize, **engine)
        from padwise.jobs.pooling import embed_rows

        return partial(embed_rows, embedder, prompt=prompt, prompt_name=prompt_name, task=task)

    inference.run(EMBED, context.params, start)


@options.taking("pair_field", *inference.OPTIONS)
def classify(
    context: Context,
    model: options.WholeModel,
    data: options.Data,
    output: options.TableOutput,
    prompt: Prompt = None,
    prompt_name: PromptName = None,
    aggregation: Annotated[
        Literal["none", "simple", "first", "max", "average"] | None,
        Option(help="How a token classifier's labels become entities; by default simple."),
    ] = None,
    stride: Annotated[
        int | None, Option(min=0, metavar="N", help="Find a long text's entities in windows that share N tokens.")
    ] = None,
    max_length: MaxLength = None,
    max_batch_tokens: options.MaxBatchTokens = None,
    **shared: Any,
) -> None:
    """Classify each row's text, score its pair with a reranker, or find its entities.

    Writes a line for each row, with its label and scores, or its entities. After a kill, the same command resumes.
    """
    from padwise.jobs.kinds import CLASSIFY

    engine = options.keywords(context.params, "max_length", "max_batch_tokens", *options.ENGINE)

    def start(checkpoint: "Checkpoint") -> Any:
        classifier = padwise.Classifier(checkpoint, aggregation=aggregation, stride=stride, **engine)
        from padwise.jobs.pooling import classify_rows

        return partial(classify_rows, classifier, prompt=prompt, prompt_name=prompt_name)

    inference.run(CLASSIFY, context.params, start)
