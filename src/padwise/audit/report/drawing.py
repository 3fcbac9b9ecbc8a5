"""Draw a batch token by token, exactly as `SafeTokenizer` and `Collator` build it."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from rich.text import Text

from padwise.batch_keys import IGNORE_INDEX
from padwise.batching.collator import Collator, Task
from padwise.batching.padding import Side
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.spec import build_spec
from padwise.encoding.example import Example
from padwise.encoding.images.opening import ImageOpener
from padwise.encoding.record_encoder import Plan, RecordEncoder
from padwise.errors import RecordError
from padwise.options import AllowControl
from padwise.records.record import Single
from padwise.terminal import MAX_WIDTH, cell, heading
from padwise.wording import count

_LINE_NAMES = {"input_ids": "id", "attention_mask": "mask", "position_ids": "position", "token_type_ids": "segment"}
_PART_NAMES = {"reasoning": "think", "call": "call"}
_NAME_WIDTH = 10
_MAX_PADS_DRAWN = 4
_MOST_DRAWN = 2**15  # tokens of one row


def draw_batch(
    checkpoint: Checkpoint,
    records: Sequence[tuple[str, Single]],
    *,
    task: Task | None,
    padding_side: Side | None,
    max_length: int | None,
    allow_control: AllowControl,
    use_template: bool,
    images: ImageOpener,
    width: int,
) -> Iterator[Text]:
    """Draw each record under its name. Without a `task`, the model's kind decides the task."""
    spec = build_spec(checkpoint)
    by_kind: dict[str, Task] = {"decoder": "causal", "encoder": "classify", "encoder-decoder": "generate"}
    task = task or (by_kind[spec.architecture.kind] if spec.architecture.generates else "classify")
    if task == "generate" and spec.architecture.kind != "decoder":
        padding_side = padding_side or "right"
    encoder = RecordEncoder(
        checkpoint, spec, allow_control=allow_control, use_template=use_template, images=images, decodes_images=True
    )

    plans: list[tuple[str, Plan]] = []
    for name, record in records:
        try:
            if task == "causal":
                plans += encoder.named_plans(name, record)
            else:
                plans.append((name, encoder.plan(record, training=False)))
        except RecordError as error:
            raise RecordError(f"{name}: {error}.") from error
    tokenized = encoder.tokenize([plan for _, plan in plans])
    examples = [
        encoder.assemble(plan, tokens, min(max_length or _MOST_DRAWN, _MOST_DRAWN))
        for (_, plan), tokens in zip(plans, tokenized, strict=True)
    ]
    collate = Collator(checkpoint, task, padding_side, return_tensors="np")
    batch = collate([{key: value for key, value in example.items() if key != "label"} for example in examples])

    def token(token_id: int) -> Text:
        is_control = token_id in encoder.control.ids.values()
        return cell(checkpoint.text_of(token_id) or "?", "bold magenta" if is_control else "")

    for index, ((name, plan), tokens, example) in enumerate(zip(plans, tokenized, examples, strict=True)):
        row = {key: batch[key][index].tolist() for key in (*_LINE_NAMES, "labels") if key in batch}
        trained = _trained(row) if task == "causal" else None
        yield heading(name, _summary(example, len(row["input_ids"]), trained, collate.padding_side))
        for fault in plan.texts[0].faults if plan.texts else ():
            yield cell(f"The chat template {fault}.", "yellow")
        first = row["attention_mask"].index(1) if example.input_ids else 0
        parts = {first + place: part for place, part in encoder.parts(plan, tokens).items()}
        pictures = {
            first + place.start: (len(place), name)
            for place, name in encoder.named_images(plan, tokens)
            if place.stop <= len(example.input_ids)
        }
        yield from _wrapped(_columns(row, trained, parts, pictures, token), width)
        if spec.architecture.kind == "encoder-decoder" and example.labels:
            answer = [[cell("answer", "dim"), cell("label", "dim")], *([token(i), cell(i)] for i in example.labels)]
            yield Text()
            yield from _wrapped(answer, width)


def _trained(row: Mapping[str, list[int]]) -> list[bool]:
    """Flag the trained columns. The loss skips the first, which nothing predicts."""
    return [column > 0 and label != IGNORE_INDEX for column, label in enumerate(row["labels"])]


def _summary(example: Example, width: int, trained: list[bool] | None, side: str) -> str:
    pads = width - len(example.input_ids)
    parts = [count(len(example.input_ids), "token")]
    parts += [] if trained is None else [f"{sum(trained):,} trained"]
    parts += [f"{count(pads, 'pad')} on the {side}"] if pads else []
    parts += [f"{example.truncated:,} cut"] if example.truncated else []
    return ", ".join(parts)


def _columns(
    row: Mapping[str, list[int]],
    trained: list[bool] | None,
    parts: Mapping[int, str],
    pictures: Mapping[int, tuple[int, str]],
    token: Callable[[int], Text],
) -> list[list[Text]]:
    """Make a column of line names, then one for each token. A long run of pads becomes its start and a count.

    `pictures` gives each image's length and name, by its first column. An image gets one column.
    """
    keys = [key for key in _LINE_NAMES if key in row]
    names = ["token", *(_LINE_NAMES[key] for key in keys)]
    names += ["trained"] if trained else []
    names += ["part"] if parts else []
    columns = [[cell(name, "dim") for name in names]]
    pads = drawn_to = 0
    for index, is_real in enumerate(row["attention_mask"]):
        if index < drawn_to:
            continue
        pads += not is_real
        if not is_real and pads > _MAX_PADS_DRAWN:
            if pads == _MAX_PADS_DRAWN + 1:
                rest = row["attention_mask"].count(0) - _MAX_PADS_DRAWN
                columns.append([cell(f"+{count(rest, 'pad')}", "dim"), *(Text() for _ in names[1:])])
            continue
        column = [token(row["input_ids"][index]), *(cell(row[key][index]) for key in keys)]
        if index in pictures:
            length, name = pictures[index]
            drawn_to = index + length
            column = [cell(name, "bold blue"), *(cell(_span_of(row[key][index:drawn_to])) for key in keys)]
        if trained:
            column.append(cell("yes", "green") if trained[index] else cell("-", "dim"))
        if parts:
            column.append(cell(_PART_NAMES[parts[index]], "cyan") if index in parts else Text())
        columns.append(column if is_real else [cell(each.plain, "dim") for each in column])
    return columns


def _span_of(values: Sequence[int]) -> str:
    return str(values[0]) if min(values) == max(values) else f"{min(values)}-{max(values)}"


def _wrapped(columns: list[list[Text]], width: int) -> Iterator[Text]:
    """Draw the columns in blocks that fit the width, and start each block with the line names."""
    names, *rest = columns
    blocks: list[list[tuple[list[Text], int]]] = [[]]
    used = _NAME_WIDTH
    for column in rest:
        size = max(each.cell_len for each in column) + 1
        if blocks[-1] and used + size > min(width, MAX_WIDTH):
            blocks.append([])
            used = _NAME_WIDTH
        blocks[-1].append((column, size))
        used += size
    for number, block in enumerate(blocks):
        if number:
            yield Text()
        for line in range(len(names)):
            cells = ((column[line], size) for column, size in [(names, _NAME_WIDTH), *block])
            yield Text.assemble(*(part for text, size in cells for part in (text, " " * (size - text.cell_len))))
