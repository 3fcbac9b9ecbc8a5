"""What Ollama's own routes tell of a model's ids and stops. It has no /tokenize, and takes no `logit_bias`."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import decoders

from padwise.audit.measure.server.connection import Connection, Refusal, as_count, as_ids, found_at
from padwise.checkpoint.gguf.file import TOKENS, Gguf
from padwise.checkpoint.gguf.vocabulary import Vocabulary

_STOP_PARAMETER = re.compile(r'^stop +(".*")$', re.MULTILINE)


@dataclass(frozen=True)
class Ollama:
    """A method raises `Refusal` if it gets no answer that it can use."""

    connection: Connection
    model: str

    def complete(self, text: str, max_tokens: int) -> dict[str, Any]:
        """Continue a plain text greedily. Ollama's /v1/completions would put the chat template around it."""
        return self._generate(prompt=text, raw=True, options={"num_predict": max_tokens, "temperature": 0})

    def text_ids(self, text: str, *, is_framed: bool) -> list[int]:
        """Ask for a text's ids. `context` holds the prompt's and the reply's, and the count includes BOS and EOS."""
        # Any reply begins with the empty stop text, so the reply is empty.
        answer = self._generate(prompt=text, template="{{ .Prompt }}", options={"num_predict": 2, "stop": [""]})
        ids, length = as_ids(answer.get("context")), as_count(answer.get("prompt_eval_count"))
        if not ids or not length or answer.get("response") or answer.get("done_reason") != "stop":
            raise Refusal("its answer has no ids")
        if not is_framed:
            return ids
        roles = self._vocabulary.role_ids
        end = [roles["eos"]] if self._vocabulary.adds("eos") and "eos" in roles else []
        start = [roles["bos"]] if length > len(ids + end) and "bos" in roles else []
        if length != len(start + ids + end):
            raise Refusal("its count of tokens does not fit its ids")
        return start + ids + end

    def rendered(self, chat: dict[str, Any]) -> str:
        """Ask for the prompt that Ollama's chat route makes of this request."""
        body = {"model": self.model, **chat, "max_tokens": 1, "_debug_render_only": True}
        text = found_at(self.connection.ask("/v1/chat/completions", body), "_debug_info", "rendered_template")
        if not isinstance(text, str):
            raise Refusal("its answer has no prompt")
        return text

    def text_of(self, ids: Sequence[int]) -> str:
        tokens = self._vocabulary.gguf.tokens
        if max(ids, default=0) >= len(tokens):
            raise Refusal("it has no such id")
        decoder = decoders.ByteLevel() if self._vocabulary.kind == "gpt2" else decoders.ByteFallback()
        return str(decoder.decode([tokens[each] for each in ids]))

    def eos_token(self) -> str | None:
        eos = self._vocabulary.role_ids.get("eos")
        return None if eos is None else self._vocabulary.gguf.tokens[eos]

    def stops_at(self, token: str) -> bool | None:
        """Say whether Ollama's settings end a reply at this token. Return None if only its llama.cpp engine does."""
        vocabulary = self._vocabulary
        token_id = vocabulary.gguf.ids.get(token, -1)
        end_ids = [vocabulary.role_ids.get("eos"), *(as_ids(vocabulary.option("eos_token_ids", None)) or ())]
        if token_id in end_ids or any(text in token for text in self._stop_texts):
            return True
        return None if token_id in vocabulary.stop_ids else False

    @property
    def _stop_texts(self) -> list[str]:
        texts = []
        for quoted in _STOP_PARAMETER.findall(str(self._shown.get("parameters"))):
            with suppress(ValueError):  # an escape of Go's that JSON lacks, which stands for no printable text
                texts.append(json.loads(quoted))
        return texts

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        tokens = found_at(self._shown, "model_info", TOKENS)
        if not isinstance(tokens, list) or not all(isinstance(each, str) for each in tokens):
            raise Refusal("it does not show its vocabulary")
        return Vocabulary(Gguf(Path(self.model), None, self._shown["model_info"]))

    @cached_property
    def _shown(self) -> dict[str, Any]:
        """The Modelfile's parameters, and the GGUF file's metadata."""
        with suppress(Refusal):
            return self.connection.ask("/api/show", {"model": self.model, "verbose": True})
        return {}

    def _generate(self, **body: Any) -> dict[str, Any]:
        return self.connection.ask("/api/generate", {"model": self.model, "stream": False, **body})


def is_ollama(connection: Connection) -> bool:
    """Say whether the server is Ollama. Its list of models cannot tell: `owned_by` there is part of a model's name."""
    with suppress(Refusal):
        return isinstance(connection.ask("/api/version").get("version"), str)
    return False
