"""Turn a row of named values into a record."""

import reprlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import cycle
from typing import Any

import numpy as np

from padwise.batch_keys import IGNORE_INDEX, LOSS_MASKS, PER_TOKEN
from padwise.errors import RecordError
from padwise.messages.media import require_no_media
from padwise.messages.normaliser import Normaliser
from padwise.messages.values import as_text, parsed, plain_name
from padwise.records.cells import Cells
from padwise.records.columns import PROMPTS, Fields, Shape, group_among, recognise
from padwise.records.images import require_no_other_images, with_images_of_row
from padwise.records.other_masks import unapplied_mask
from padwise.records.printed import from_text, require_not_printed, spells_messages, unreadable_messages
from padwise.records.record import (
    Cell,
    Chat,
    Exchange,
    Group,
    Packed,
    Preference,
    Record,
    Text,
    Tokenized,
    sequences_of,
)
from padwise.records.rollouts import read_rollout
from padwise.records.unpacking import unpack_row
from padwise.records.unread import ColumnUse, Content, content_among, require_whole_prompt

_TURNS = ("user", "assistant")
_PARTS_OF_A_PROMPT = ("input", "context")  # which follow it, as Alpaca's `input` does
_LONG_ENOUGH_TO_BE_A_COPY = 20  # characters of such a part that stands in its prompt already
_BAD_OR_A_CLASS = frozenset({"0", "0.0", "-1", "-1.0", "bad", "rejected", "undesirable"})
_GOOD = frozenset({"true", "1", "1.0", "good", "chosen", "desirable", ""})  # an empty cell marks nothing


def to_record(row: Any, fields: Fields) -> Record:
    """Read a row. Raise `RecordError` for an unknown shape, a value of the wrong type or an unread part of a prompt."""
    record, columns = read_row(row, fields)
    require_whole_prompt(record, columns)
    return record


def read_row(row: Any, fields: Fields, folder: str | None = None) -> tuple[Record, ColumnUse | None]:
    """Read a row, and say which of its columns were read. The paths of its images start from `folder`."""
    if isinstance(row, str):
        return Text(row), None
    if isinstance(row, list):
        if row and isinstance(row[0], str | int | float | None) and not str(row[0]).lstrip().startswith("{"):
            raise RecordError(
                "it is a list of values without the names of their columns, as pandas writes for orient='values'. "
                "Write an object for each row, as to_json(orient='records', lines=True) does"
            )
        cells = Cells({"messages": row})
        return with_images_of_row(_chat(cells, "messages"), cells, folder), None
    if not isinstance(row, Mapping):
        raise RecordError(f"it is {row!r:.40}, and should be an object with named values")
    cells = Cells(row)
    record = _record(cells, recognise(cells.columns, fields))
    if len(cells.used) == len(cells.row):
        return with_images_of_row(record, cells, folder), ColumnUse(tuple(cells.used), {}, {})
    if isinstance(record, Exchange | Chat) and _is_marked_bad(cells):
        record = replace(record, is_rejected=True)
    if isinstance(record, Exchange) and not fields.named and (group := group_among(cells.columns)):
        with suppress(RecordError):  # sampled answers beside the reference
            if isinstance(sampled := _record(cells, group), Group):
                record = Group((record, *sampled.sequences), has_reference=True)
    record = with_images_of_row(record, cells, folder)
    settings = cells.settings(fields.extras)
    unused = cells.unused()
    first = sequences_of(record)[0]
    if not isinstance(record, Text):  # which may be wanted alone, as a caption is
        require_no_media(unused, "it")
        require_no_other_images(unused)
    content = {} if fields.named or isinstance(first, Tokenized) else content_among(unused, record)
    if isinstance(first, Tokenized) and (mask := unapplied_mask({**unused, **(first.stored or {})})):
        content[mask] = Content.MASK
    if "label" in cells.by_name and "kto_tag" not in cells.by_name and isinstance(first, Exchange | Chat):
        labels = (name for name in cells.by_name["label"] if name in unused)
        content |= {name: Content.VERDICT for name in labels if _word_in(unused[name]) in _BAD_OR_A_CLASS}
    starts = {name: _start_of(value) for name, value in unused.items()}
    return record, ColumnUse(tuple(cells.used), starts, settings, content)


def _start_of(value: Any) -> str:
    return str(value)[:200] if isinstance(value, (str, int, float)) else reprlib.repr(value)


def _word_in(value: Any) -> str:
    return str(value).strip().lower()


def _is_marked_bad(cells: Cells) -> bool:
    """Read KTO's verdict. A `label` is one only if it is true or false, since a number or a word may be a class."""
    if (tag := cells.get("kto_tag")) is not None:
        if (word := _word_in(tag)) not in ("false", *_BAD_OR_A_CLASS, *_GOOD):
            raise RecordError(f"its 'kto_tag' is {tag!r:.40}, and should be true or false")
        return word not in _GOOD
    is_flag = "label" in cells.by_name and _word_in(cells.peek("label")) in ("true", "false")
    return is_flag and _word_in(cells.get("label")) == "false"


