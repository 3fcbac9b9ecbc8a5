"""Whether the tool calls in a rendered chat parse back to what went in."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from padwise.messages.message import Message

_OBJECT_START = re.compile(r'\{\s*["}]')
_decode = json.JSONDecoder().raw_decode


def has_garbled_call(text: str, messages: Iterable[Message]) -> bool:
    """Tell whether a call's arguments are missing from the text, for a template that writes them as JSON."""
    calls = (call["function"]["arguments"] for message in messages for call in message.get("tool_calls", ()))
    as_json = (json.dumps(each, ensure_ascii=False, default=str) for each in calls if isinstance(each, dict) and each)
    missing = [json.loads(each) for each in as_json if each not in text]
    for found in _objects_in(text) if missing else ():
        missing = [each for each in missing if each != found]
    return bool(missing)


def _objects_in(text: str) -> Iterator[Any]:
    for start in _OBJECT_START.finditer(text):
        with suppress(ValueError, RecursionError):
            yield _decode(text, start.start())[0]
