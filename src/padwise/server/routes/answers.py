"""Put generated tokens into the objects of OpenAI's two completion routes, whole or as events."""

import json
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from padwise.runtime.generation.request import Update
from padwise.server.api_error import ApiError

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


@dataclass
class Answer:
    is_chat: bool
    model: str
    prompt_tokens: int
    spell: Callable[[int], bytes] | None  # None if no log-probabilities were asked for
    stop_ids: Collection[int]
    prompt_ids: Sequence[list[int]] | None  # of each choice; None if no ids were asked for
    _id: str = field(default_factory=lambda: secrets.token_hex(12))
    _created: int = field(default_factory=lambda: int(time.time()))
    _tokens: int = 0
    _offsets: Counter[int] = field(default_factory=Counter)  # of each choice's next token in its text

    async def whole(self, updates: AsyncIterator[Update]) -> dict[str, Any]:
        by_choice: dict[int, list[Update]] = {}
        async for update in updates:
            by_choice.setdefault(update.request, []).append(update)
        choices = [self._choice(by_choice[index], "message") for index in sorted(by_choice)]
        whole = self._object(choices, "chat.completion") | {"usage": self._usage()}
        if self.prompt_ids:
            for choice in choices:
                choice["token_ids"] = [each for update in by_choice[choice["index"]] for each in update.token_ids]
                # As in vLLM: a chat has one prompt, and each completion its own.
                (whole if self.is_chat else choice)["prompt_token_ids"] = self.prompt_ids[choice["index"]]
        return whole

    async def events(self, updates: AsyncIterator[Update], *, with_usage: bool) -> AsyncIterator[str]:
        def event(choices: list[dict[str, Any]], usage: dict[str, int] | None = None) -> str:
            chunk = self._object(choices, "chat.completion.chunk") | ({"usage": usage} if with_usage else {})
            return f"data: {json.dumps(chunk)}\n\n"

        started = set()
        try:
            async for update in updates:
                choice = self._choice([update], "delta")
                if self.is_chat and update.request in started:
                    del choice["delta"]["role"]
                if update.text or update.completion or self.spell or update.request not in started:
                    yield event([choice])
                started.add(update.request)
            if with_usage:
                yield event([], self._usage())
        except ApiError as error:  # too late for a status
            yield f"data: {json.dumps(error.body)}\n\n"
        yield "data: [DONE]\n\n"

    def _object(self, choices: list[dict[str, Any]], chat_kind: str) -> dict[str, Any]:
        prefix, kind = ("chatcmpl", chat_kind) if self.is_chat else ("cmpl", "text_completion")
        return {
            "id": f"{prefix}-{self._id}",
            "object": kind,
            "created": self._created,
            "model": self.model,
            "choices": choices,
        }

    def _usage(self) -> dict[str, int]:
        total = self.prompt_tokens + self._tokens
        return {"prompt_tokens": self.prompt_tokens, "completion_tokens": self._tokens, "total_tokens": total}

    def _choice(self, updates: Sequence[Update], chat_key: str) -> dict[str, Any]:
        self._tokens += sum(len(update.token_ids) for update in updates)
        text, last = "".join(update.text for update in updates), updates[-1]
        said = {chat_key: {"role": "assistant", "content": text, "refusal": None}} if self.is_chat else {"text": text}
        shown = [update for update in updates if update.token_ids and update.token_ids[0] not in self.stop_ids]
        logprobs = self.spell and (self._chat_logprobs(shown) if self.is_chat else self._text_logprobs(shown))
        reason = last.completion and last.completion.finish_reason
        return {"index": last.request, **said, "logprobs": logprobs, "finish_reason": reason}

    def _entry(self, token_id: int, logprob: float | None) -> dict[str, Any]:
        assert self.spell is not None
        spelled = self.spell(token_id)
        token = spelled.decode(errors="backslashreplace")
        return {"token": token, "logprob": max(logprob or 0.0, _LEAST_LOGPROB), "bytes": list(spelled)}

    def _entries(self, update: Update) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """The chosen token's, and its alternatives'."""
        best = [self._entry(*pair) for pair in (update.top_logprobs or {}).items()]
        return self._entry(update.token_ids[0], update.logprob), best

    def _chat_logprobs(self, updates: Sequence[Update]) -> dict[str, Any]:
        return {"content": [own | {"top_logprobs": best} for own, best in map(self._entries, updates)], "refusal": None}

    def _text_logprobs(self, updates: Sequence[Update]) -> dict[str, Any]:
        columns: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for update in updates:
            own, best = self._entries(update)
            columns["tokens"].append(own["token"])
            columns["token_logprobs"].append(own["logprob"])
            columns["top_logprobs"].append({each["token"]: each["logprob"] for each in (*best, own)})
            columns["text_offset"].append(self._offsets[update.request])
            self._offsets[update.request] += sum(
                byte & 0xC0 != 0x80 for byte in own["bytes"]
            )  # characters' first bytes
        return columns
