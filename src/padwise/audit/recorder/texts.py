"""The texts and chats that a script gives to its tokenizers."""

from __future__ import annotations

import json
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from .callers import is_script_calling

_LONGEST_TEXT = 100_000  # characters
_RUN = 8  # calls that are kept together, since a prompt and its whole text are tokenized one after the other
_NOT_FOR_THE_TEMPLATE = ("return_", "padding", "truncation", "max_length", "tokeniz", "add_generation_prompt")


class EvenSample:
    """Keeps at most `size` items of a stream of unknown length, evenly spaced in short runs."""

    def __init__(self, size: int) -> None:
        self.seen, self._size, self._stride = 0, max(size, _RUN), 1
        self.items: dict[int, Any] = {}

    def wants_next(self) -> bool:
        self.seen += 1
        return (self.seen - 1) // _RUN % self._stride == 0

    def keep(self, item: Any) -> None:
        self.items[self.seen - 1] = item
        if len(self.items) > self._size:
            self._stride *= 2
            self.items = {at: each for at, each in self.items.items() if at // _RUN % self._stride == 0}


class TokenizerCalls:
    """A sample of each tokenizer's inputs. A library also tries its template out, on chats that are not data."""

    def __init__(self, size: int) -> None:
        self.count, self._size = 0, size
        self._samples: dict[tuple[int, str], EvenSample] = {}
        self._templates: dict[int, str] = {}
        self._state = threading.local()

    @contextmanager
    def reading_data(self) -> Iterator[None]:
        """Take every call in this block for one on data, whoever makes it."""
        before, self._state.is_data = getattr(self._state, "is_data", False), True
        try:
            yield
        finally:
            self._state.is_data = before

    def add_texts(self, tokenizer: Any, texts: Any) -> None:
        if sample := self._sample(tokenizer, "texts"):
            for text in texts if isinstance(texts, (list, tuple)) else [texts]:
                if isinstance(text, str) and sample.wants_next():
                    sample.keep(text[:_LONGEST_TEXT])

    def add_chats(self, tokenizer: Any, chats: Any, options: Mapping[str, Any]) -> None:
        if not (sample := self._sample(tokenizer, "chats")) or not isinstance(chats, (list, tuple)) or not chats:
            return
        if isinstance(template := options.get("chat_template"), str) and "{" in template:
            self._templates[id(tokenizer)] = template
        variables = {key: value for key, value in options.items() if not key.startswith(_NOT_FOR_THE_TEMPLATE)}
        tools, _ = variables.pop("tools", None), variables.pop("chat_template", None)
        for messages in chats if isinstance(chats[0], (list, tuple)) else [chats]:
            if sample.wants_next():
                row = {"messages": messages, "tools": tools, "chat_template_kwargs": variables}
                sample.keep(as_json({key: value for key, value in row.items() if value}))

    def of(self, tokenizer: Any) -> dict[str, Any]:
        found = {kind: self._samples.get((id(tokenizer), kind)) for kind in ("texts", "chats")}
        given = {kind: list(sample.items.items()) for kind, sample in found.items() if sample}
        return {**given, "template": self._templates.get(id(tokenizer))}

    def _sample(self, tokenizer: Any, kind: str) -> EvenSample | None:
        self.count += 1
        if not getattr(self._state, "is_data", False) and not is_script_calling("/transformers/pipelines/"):
            return None
        return self._samples.setdefault((id(tokenizer), kind), EvenSample(self._size))


def as_json(value: Any) -> Any:
    """Copy a value as JSON holds it. What JSON cannot hold, such as an image or a function, becomes null."""
    return json.loads(json.dumps(value, default=lambda each: getattr(each, "tolist", lambda: None)(), skipkeys=True))
