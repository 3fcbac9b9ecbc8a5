"""Put generated tokens into the objects of OpenAI's two completion routes, whole or as events."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from padwise.runtime.generation.request import Update
from padwise.server.api_error import END_OF_STREAM, ApiError, event, json_bytes, unexpected
from padwise.server.lanes.lanes import Lanes
from padwise.server.wire.choices import ChoicePart, Logprobs, write_choice
from padwise.server.wire.generation import GenerationRequest


class Answer:
    def __init__(self, asked: GenerationRequest, model: str, lanes: Lanes) -> None:
        self._asked, self._style, self._lanes, self._tokens = asked, asked.style, lanes, 0
        if asked.style.is_chat:
            prefix, kind = "chatcmpl", "chat.completion.chunk" if asked.streams else "chat.completion"
        else:
            prefix, kind = "cmpl", "text_completion"
        name = f"{prefix}-{secrets.token_hex(12)}"
        self._identity = {"id": name, "object": kind, "created": int(time.time()), "model": model}

    async def whole(self, updates: AsyncIterator[Update]) -> bytes:
        """Return the whole answer. Each choice is written as it ends, so that the work is spread out."""
        choices = [b""] * len(self._asked.choices)
        async for update in updates:
            if done := update.completion:
                part = ChoicePart(
                    update.request,
                    done.text,
                    done.token_ids,
                    Logprobs(done.logprobs, done.top_logprobs),
                    done.finish_reason,
                    self._asked.choices[update.request][0],
                    Logprobs(done.prompt_logprobs, done.prompt_top_logprobs),
                    message=done.message,
                )
                choices[update.request], _ = await self._write(part)
        rest: dict[str, Any] = {"usage": self._usage()}
        if self._style.has_ids and self._style.is_chat:
            rest["prompt_token_ids"] = self._asked.choices[0][0].ids.tolist()
        return self._object(choices, rest)

    async def events(self, updates: AsyncIterator[Update]) -> AsyncIterator[bytes]:
        offsets: dict[int, int] = {}  # of each choice that has begun
        no_usage = {"usage": None} if self._asked.streams_usage else {}
        try:
            async for update in updates:
                is_first = update.request not in offsets
                news = update.delta if self._style.is_chat else update.text
                if not (news or update.completion or is_first or self._style.logprobs is not None):
                    self._tokens += len(update.token_ids)
                    continue
                has_score = self._style.logprobs is not None and bool(update.token_ids)
                part = ChoicePart(
                    update.request,
                    update.text,
                    update.token_ids,
                    Logprobs([update.logprob], [update.top_logprobs]) if has_score else Logprobs(None, None),
                    update.completion.finish_reason if update.completion else None,
                    self._asked.choices[update.request][0] if is_first else None,
                    Logprobs(update.prompt_logprobs, update.prompt_top_logprobs),
                    offsets.get(update.request, 0),
                    is_delta=True,
                    message=update.delta,
                )
                choice, offsets[update.request] = await self._write(part)
                yield event(self._object([choice], no_usage))
            if self._asked.streams_usage:
                yield event(self._object([], {"usage": self._usage()}))
            yield END_OF_STREAM
        except ApiError as error:
            yield error.last_events()
        except Exception as error:
            logging.getLogger("padwise").exception("A stream failed.")
            yield unexpected(error).last_events()

    async def _write(self, part: ChoicePart) -> tuple[bytes, int]:
        self._tokens += len(part.token_ids)
        await asyncio.sleep(0)  # updates that have piled up would otherwise keep the event loop
        return await self._lanes.write(part.size(self._style), write_choice, self._style, part)

    def _object(self, choices: Sequence[bytes], rest: dict[str, Any]) -> bytes:
        opening = json_bytes(self._identity | rest).removesuffix(b"}")
        return b"".join([opening, b', "choices": [', b", ".join(choices), b"]}"])

    def _usage(self) -> dict[str, int]:
        prompt = self._asked.tally.tokens
        return {"prompt_tokens": prompt, "completion_tokens": self._tokens, "total_tokens": prompt + self._tokens}
