"""`padwise show`."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal

from typer import Argument, Option

from padwise.cli import options
from padwise.errors import DataError, PadwiseError, PadwiseWarning, RecordError
from padwise.records.reader import Row
from padwise.records.record import Chat, Single, Text, named_sequences
from padwise.records.source import Source

ShownTask = Literal["causal", "generate", "classify"]
Side = Literal["left", "right"]


@options.taking(*options.COLUMNS, *options.FILES, *options.IMAGES, *options.ENCODER, *options.MODEL)
def show(
    model: options.Model,
    texts: Annotated[list[str] | None, Argument(metavar="[TEXT]...", help="Texts, one for each row.")] = None,
    data: Annotated[str | None, Option(metavar="FILE", help="Take rows from this data.")] = None,
    row: Annotated[
        list[int] | None, Option(min=1, metavar="N", help="A row or document of --data, from 1. Repeatable.")
    ] = None,
    chat: Annotated[bool, Option("--chat", help="Read the texts as one chat: user, assistant, user...")] = False,
    task: Annotated[ShownTask | None, Option(help="What the batch is for; by default, what the model does.")] = None,
    padding_side: Annotated[Side | None, Option(help="By default, left for generate and else right.")] = None,
    max_length: Annotated[int | None, Option(min=1, metavar="N", help="Cut rows to this length.")] = None,
    **shared: Any,
) -> None:
    """Draw a batch, token by token.

    Shows each token with its id, its mask and its position, and whether it is trained. Reasoning and tool calls are
    marked, an image is drawn as one piece, and a chat that `pack` would split is drawn as each of its examples.
    """
    from padwise.audit.checks.token_files import documents_as_rows
    from padwise.audit.report.drawing import draw_batch
    from padwise.checkpoint.reading import read_checkpoint
    from padwise.encoding.images.opening import ImageOpener
    from padwise.records.token_files.token_file import open_token_files
    from padwise.terminal import print_trimmed

    if not (texts or data) or (row and not data):
        raise PadwiseError("There is nothing to show. Give TEXT, or --data FILE with --row N.")
    records: list[tuple[str, Single]] = [(f"text {n}", Text(text)) for n, text in enumerate(texts or (), 1)]
    if chat and texts:
        messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
        records = [("chat", Chat(messages, add_generation_prompt=len(texts) % 2 == 1))]
    source = Source.of([data], options.read_options(shared)) if data else None
    token_files = open_token_files(source.files, source.options.data_format) if source else []
    if source and not token_files:
        records += _picked(source.rows(), row or [1])

    checkpoint = read_checkpoint(model, **options.keywords(shared, *options.MODEL))
    if token_files:
        records += _picked(documents_as_rows(checkpoint, token_files[0], row or [1]), row or [1])
    console = options.console()
    drawing = draw_batch(
        checkpoint,
        records,
        task=task,
        padding_side=padding_side,
        max_length=max_length,
        width=console.width,
        allow_control=shared["allow_control"],
        use_template=not shared["no_template"],
        images=ImageOpener.of(options.keywords(shared, *options.IMAGES)),
    )
    print_trimmed(console, list(drawing))


def _picked(rows: Iterable[Row], numbers: Sequence[int]) -> Iterator[tuple[str, Single]]:
    """Yield the named sequences of the rows with these numbers, and read no further than the last of them."""
    found: dict[int, Row] = {}
    last = 0
    for row in rows:
        for note in row.notes:
            warnings.warn(note, PadwiseWarning, stacklevel=1)
        last = max(last, row.number)
        if row.number in numbers:
            found.setdefault(row.number, row)
        if found.keys() >= set(numbers):
            break
    for number in numbers:
        if number not in found:
            raise DataError(f"There is no row {number}: the last is row {last}.")
        if isinstance(record := found[number].record, RecordError):
            raise DataError(f"{found[number].file}, row {number}: {record}.")
        yield from (
            (f"row {number}, {name}" if name else f"row {number}", each) for name, each in named_sequences(record)
        )
