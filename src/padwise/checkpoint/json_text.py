"""Find or set one key in the text of a JSON config, and leave every other byte as it was."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

_SPACE = re.compile(r"[ \t\r\n]*")
_DECODER = json.JSONDecoder()


def with_value(text: str, path: Sequence[str], value: Any) -> str:
    """Return the text with a value set. `path` is the keys that lead to it, and only the last may be new."""
    opening = text.index("{")
    members = list(_members(text, opening))
    # A member is laid out as the first one is.
    lead = text[opening + 1 : _skip(text, opening + 1)] if members else "\n  "
    spans = {key: (start, end) for key, start, end in members}
    if path[0] in spans:
        start, end = spans[path[0]]
        new = with_value(text[start:end], path[1:], value) if path[1:] else _dumped(value, lead)
        return text[:start] + new + text[end:]
    member = f"{json.dumps(path[0], ensure_ascii=False)}: {_dumped(value, lead)}"
    if not members:
        return f"{text[:opening]}{{{lead}{member}\n{text[text.index('}') :]}"
    end = members[-1][2]
    return f"{text[:end]},{lead or ' '}{member}{text[end:]}"


def line_of(text: str, path: Sequence[str]) -> int:
    """Return the line of a key's value. For a key that is missing, return that of the object that it would be in."""
    at = max(text.find("{"), 0)
    with suppress(ValueError, IndexError, RecursionError, StopIteration):  # The file may be broken.
        for wanted in path:
            if text[at] == "{":
                at = next(start for key, start, _ in _members(text, at) if key == wanted)
    return text.count("\n", 0, at) + 1


def _members(text: str, opening: int) -> Iterator[tuple[str, int, int]]:
    """Yield each key of an object, and where its value starts and ends."""
    at = _skip(text, opening + 1)
    while text[at] != "}":
        key, at = _DECODER.raw_decode(text, at)
        start = _skip(text, _skip(text, at) + 1)
        end = _DECODER.raw_decode(text, start)[1]
        yield key, start, end
        at = _skip(text, end)
        at = _skip(text, at + 1) if text[at] == "," else at


def _skip(text: str, at: int) -> int:
    found = _SPACE.match(text, at)
    return found.end() if found else at


def _dumped(value: Any, lead: str) -> str:
    is_ids = isinstance(value, list) and all(isinstance(each, int) for each in value)
    if "\n" not in lead or is_ids:
        return json.dumps(value, ensure_ascii=False)
    return json.dumps(value, ensure_ascii=False, indent=2).replace("\n", lead)
