"""Turn a row of named values into a record."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

from padwise.errors import RecordError
from padwise.messages.normaliser import Normaliser
from padwise.messages.values import as_flag, as_nested, as_text, plain_name
from padwise.records.cells import Cells
from padwise.records.columns import PROMPTS, Fields, Shape, group_among, recognise
from padwise.records.record import (
    IGNORE_INDEX,
    LOSS_MASKS,
    Cell,
    Chat,
    Exchange,
    Group,
    Packed,
    Preference,
    Record,
    Text,
    Tokenized,
)
from padwise.records.unpacking import LAYOUT_COLUMNS, unpack_row

_TURNS = ("user", "assistant")
_COMPLETING = {"instruction": ("input", "context"), "question": ("context",), "prompt": ("input",)}
_LONG_ENOUGH_TO_BE_A_COPY = 20  # characters of an `input` that stands in its prompt already
_VERDICTS = {"-1": False, "-1.0": False, "bad": False, "rejected": False, "undesirable": False}


class ColumnUse(NamedTuple):
    used: tuple[str, ...]
    unused: Mapping[str, str]  # each with the start of its value
    settings: Mapping[str, Any]  # the values in the columns that `Fields.extras` names


def to_record(row: Any, fields: Fields) -> Record:
    """Raises `RecordError` if the row has no known shape, or a value of the wrong type."""
    return read_row(row, fields)[0]


def read_row(row: Any, fields: Fields) -> tuple[Record, ColumnUse | None]:
    if isinstance(row, str):
        return Text(row), None
    if isinstance(row, list):
        return _chat(Cells({"messages": row}), "messages"), None
    if not isinstance(row, Mapping):
        raise RecordError(f"it is {row!r:.40}, and should be an object with named values")
    cells = Cells(row)
    record = _record(cells, recognise(cells.columns, fields))
    if len(cells.used) == len(cells.row):
        return record, ColumnUse(tuple(cells.used), {}, {})
    if isinstance(record, Exchange | Chat):
        record = _with_verdict(cells, record)
    if isinstance(record, Exchange) and not fields.named and (group := group_among(cells.columns)):
        with suppress(RecordError):  # sampled answers beside the reference
            if isinstance(sampled := _record(cells, group), Group):
                record = Group((record, *sampled.sequences), has_reference=True)
    settings = cells.settings(fields.extras)
    return record, ColumnUse(tuple(cells.used), cells.unused(), settings)


def _with_verdict(cells: Cells, record: Exchange | Chat) -> Exchange | Chat:
    """KTO's label. A column of that name with any other value is left unused."""
    for name in ("label", "kto_tag"):
        used, label = dict(cells.used), cells.get(name)
        if (is_good := _VERDICTS.get(str(label).lower(), as_flag(label))) is not None:
            return replace(record, is_rejected=not is_good)
        cells.used = used
    return record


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


def _chat(cells: Cells, column: str) -> Chat:
    normaliser = Normaliser()
    messages = normaliser.messages(cells.get(column), column)
    if len(cells.row) == 1:
        return Chat(messages, repairs=frozenset(normaliser.repairs))
    return _with_other_columns(cells, normaliser, Chat(messages))


def _with_other_columns(cells: Cells, normaliser: Normaliser, chat: Chat) -> Chat:
    if chat.messages[0]["role"] != "system" and (system := cells.get("system") or cells.get("system_prompt")):
        first = normaliser.messages([{"role": "system", "content": system}], "system")
        chat = replace(chat, messages=[*first, *chat.messages], trained_from=chat.trained_from + 1)
    given = (value for name in ("tools", "functions") if (value := cells.get(name)) is not None)
    tools = normaliser.tools(next(given, None))
    variables = normaliser.plain(cells.nested("chat_template_kwargs", dict)) or None
    return replace(chat, tools=tools, variables=variables, repairs=frozenset(normaliser.repairs))


def _exchange(cells: Cells, asked: str, answered: str | None) -> Exchange | Chat:
    name, normaliser = plain_name(asked), Normaliser()
    prompt, answer = _messages_in(cells, asked, normaliser), answered and _messages_in(cells, answered, normaliser)
    history: list[Any] = []
    if prompt is None:
        text = cells.text(asked)
        for column in _COMPLETING.get(name, ()):  # such as Alpaca's `input`
            more = cells.text(column) if column != answered and cells.get(column) is not None else ""
            if more.strip() and not (name == "prompt" and len(more) >= _LONG_ENOUGH_TO_BE_A_COPY and more in text):
                text += f"\n\n{more}"
        history = cells.nested("history", list) or [] if name in ("instruction", "query") else []
        if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
            raise RecordError("'history' should be a list of pairs of a prompt and its answer")
        if not (answer or history or normaliser.tools(cells.get("tools"))):
            system = next((cells.text(each) for each in ("system", "system_prompt") if cells.get(each)), None)
            # A column called "prompt" is by custom written to be continued as it stands.
            return Exchange(text, answered and cells.text(answered), system, "" if name == "prompt" else "\n")
        texts = [*(as_text(each, "history") for pair in history for each in pair), text]
        prompt = [{"role": role, "content": each} for role, each in zip(cycle(_TURNS), texts)]
    answer = answer or ([{"role": "assistant", "content": cells.text(answered)}] if answered else [])
    chat = Chat([*prompt, *answer], trained_from=0 if history else len(prompt), add_generation_prompt=not answer)
    return _with_other_columns(cells, normaliser, chat)


def _messages_in(cells: Cells, column: str, normaliser: Normaliser) -> list[dict[str, Any]] | None:
    """For a column that takes either a text or messages. None if it holds a text."""
    value = cells.get(column)
    if isinstance(value, Cell) and value.startswith("[{"):
        with suppress(RecordError):
            return normaliser.messages(value, column)
    if isinstance(value, str | int | float | None):
        return None
    return normaliser.messages([value] if isinstance(value, Mapping) else value, column)


def _place_of_answer(place: str, answer: Any) -> str:
    """In a group, an answer may be an object that also has its score."""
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
    """A class label. A number that a CSV file holds as text is that number."""
    for number in (int, float, str) if isinstance(value, str) else ():
        with suppress(ValueError):
            return number(value)
    return value


def _as_ids(value: object, column: str) -> list[int]:
    ids = as_nested(value, column)
    if not isinstance(ids, list | tuple) or not set(map(type, ids)) <= {int}:
        has_null = isinstance(ids, list | tuple) and None in ids
        cause = f", and has null at index {ids.index(None)}, as the id of a token that is not set" if has_null else ""
        raise RecordError(f"{column!r} should be a flat list of integers{cause}")
    return list(ids)


def _tokenized(cells: Cells) -> Tokenized | Packed:
    names = ("input_ids", "labels", "shift_labels", "token_type_ids", "seq_lengths", *LAYOUT_COLUMNS, *LOSS_MASKS)
    label = cells.get("label")
    given = {name: value for name in names if (value := cells.get(name)) is not None}
    if isinstance(given.get("labels"), int | float):  # a classifier's label, under the name that models take
        label = given.pop("labels")
    columns = {name: _as_ids(value, name) for name, value in given.items()}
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
    """At least one, which is empty for a row of pads."""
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
