"""Read the messages of OpenAI's and Anthropic's APIs, ShareGPT, TRL, LLaMA-Factory, axolotl and ms-swift."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from padwise.errors import RecordError
from padwise.messages.images import PART_KEYS, TAG, holds_image, image_part, listed_images, with_images
from padwise.messages.media import is_media_name, require_no_media, why_not_taken
from padwise.messages.message import REASONING, REASONING_NAMES, Repair
from padwise.messages.tools import ToolNormaliser
from padwise.messages.values import as_flag, as_nested, as_text, described, parsed, plain_name

_ROLES = frozenset({"system", "user", "assistant", "tool"})
_CALL = "tool_call"  # the role of a message that is only a call
_ROLE_ALIASES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "ai", "model"), "assistant"),
    **dict.fromkeys(("observation", "observations", "function", "ipython"), "tool"),
    **dict.fromkeys(("tool_response", "function_response", "function-response"), "tool"),
    **dict.fromkeys(("function_call", "function-call"), _CALL),
}
_KEY_ALIASES = {"from": "role", "value": "content", "role": "role", "content": "content"}
_PLAIN_KEYS = frozenset({"role", "content"})
# With 0 or false in one of these, OpenAI, LLaMA-Factory, axolotl or ms-swift leaves a turn out of the loss.
_LOSS_KEYS = ("weight", "loss_weight", "train", "training", "loss", "loss_scale")
_RANGES_OF_TEXT = ("train_detail", "training_detail")
_RANGES_OF_REASONING = ("reasoning_training_detail",)
_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")


@dataclass
class _Content:
    """What one message holds, by kind."""

    said: Any = None
    reasoning: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[dict[str, Any]] = field(default_factory=list)  # which Anthropic puts in the user's message
    weights: set[float] = field(default_factory=set)  # of its parts, in the loss


class Normaliser(ToolNormaliser):
    """Normalises one chat. It changes nothing that it is given, and raises `RecordError` at what it cannot read."""

    def messages(self, value: object, column: str) -> list[dict[str, Any]]:
        given = as_nested(value, column)
        if not isinstance(given, list | tuple) or not given:
            raise RecordError(f"{column!r} is {described(given)}, and should be a list of messages")
        messages: list[dict[str, Any]] = []
        for number, each in enumerate(given, 1):
            is_plain = isinstance(each, dict) and each.keys() == _PLAIN_KEYS and type(each["content"]) is str
            if is_plain and type(each["role"]) is str and each["role"] in _ROLES:
                messages.append(dict(each))
                continue
            for keys in self._keys_of(each, number):
                self._append(messages, keys, number)
        return messages

    def _keys_of(self, given: Any, number: int) -> Iterator[dict[str, Any]]:
        """Yield a message's values under the usual keys, without nulls. A pair of turns gives two messages."""
        given = parsed(given) if isinstance(given, str) else given
        if hasattr(given, "model_dump"):  # as the clients of the APIs return them
            given = given.model_dump()
        if not isinstance(given, Mapping):
            raise RecordError(f"message {number} is {described(given)}, and should have a role and a content")
        keys = {_KEY_ALIASES.get(plain_name(key), str(key)): value for key, value in given.items() if value is not None}
        if "role" not in keys and sorted(map(_role_named, keys)) == ["assistant", "user"]:
            for name in sorted(keys, key=_role_named, reverse=True):
                yield {"role": _role_named(name), "content": keys[name]}
            return
        if not isinstance(keys.get("role"), str):
            raise RecordError(f"message {number} has no role")
        keys["role"] = _role_named(keys["role"])
        # No API gives a user's message this key. Arrow does, so a row with it was a table's before it was JSON.
        self.was_in_arrow |= type(given) is dict and keys["role"] == "user" and given.get("tool_calls", ()) is None
        yield keys

    def _append(self, messages: list[dict[str, Any]], keys: dict[str, Any], number: int) -> None:
        role = keys.pop("role")
        beside = listed_images(keys.pop("images"), "images") if "images" in keys else []  # as Ollama takes them
        require_no_media(keys, f"message {number}")
        content = self._content(role, keys, number)
        if beside:
            said = content.said if isinstance(content.said, list) else [{"type": "text", "text": content.said or ""}]
            has_tags = not isinstance(content.said, list) and TAG in said[0]["text"]
            tagged = with_images([{"role": "user", "content": said}], beside)[0]["content"] if has_tags else None
            content.said = tagged or [*map(image_part, beside), *said]
        weight = _weight(keys, content, number)
        messages += content.results
        if content.said is None and not content.calls:
            if content.results:
                return
            if not content.reasoning:
                raise RecordError(f"message {number} has no content")
            content.said = ""

        message = {"role": "assistant" if role == _CALL else role}
        if content.said is not None:
            message["content"] = content.said
        if content.reasoning:
            message[REASONING] = "\n".join(dict.fromkeys(filter(None, content.reasoning)))
        whole: dict[str, Any] = message | self.plain(keys)
        if content.calls:
            whole["tool_calls"] = content.calls
        if weight != 1 and role in ("assistant", _CALL):
            whole["weight"] = weight
        if role == _CALL and messages and _continues(messages[-1], whole):
            messages[-1]["tool_calls"] = [*messages[-1].get("tool_calls", ()), *content.calls]
        else:
            messages.append(whole)

    def _content(self, role: str, keys: dict[str, Any], number: int) -> _Content:
        """Read a message's content, and remove from `keys` what was read."""
        content, said = _Content(), keys.pop("content") if "content" in keys else keys.pop("refusal", None)
        said = said.tolist() if hasattr(said, "tolist") else said
        content.reasoning = [_text_in(keys.pop(name), name) for name in REASONING_NAMES if name in keys]
        if "reasoning_details" in keys and not any(content.reasoning):  # OpenRouter's, of which some are encrypted
            details = (_as_part(each, number) for each in as_nested(keys.pop("reasoning_details"), "reasoning_details"))
            content.reasoning = [str(text) for each in details if (text := each.get("text") or each.get("summary"))]
        if role == _CALL and isinstance(said, str):
            text, content.calls = self.calls_in_text(said, number)
            content.said = text or None
        elif role == _CALL and said is not None:
            content.calls = self.calls(said, number)
        elif role == "tool":
            content.said = self._result(said, number)
        elif isinstance(said, list | tuple):
            self._read_parts(content, said, number)
        elif said is not None:
            content.said = as_text(said, f"the content of message {number}")

        for name in ("tool_calls", "function_call"):
            if name in keys:
                calls = keys.pop(name)
                found = [] if isinstance(calls, str) and not calls.strip() else self.calls(calls, number)
                content.calls += found
                if not found and role == "assistant":
                    self.repairs.add(Repair.EMPTY_TOOL_CALLS)
        return content

    def _read_parts(self, content: _Content, parts: Any, number: int) -> None:
        said = []
        for given in parts:
            part = _as_part(given, number)
            kind = part.get("type", "text")
            content.weights.add(_weight_in(part))
            if holds_image(part):
                said += _image_and_text(part)
            elif kind in _TEXT_TYPES:
                require_no_media(part, f"a part of message {number}")
                said.append({"type": "text", "text": _text_in(part, f"a part of message {number}")})
            elif kind in REASONING_NAMES:
                content.reasoning.append(_text_in(part, f"the reasoning of message {number}"))
            elif kind in ("tool_use", "tool_call", "function_call"):
                content.calls += self.calls(part.get("value", part.get("tool_call", part)), number)
            elif kind == "tool_result":
                call_id = {"tool_call_id": part["tool_use_id"]} if "tool_use_id" in part else {}
                result = self._result(part.get("content", ""), number)
                content.results.append({"role": "tool", "content": result, **call_id})
            else:
                raise _not_taken(kind, number)
        if said or not (content.calls or content.results):
            content.said = _collapsed(said)

    def _result(self, value: Any, number: int) -> Any:
        """Read a tool's result, which may be any JSON. Only a list of nothing but text parts is read as parts."""
        value = self.plain(value) if not isinstance(value, list) else value
        is_parts = isinstance(value, list) and value and all(isinstance(each, Mapping) for each in value)
        if is_parts and any("type" in each and holds_image(each) for each in value):
            if lost := [key for each in value for key in each if key not in PART_KEYS and each[key] is not None]:
                raise RecordError(
                    f"message {number} lists an image beside {lost[0]!r}, which would be lost. "
                    "Give the result as a string of JSON, or as parts of only text and images"
                )
            self._read_parts(content := _Content(), value, number)
            return content.said
        value = self.plain(value)
        for kind in (each.get("type") for each in value) if is_parts else ():
            if is_media_name(str(kind)):
                raise _not_taken(kind, number)
        if is_parts and all(each.get("type") == "text" and each.keys() & {"text", "value"} for each in value):
            return _collapsed([{"type": "text", "text": _text_in(part, "a tool's result")} for part in value])
        return value


