"""Turn a row of named values into a record."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import accumulate, cycle, pairwise
from typing import Any

from padwise.errors import RecordError
from padwise.records.columns import Fields, Shape, plain_name, recognise
from padwise.records.record import IGNORE_INDEX, LOSS_MASKS, Chat, Exchange, Packed, Preference, Record, Text, Tokenized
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
    names = ("input_ids", "labels", "token_type_ids", "attention_mask", "position_ids", *LOSS_MASKS)
    label = cells.get("label")
    given = {name: value for name in names if (value := cells.get(name)) is not None}
    if isinstance(given.get("labels"), int | float):  # a classifier's label, under the name that models take
        label = given.pop("labels")
    columns = {name: as_ids(value, name) for name, value in given.items()}
    length = len(columns["input_ids"])
    for name, values in columns.items():
        if len(values) != length and name != "labels":  # an encoder-decoder's labels have their own length
            raise RecordError(f"{name!r} has {len(values)} values, and 'input_ids' has {length}")
    for mask in (columns[name] for name in LOSS_MASKS if name in columns):
        labels = columns.get("labels", columns["input_ids"])
        columns["labels"] = [
            label if is_trained else IGNORE_INDEX for label, is_trained in zip(labels, mask, strict=False)
        ]

    def part(keep: list[int] | range) -> Tokenized:
        cut = {name: [v[i] for i in keep] if len(v) == length != len(keep) else v for name, v in columns.items()}
        return Tokenized(cut["input_ids"], cut.get("labels"), cut.get("token_type_ids"), as_label(label))

    if cells.get("seq_lengths") is not None:
        lengths = as_ids(cells.get("seq_lengths"), "seq_lengths")
        if sum(lengths) != length or min(lengths, default=0) < 1:
            raise RecordError(f"'seq_lengths' should be positive and add up to the {length} of 'input_ids'")
        if len(lengths) > 1:
            return Packed(tuple(part(range(*ends)) for ends in pairwise([0, *accumulate(lengths)])))
    mask = columns.get("attention_mask", [])
    real = [i for i, is_real in enumerate(mask) if is_real] if 0 in mask else range(length)
    positions = [columns["position_ids"][i] for i in real] if "position_ids" in columns else []
    if restarts := [i for i, (before, position) in enumerate(pairwise(positions), 1) if position <= before]:
        return Packed(tuple(part(real[start:end]) for start, end in pairwise([0, *restarts, len(real)])))
    return part(real)