def _record(cells: Cells, shape: Shape) -> Record:
    match shape.name:
        case "text":
            text, pair = cells.text(shape.first), shape.second and cells.text(shape.second)
            return Text(text, pair, _as_label(cells.get("labels" if cells.get("label") is None else "label")))
        case "chat":
            return _chat(cells, shape.first)
        case "exchange":
            return _exchange(cells, shape.first, shape.second)
        case "preference":
            return _preference(cells, shape.first, str(shape.second))
        case "group":
            if not (answers := cells.nested(str(shape.second), list)):
                return _exchange(cells, shape.first, None)
            places = (_place_of_answer(f"{shape.second}.{index}", answer) for index, answer in enumerate(answers))
            return Group(tuple(_exchange(cells, shape.first, place) for place in places))
        case "tokenized":
            return _tokenized(cells)
        case "rollout":
            return read_rollout(cells, shape.first, str(shape.second))


def _chat(cells: Cells, column: str) -> Chat:
    normaliser = Normaliser()
    messages = normaliser.messages(from_text(cells.get(column), column), column)
    if len(cells.row) == 1:
        return Chat(messages, repairs=frozenset(normaliser.repairs))
    return _with_other_columns(cells, normaliser, Chat(messages))


def _with_other_columns(cells: Cells, normaliser: Normaliser, chat: Chat) -> Chat:
    if chat.messages[0]["role"] != "system" and (system := cells.get("system") or cells.get("system_prompt")):
        first = normaliser.messages([{"role": "system", "content": system}], "system")
        chat = replace(chat, messages=[*first, *chat.messages], trained_from=chat.trained_from + 1)
    given = (value for name in ("tools", "functions") if (value := cells.get(name)) is not None)
    tools = normaliser.tools(from_text(next(given, None), "tools"))
    variables = normaliser.plain(cells.nested("chat_template_kwargs", dict)) or None
    return replace(chat, tools=tools, variables=variables, repairs=frozenset(normaliser.repairs))


def _exchange(cells: Cells, asked: str, answered: str | None) -> Exchange | Chat:
    name, normaliser = plain_name(asked), Normaliser()
    prompt = _messages_in(cells, asked, normaliser)
    answer = answered and _messages_in(cells, answered, normaliser, may_be_json=prompt is None)
    history = _history(cells, normaliser) if "history" in cells.by_name else []
    if prompt is None:
        text = cells.text(asked)
        for column in _PARTS_OF_A_PROMPT if name in PROMPTS and len(cells.row) > 1 + bool(answered) else ():
            if column not in (name, plain_name(answered)) and isinstance(cells.peek(column), str | int | float):
                require_not_printed(cells.peek(column), column)
                more = cells.text(column)
                # Trainers join an instruction's or a question's parts whatever they hold.
                may_be_copy = name not in ("instruction", "question") and len(more) >= _LONG_ENOUGH_TO_BE_A_COPY
                if more.strip() and not (may_be_copy and more in text):
                    text += f"\n\n{more}"
        has_tools = "tools" in cells.by_name and normaliser.tools(from_text(cells.get("tools"), "tools"))
        if not (answer or history or has_tools):
            system = next((cells.text(each) for each in ("system", "system_prompt") if cells.get(each)), None)
            # A column called "prompt" is by custom written to be continued as it stands.
            return Exchange(text, answered and cells.text(answered), system, "" if name == "prompt" else "\n")
        prompt = [{"role": "user", "content": text}]
    elif history and (prompt[0]["role"] == "system" or len(prompt) > 1):
        history = []  # the messages have a beginning of their own, so the column is a copy, or is refused as unread
        cells.used = {column: None for column in cells.used if plain_name(column) != "history"}
    answer = answer or ([{"role": "assistant", "content": cells.text(answered)}] if answered else [])
    messages = [*history, *prompt, *answer]
    chat = Chat(messages, trained_from=0 if history and answer else len(messages) - len(answer))
    return _with_other_columns(cells, normaliser, replace(chat, add_generation_prompt=not answer))


def _history(cells: Cells, normaliser: Normaliser) -> list[dict[str, Any]]:
    """Read the earlier turns, given as messages or as pairs of a prompt and its answer. Prose is left unread."""
    given = cells.peek("history")
    if isinstance(given, int | float) or (isinstance(given, str) and not given.lstrip().startswith(("[", "array("))):
        return []
    turns = [each.tolist() if hasattr(each, "tolist") else each for each in cells.nested("history", list) or ()]
    if turns and all(isinstance(each, Mapping) for each in turns):
        return normaliser.messages(turns, "history")
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in turns):
        raise RecordError("'history' should be a list of messages, or of pairs of a prompt and its answer")
    texts = (as_text(each, "history") for pair in turns for each in pair)
    return [{"role": role, "content": text} for role, text in zip(cycle(_TURNS), texts)]


