"""`padwise show`."""

from enum import Enum
from typing import Annotated

from typer import Argument, Option

from padwise.cli import options
from padwise.errors import PadwiseError
from padwise.records.columns import Fields
from padwise.records.reader import pick_rows, read_rows
from padwise.records.record import Chat, Single, Text


class ShownTask(str, Enum):
    causal = "causal"
    generate = "generate"
    classify = "classify"


class Side(str, Enum):
    left = "left"
    right = "right"


def show(
    model: options.Model,
    texts: Annotated[list[str] | None, Argument(metavar="[TEXT]...", help="Texts, one for each row.")] = None,
    data: Annotated[str | None, Option(metavar="FILE", help="Take rows from this data.")] = None,
    row: Annotated[list[int] | None, Option(min=1, metavar="N", help="A row of --data, from 1. Repeatable.")] = None,
    chat: Annotated[bool, Option("--chat", help="Read the texts as one chat: user, assistant, user...")] = False,
    task: Annotated[ShownTask | None, Option(help="What the batch is for; by default, what the model does.")] = None,
    padding_side: Annotated[Side | None, Option(help="By default, left for generate and else right.")] = None,
    max_length: Annotated[int | None, Option(min=1, metavar="N", help="Cut rows to this length.")] = None,
    text_field: options.TextField = None,
    pair_field: options.PairField = None,
    prompt_field: options.PromptField = None,
    completion_field: options.CompletionField = None,
    messages_field: options.MessagesField = None,
    encoding: options.Encoding = None,
    no_template: options.NoTemplate = False,
    allow_control: options.AllowControl = None,
    revision: options.Revision = None,
    tokenizer: options.Tokenizer = None,
    chat_template: options.ChatTemplate = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Draw a batch, token by token.

    Shows each token with its id, its mask and its position, and whether it is trained.
    """
    from padwise.audit.report.drawing import draw_batch
    from padwise.audit.report.terminal import print_trimmed
    from padwise.checkpoint.reading import read_checkpoint

    if not (texts or data) or (row and not data):
        raise PadwiseError("There is nothing to show. Give TEXT, or --data FILE with --row N.")
    records: list[tuple[str, Single]] = [(f"text {n}", Text(text)) for n, text in enumerate(texts or (), 1)]
    if chat and texts:
        messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
        records = [("chat", Chat(messages, add_generation_prompt=len(texts) % 2 == 1))]
    if data:
        fields = Fields(text_field, pair_field, prompt_field, completion_field, messages_field)
        records += pick_rows(read_rows(data, fields, encoding), row or [1])

    checkpoint = read_checkpoint(
        model, tokenizer=tokenizer, chat_template=chat_template, revision=revision, trust_remote_code=trust_remote_code
    )
    console = options.console()
    drawing = draw_batch(
        checkpoint,
        records,
        task=task.value if task else None,
        padding_side=padding_side.value if padding_side else None,
        max_length=max_length,
        allow_control=allow_control,
        use_template=not no_template,
        width=console.width,
    )
    print_trimmed(console, list(drawing))
