"""Tool calls and tool definitions, as any API writes them, in OpenAI's form."""

import re
from collections.abc import Mapping
from datetime import date, time
from typing import Any

from padwise.errors import RecordError
from padwise.messages.message import Repair
from padwise.messages.values import ArrowStruct, as_nested, described, parsed

_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_ARGUMENTS = ("arguments", "input", "parameters", "args", "kwargs")


class ToolNormaliser:
    """Normalises the tools and calls of one chat, and notes in `repairs` what it had to put right."""

    def __init__(self) -> None:
        self.repairs: set[Repair] = set()
        self.was_in_arrow = False  # though it no longer says which of its objects were structs

    def calls(self, value: Any, number: int) -> list[dict[str, Any]]:
        """Read the calls of message `number`: one or a list, each an object or its JSON."""
        calls = parsed(value) if isinstance(value, str) else as_nested(value, "tool_calls")
        return [self._call(call, number) for call in (calls if isinstance(calls, list | tuple) else [calls])]

    def calls_in_text(self, text: str, number: int) -> tuple[str, list[dict[str, Any]]]:
        """Part ShareGPT's text into the assistant's thoughts and its calls, which are JSON, perhaps in tags."""
        if parsed(text) is text and (tagged := _TAGGED_CALL.findall(text)):
            return _TAGGED_CALL.sub("", text).strip(), [call for each in tagged for call in self.calls(each, number)]
        thoughts, end, rest = text.partition("</think>")
        if end and text.lstrip().startswith("<think>"):
            return thoughts + end, self.calls(rest, number)
        return "", self.calls(text, number)

    def tools(self, value: Any) -> list[Any] | None:
        """Read a chat's tool definitions, or return None if it has none."""
        if value is None or (isinstance(value, str) and not value.strip()):
            return None
        tools = as_nested(value, "tools")
        if isinstance(tools, Mapping):
            tools = [tools]
        if not isinstance(tools, list | tuple | None):
            raise RecordError(f"'tools' is {described(tools)}, and should be a list")
        return [self._tool(tool) for tool in tools or ()] or None

    def plain(self, value: Any) -> Any:
        """Copy a value into dicts and lists, without the keys that Arrow added."""
        if isinstance(value, str | int | float | None):
            return value
        if isinstance(value, Mapping):
            is_filled = (self.was_in_arrow or isinstance(value, ArrowStruct)) and any(v is None for v in value.values())
            if is_filled:
                self.repairs.add(Repair.FILLED_NULLS)
            return {key: self.plain(item) for key, item in value.items() if item is not None or not is_filled}
        if isinstance(value, list | tuple):
            return list(map(self.plain, value))
        if isinstance(value, date | time):
            raise RecordError(
                f"it holds the date {value}, whose spelling was lost when `datasets` read it as a timestamp. "
                "Give padwise the JSON file, or store the arguments as strings"
            )
        if str(getattr(value, "dtype", "")).endswith("float32"):
            raise RecordError(
                "it holds a number that the data set's format rounded to 32 bits. Set the format after map"
            )
        return self.plain(value.tolist()) if hasattr(value, "tolist") else value

    def _call(self, given: Any, number: int) -> dict[str, Any]:
        call = function = _as_object(given)
        if call and call.get("function") is not None:
            function = _as_object(call["function"])
        if not call or not function or not isinstance(function.get("name"), str):
            raise RecordError(f"the tool_calls of message {number} should be a list of objects, each with a name")
        key = next((key for key in _ARGUMENTS if function.get(key) is not None), None)
        if key is None and (unknown := [name for name, item in function.items() if item and isinstance(item, Mapping)]):
            raise RecordError(f"a call in message {number} has {unknown[0]!r} and no 'arguments'. Rename that key")
        arguments = self._parsed(function[key], number) if key and isinstance(function[key], str) else None
        if arguments is None:
            self.repairs.add(Repair.OBJECT_ARGUMENTS)
            arguments = self.plain(function[key]) if key else {}
        own_keys = {"type", "function", "name", "index", *_ARGUMENTS}
        others = {name: self.plain(item) for name, item in call.items() if item is not None and name not in own_keys}
        function = {"name": function["name"], "arguments": arguments}
        return {**others, "type": "function", "function": function}

    def _parsed(self, text: str, number: int) -> Any:
        """Parse the object that `text` spells, even if it was encoded twice. Other text, such as code, stays text."""
        value = parsed(text) if text.strip() else {}
        if isinstance(value, str):
            value = parsed(value)
        if isinstance(value, dict | None):
            self.repairs.add(Repair.STRING_ARGUMENTS)
            return value or {}
        if text.lstrip().startswith(("{", "[")):
            raise RecordError(
                f"the arguments of a call in message {number}, {text!r:.40}, are no JSON object. Mend them"
            )
        return text

    def _tool(self, given: Any) -> Any:
        if callable(given):
            from transformers.utils import get_json_schema

            return get_json_schema(given)
        if (tool := _as_object(given)) is None:
            return given  # a description in prose, which some templates take
        tool = self.plain(tool)
        function = _as_object(tool.get("function"))
        if function is None and "name" in tool and tool.get("type") in (None, "function", "custom"):
            function, tool = {key: item for key, item in tool.items() if key != "type"}, {"type": "function"}
        if function is None:
            return tool
        function = {"parameters" if key == "input_schema" else key: item for key, item in function.items()}
        if schema := _as_object(function.get("parameters")):
            function["parameters"] = self._without_null_properties(schema)
        return {**tool, "function": function}

    def _without_null_properties(self, schema: Any) -> Any:
        """Drop a schema's null properties. A property is described by an object, so a null is Arrow's, even in JSON."""
        if not isinstance(schema, Mapping):
            return schema
        cleaned = {key: self._without_null_properties(item) for key, item in schema.items()}
        if isinstance(properties := cleaned.get("properties"), dict) and None in properties.values():
            self.repairs.add(Repair.FILLED_NULLS)
            cleaned["properties"] = {name: each for name, each in properties.items() if each is not None}
        return cleaned


def _as_object(value: Any) -> Mapping[str, Any] | None:
    value = parsed(value) if isinstance(value, str) else value
    value = value.model_dump(exclude_none=True) if hasattr(value, "model_dump") else value
    return value if isinstance(value, Mapping) else None
