"""Check one cell's value, and bring it to the type that a record needs."""

import ast
import json
from collections.abc import Mapping
from typing import Any

from padwise.errors import RecordError
from padwise.records.columns import plain_name
from padwise.records.record import MAX_NESTING

TOO_DEEP = f"it is nested more than {MAX_NESTING} levels deep, which is the limit. Flatten it"

_ROLES = frozenset({"system", "user", "assistant", "tool"})
_ROLE_ALIASES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "ai", "model"), "assistant"),
    **dict.fromkeys(("observation", "function", "ipython"), "tool"),
}
_KEY_ALIASES = {"from": "role", "value": "content"}  # ShareGPT's names
_PLAIN_KEYS = frozenset({"role", "content"})


def as_text(value: object, column: str) -> str:
    if isinstance(value, str):
        return value
    if type(value) in (int, float) and value == value:
        return str(value)
    raise RecordError(f"{column!r} is {_described(value)}, and should be text")


def as_nested(value: Any, column: str) -> Any:
    """A list or an object, which CSV files and some exports hold as JSON or as Python's repr."""
    if not isinstance(value, str):
        return value.tolist() if hasattr(value, "tolist") else value
    for parse in (json.loads, ast.literal_eval):
        try:
            return check_nesting(parse(value))
        except RecordError:
            raise
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise RecordError(f"{column!r} is text that is not valid JSON, and should be a list")


def as_ids(value: object, column: str) -> list[int]:
    ids = as_nested(value, column)
    if not isinstance(ids, list | tuple) or not set(map(type, ids)) <= {int}:
        raise RecordError(f"{column!r} should be a flat list of integers")
    return list(ids)


def as_label(value: Any) -> Any:
    """A class label. A number that a CSV file holds as text is that number."""
    if isinstance(value, str):
        for number in (int, float):
            try:
                return number(value)
            except ValueError:
                continue
    return value


def as_messages(value: object, column: str) -> list[dict[str, Any]]:
    messages = as_nested(value, column)
    if not isinstance(messages, list | tuple) or not messages:
        raise RecordError(f"{column!r} is {_described(messages)}, and should be a list of messages")
    return [_as_message(message, number) for number, message in enumerate(messages, 1)]


def check_nesting(value: Any) -> Any:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list | tuple)]
        if not containers:
            return value
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    raise RecordError(TOO_DEEP)


def _as_message(given: Any, number: int) -> dict[str, Any]:
    is_plain = type(given) is dict and given.keys() == _PLAIN_KEYS and type(given["content"]) is str
    if is_plain and type(given["role"]) is str and given["role"] in _ROLES:
        return dict(given)
    if hasattr(given, "model_dump"):  # as the openai client returns them
        given = given.model_dump()
    if not isinstance(given, Mapping):
        raise RecordError(f"message {number} is {_described(given)}, and should have a role and a content")

    message = {}
    for key, value in given.items():
        name = _KEY_ALIASES.get(plain_name(key), plain_name(key))
        if value is not None and not (name == "tool_calls" and value == []):
            message[name if name in _PLAIN_KEYS else key] = value
    if not isinstance(message.get("role"), str):
        raise RecordError(f"message {number} has no role")
    role = plain_name(message["role"])
    message["role"] = _ROLE_ALIASES.get(role, role)

    if "tool_calls" in message:
        calls = message["tool_calls"] = as_nested(message["tool_calls"], "tool_calls")
        if not isinstance(calls, list | tuple) or not all(isinstance(call, Mapping) for call in calls):
            raise RecordError(f"the tool_calls of message {number} should be a list of objects")
    elif "content" not in message:
        raise RecordError(f"message {number} has no content")
    elif message["role"] != "tool" and not isinstance(message["content"], list):  # a tool may return any JSON
        message["content"] = as_text(message["content"], f"the content of message {number}")
    return message


def _described(value: object) -> str:
    if value is None or value != value:
        return "missing"
    if isinstance(value, list | tuple):
        return "a list" if value else "an empty list"
    return {dict: "an object", str: "text", bool: "true or false", bytes: "bytes"}.get(type(value), "a number")