def _not_taken(kind: object, number: int) -> RecordError:
    return RecordError(f"message {number} has a part of the type {kind!r:.40}, and {why_not_taken(kind)}")


def _image_and_text(part: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Read an image's part, which may have a text too."""
    text = part.get("text")
    return [image_part(part), *([{"type": "text", "text": as_text(text, "text")}] if text else [])]


def _role_named(name: object) -> str:
    return _ROLE_ALIASES.get(plain_name(name), plain_name(name))


def _as_part(given: Any, number: int) -> dict[str, Any]:
    part = given.model_dump() if hasattr(given, "model_dump") else given
    if isinstance(part, str):
        return {"text": part}
    if not isinstance(part, Mapping):
        raise RecordError(f"the content of message {number} should be text, or a list of typed parts")
    return {key: value for key, value in part.items() if value is not None}


def _text_in(value: Any, what: str) -> str:
    """Return a part's text, under any of its names. Several parts are joined, as Mistral nests its thinking."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list):
        return "".join(_text_in(part, what) for part in value)
    if isinstance(value, Mapping):
        names = ("text", "value", "content", "refusal", *REASONING_NAMES)
        return _text_in(next((value[name] for name in names if value.get(name) is not None), None), what)
    return as_text(value, what)


def _collapsed(parts: list[dict[str, Any]]) -> Any:
    if len(parts) == 1 and "text" in parts[0]:
        return parts[0]["text"]
    return parts or ""


def _weight_in(keys: Mapping[str, Any]) -> float:
    """Return the weight in the loss that these keys give, as a flag or as a number, which may be written as text."""
    weight: float = 1
    for value in (keys[name] for name in _LOSS_KEYS if name in keys):
        with suppress(TypeError, ValueError):
            given = float(value) if (flag := as_flag(value)) is None else int(flag)
            weight *= 1 if math.isnan(given) else given  # A column of numbers has NaN where a message gave no weight.
    return weight


def _weight(keys: dict[str, Any], content: _Content, number: int) -> float:
    """Return a message's weight in the loss, and take from `keys` what says so."""
    own = _weight_in({name: keys.pop(name) for name in _LOSS_KEYS if name in keys})
    of_parts = set(content.weights)
    for names, text in ((_RANGES_OF_TEXT, content.said), (_RANGES_OF_REASONING, "".join(content.reasoning))):
        for name in filter(keys.__contains__, names):
            of_parts |= _flags_in_ranges(as_nested(keys.pop(name), name), text if isinstance(text, str) else "", name)
    if own and 0 in of_parts and len(of_parts) > 1:
        raise RecordError(
            f"message {number} trains only some of its text, and padwise trains a turn whole or not at all. "
            "Give the whole message one weight"
        )
    return own and own * next((each for each in of_parts if each != 1), 1)


def _flags_in_ranges(ranges: Any, text: str, name: str) -> set[bool]:
    """Return True if some text is trained and False if some is not. axolotl trains only the ranges that say so."""
    try:
        trained = sorted((each["begin_offset"], each["end_offset"] + 1) for each in ranges if _weight_in(each))
        edges = [0, *(edge for span in trained for edge in span), len(text)]
        untrained = "".join(text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
    except (TypeError, KeyError) as error:
        raise RecordError(f"{name!r} should be a list of objects with a begin_offset and an end_offset") from error
    return {flag for flag, is_there in ((True, trained), (False, untrained.strip())) if is_there and len(ranges)}


def _continues(last: Mapping[str, Any], calls: Mapping[str, Any]) -> bool:
    """Tell whether calls belong to the last turn. ms-swift writes a turn's text and each call as its own message."""
    is_only_calls = calls.keys() <= {"role", "tool_calls", "weight"}
    return last["role"] == "assistant" and is_only_calls and last.get("weight") == calls.get("weight")
