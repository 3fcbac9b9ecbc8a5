"""Turn a row of named values into a record."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import cycle
from typing import Any

import numpy as np

from padwise.errors import RecordError
from padwise.records.columns import Fields, Shape, plain_name, recognise
from padwise.records.record import LOSS_MASKS, Chat, Exchange, Packed, Preference, Record, Text, Tokenized
from padwise.records.unpacking import LAYOUT_COLUMNS, unpack_row
from padwise.records.values import as_ids, as_label, as_messages, as_nested, as_text

_TURNS = ("user", "assistant")


class _Cells:
    """A row's values, by names in any letter case."""

    def __init__(self, row: Mapping[str, Any]) -> None:
        self._row = {key: value for key, value in row.items() if value is not None}
        self.columns = tuple(self._row)
        self._plain: dict[str, list[str]] = {}
        for column in self.columns:
            self._plain.setdefault(plain_name(column), []).append(column)

    def get(self, name: str) -> Any:
        if name in self._row:
            return self._row[name]
        match self._plain.get(plain_name(name), []):
            case [column]:
                return self._row[column]
            case [first, second, *_]:
                raise RecordError(f"the columns {first!r} and {second!r} have the same name. Rename one")
        column, *steps = name.split(".")
        value = self.get(column) if steps else None
        for step in steps:
            value = as_nested(value, column)
            if isinstance(value, list) and step.isdecimal():
                value = value[int(step)] if int(step) < len(value) else None
            else:
                value = value.get(step) if isinstance(value, Mapping) else None
        return value

    def text(self, name: str) -> str:
        return as_text(self.get(name), name)

    def nested(self, name: str, kind: type) -> Any:
        """An optional list or object; an empty cell means none."""
        value = self.get(name)
        if value is None or (isinstance(value, str) and not value.strip()):
            return None
        value = as_nested(value, name)
        if not isinstance(value, kind):
            raise RecordError(f"{name!r} should be {'a list' if kind is list else 'an object'}")
        return value or None


def to_record(row: Any, fields: Fields) -> Record:
    """Raises `RecordError` if the row has no known shape, or a value of the wrong type."""
    if isinstance(row, str):
        return Text(row)
    if isinstance(row, list):
        return Chat(as_messages(row, "the row"))
    if not isinstance(row, Mapping):
        raise RecordError(f"it is {row!r:.40}, and should be an object with named values")
    cells = _Cells(row)
    shape = recognise(cells.columns, fields)
    match shape.name:
        case "text":
            label = cells.get("labels" if cells.get("label") is None else "label")
            return Text(cells.text(shape.first), shape.second and cells.text(shape.second), as_label(label))
        case "chat":
            return _chat(cells, as_messages(cells.get(shape.first), shape.first))
        case "exchange":
            return _exchange(cells, shape)
        case "preference":
            return Preference(_side(cells, "chosen"), _side(cells, "rejected"))
        case "tokenized":
            return _tokenized(cells)


def extras_of(row: Any, names: Collection[str]) -> dict[str, Any]:
    """The row's values in these columns. What a CSV file holds as text is read as JSON, where it is that."""
    cells = row.items() if isinstance(row, Mapping) else ()
    extras = {plain_name(name): value for name, value in cells if plain_name(name) in names and value not in (None, "")}
    for name, value in extras.items():
        with suppress(ValueError, TypeError, RecursionError):
            extras[name] = value if name == "stop" and value[:2] != '["' else json.loads(value)
    # pandas writes a column of whole numbers with gaps as 3.0.
    return {name: int(v) if isinstance(v, float) and v.is_integer() else v for name, v in extras.items()}


def _chat(cells: _Cells, messages: list[dict[str, Any]], trained_from: int = 0, *, prompt_only: bool = False) -> Chat:
    if len(cells.columns) == 1:
        return Chat(messages, add_generation_prompt=prompt_only)
    if (system := _system(cells)) and messages[0]["role"] != "system":
        messages, trained_from = [{"role": "system", "content": system}, *messages], trained_from + 1
    return Chat(
        messages, cells.nested("tools", list), cells.nested("chat_template_kwargs", dict), trained_from, prompt_only
    )


def _system(cells: _Cells) -> str | None:
    return next((cells.text(name) for name in ("system", "system_prompt") if cells.get(name)), None)


def _exchange(cells: _Cells, shape: Shape) -> Exchange | Chat:
    prompt, answer = cells.get(shape.first), cells.get(shape.second) if shape.second else None
    if isinstance(prompt, list) or isinstance(answer, list | Mapping):
        asked = _turns(prompt, shape.first, "user")
        answered = _turns(answer, shape.second, "assistant") if shape.second else []
        return _chat(cells, asked + answered, len(asked), prompt_only=not answered)

    name = plain_name(shape.first)
    text = cells.text(shape.first)
    if name in ("instruction", "question"):  # Alpaca's `input` and a `context` complete it
        columns = ("input", "context") if name == "instruction" else ("context",)
        more = (cells.text(column) for column in columns if cells.get(column) is not None)
        text = "\n\n".join([text, *(part for part in more if part.strip())])
    if name == "instruction" and shape.second and (history := cells.nested("history", list)):
        if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
            raise RecordError("'history' should be a list of pairs of a prompt and its answer")
        texts = [*(as_text(each, "history") for pair in history for each in pair), text, cells.text(shape.second)]
        return _chat(cells, [{"role": role, "content": each} for role, each in zip(cycle(_TURNS), texts)])
    # A column called "prompt" is by custom written to be continued as it stands.
    return Exchange(text, shape.second and cells.text(shape.second), _system(cells), "" if name == "prompt" else "\n")


def _turns(value: Any, column: str, role: str) -> list[dict[str, Any]]:
    if isinstance(value, list | Mapping):
        return as_messages(value if isinstance(value, list) else [value], column)
    return [{"role": role, "content": as_text(value, column)}]


def _side(cells: _Cells, side: str) -> Text | Exchange | Chat:
    value = cells.get(side)
    is_whole_chat = isinstance(value, list) and any(m["role"] == "user" for m in as_messages(value, side))
    if is_whole_chat:
        return _chat(cells, as_messages(value, side))
    prompts = ("prompt", "question", "instruction", "messages", "conversations", "input")
    prompt = next((name for name in prompts if cells.get(name) is not None), None)
    return _exchange(cells, Shape("exchange", prompt, side)) if prompt else Text(cells.text(side))


def _tokenized(cells: _Cells) -> Tokenized | Packed:
    names = ("input_ids", "labels", "token_type_ids", "seq_lengths", *LAYOUT_COLUMNS, *LOSS_MASKS)
    label = cells.get("label")
    given = {name: value for name in names if (value := cells.get(name)) is not None}
    if isinstance(given.get("labels"), int | float):  # a classifier's label, under the name that models take
        label = given.pop("labels")
    columns = {name: as_ids(value, name) for name, value in given.items()}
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
            as_label(label),
        )
        for part in _sequences(columns, seq_lengths)
    )
    return Packed(sequences) if len(sequences) > 1 else sequences[0]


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