def _messages_in(
    cells: Cells, column: str, normaliser: Normaliser, *, may_be_json: bool = False
) -> list[dict[str, Any]] | None:
    """Read the messages in a column that takes either messages or a text. Return None if it holds a text.

    With `may_be_json`, messages in JSON are a text that the model is to write, unless the file can hold no lists.
    """
    value = cells.get(column)
    if isinstance(value, str) and spells_messages(value):
        given = from_text(value, column)
        if may_be_json and given is not value and not isinstance(value, Cell):
            return None
        if given is value and (given := parsed(value)) is value:
            raise unreadable_messages(column)
        value = given
    elif isinstance(value, str) and value.startswith("["):
        require_not_printed(value, column)
        with suppress(RecordError):  # such as pairs of turns, which have no key for the role
            return normaliser.messages(value, column) if isinstance(value, Cell) and value.startswith("[{") else None
    if isinstance(value, str | int | float | None):
        return None
    return normaliser.messages([value] if isinstance(value, Mapping) else value, column)


def _place_of_answer(place: str, answer: Any) -> str:
    """Return the dotted name of an answer in a group, where it may be in an object that also has its score."""
    keys = answer.keys() if isinstance(answer, Mapping) and "role" not in answer else ()
    return next((f"{place}.{key}" for key in ("response", "completion", "text", "content") if key in keys), place)


def _preference(cells: Cells, chosen: str, rejected: str) -> Preference:
    if chosen == "preferred_output":  # OpenAI keeps the prompt and the tools under "input"
        asked = cells.nested("input", dict) or {}
        cells = Cells({**asked, chosen: cells.get(chosen), rejected: cells.get(rejected)})
    better = _side(cells, chosen)
    if chosen == "messages" and rejected == "rejected_response" and isinstance(better, Chat):
        last_question = max((n for n, message in enumerate(better.messages) if message["role"] == "user"), default=-1)
        other = _messages_in(cells, rejected, Normaliser()) or [{"role": "assistant", "content": cells.text(rejected)}]
        return Preference(better, replace(better, messages=[*better.messages[: last_question + 1], *other]), True)
    return Preference(better, _side(cells, rejected), is_also_chat=chosen in ("messages", "response"))


def _side(cells: Cells, side: str) -> Text | Exchange | Chat:
    if any(message["role"] == "user" for message in _messages_in(cells, side, Normaliser()) or ()):
        return _chat(cells, side)
    prompt = next((name for name in PROMPTS if cells.get(name) is not None), None)
    return _exchange(cells, prompt, side) if prompt else Text(cells.text(side))


def _as_label(value: Any) -> Any:
    """Read a class label. A number that a CSV file holds as text is that number."""
    for number in (int, float, str) if isinstance(value, str) else ():
        with suppress(ValueError):
            return number(value)
    return value


def _tokenized(cells: Cells) -> Tokenized | Packed:
    label = cells.get("label")
    given = {name: value for name in (*PER_TOKEN, "seq_lengths") if (value := cells.get(name)) is not None}
    if isinstance(given.get("labels"), int | float):  # a classifier's label, under the name that models take
        label = given.pop("labels")
    columns = {name: cells.ids(name) for name in given}
    stored = dict(columns)
    if shifted := columns.pop("shift_labels", None):  # which a model reads in place of the labels
        columns["labels"] = [IGNORE_INDEX, *shifted[:-1]]
        if shifted[-1] != IGNORE_INDEX:  # the last target is a token that the inputs lack
            last = {name: values[-1] + (name == "position_ids") for name, values in columns.items() if values}
            last |= dict.fromkeys(("input_ids", "labels"), shifted[-1])
            columns = {n: each if n == "seq_lengths" else [*each, last[n]] for n, each in columns.items() if each}
    seq_lengths, length = columns.pop("seq_lengths", None), len(columns["input_ids"])
    # An encoder-decoder's labels have their own length.
    answer = columns.pop("labels") if len(columns.get("labels", columns["input_ids"])) != length else None
    for name, values in columns.items():
        if len(values) != length:
            raise RecordError(f"{name!r} has {len(values)} values, and 'input_ids' has {length}")
    sequences = tuple(
        Tokenized(
            part["input_ids"],
            part.get("labels") if answer is None else answer,
            part.get("token_type_ids"),
            _as_label(label),
            stored,
        )
        for part in _sequences(columns, seq_lengths)
    )
    return Packed(sequences, stored) if len(sequences) > 1 else sequences[0]


def _sequences(columns: dict[str, list[int]], seq_lengths: list[int] | None) -> list[dict[str, list[int]]]:
    """Part a row into its sequences. A row of pads gives one that is empty."""
    has_plain_mask = set(columns.get("attention_mask", ())) <= {1}
    if has_plain_mask and seq_lengths is None and columns.keys().isdisjoint(("position_ids", "seq_idx", *LOSS_MASKS)):
        return [columns]  # the usual row, which making arrays would slow down
    try:
        arrays = {name: np.array(values, np.int64) for name, values in columns.items()}
        unpacked = unpack_row(arrays, None if seq_lengths is None else np.array(seq_lengths, np.int64))
    except OverflowError as error:
        raise RecordError("it holds a number that is too large to be an id, a position or a length") from error
    parts = unpacked.sequences() or [dict(unpacked.columns)]
    return [{name: values.tolist() for name, values in part.items()} for part in parts]
