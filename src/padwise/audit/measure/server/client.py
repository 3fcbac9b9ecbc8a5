"""Ask llama.cpp, Ollama, vLLM, SGLang, padwise or any server with OpenAI's routes, each in its own way."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import PurePath
from typing import Any
from urllib.parse import urlencode

from padwise.audit.measure.samples import SampleChat
from padwise.audit.measure.server.connection import Connection, Refusal, as_count, as_ids, found_at
from padwise.audit.measure.server.ollama import Ollama, is_ollama
from padwise.errors import PadwiseError
from padwise.wording import listed


class Kind(Enum):
    LLAMA_CPP = "llama.cpp"
    OLLAMA = "Ollama"
    VLLM = "vLLM"
    SGLANG = "SGLang"
    PADWISE = "padwise"
    OTHER = "an unknown server"


_BY_OWNER = {
    "llamacpp": Kind.LLAMA_CPP,
    "vllm": Kind.VLLM,
    "sglang": Kind.SGLANG,
    "padwise": Kind.PADWISE,
}
_STRONGEST_BIAS = 100  # in OpenAI's API
_DEFAULT_MODEL = "default_model"  # at MLX's server, the model and the adapter that it was started with

Prompt = str | SampleChat


@dataclass(frozen=True)
class ServerReply:
    """What a server generated. Each part is None where the server does not give it."""

    text: str  # with any reasoning
    finish_reason: str | None
    ids: list[int] | None  # with the one that it stopped at
    length: int | None
    prompt_ids: list[int] | None
    prompt_length: int | None


@dataclass(frozen=True)
class Client:
    """A method that asks the server raises `Refusal` if it gets no answer that it can use."""

    connection: Connection
    kind: Kind
    model: str
    ollama: Ollama | None = None  # its own routes, if it is Ollama

    def text_ids(self, text: str, *, is_framed: bool = True) -> list[int]:
        """Ask for a text's ids. With `is_framed`, they are the ids that a request to continue the text gets."""
        if self.ollama:
            return self.ollama.text_ids(text, is_framed=is_framed)
        if self.kind is Kind.LLAMA_CPP:
            return self._tokenize(content=text, add_special=is_framed, parse_special=True)
        return self._tokenize(prompt=text, add_special_tokens=is_framed)

    def chat_ids(self, chat: SampleChat) -> list[int]:
        """Ask for a chat's ids. Each server's defaults are left alone, since its /v1/chat/completions uses them."""
        if self.ollama:
            return self.text_ids(self.ollama.rendered(_as_body(chat)))
        if self.kind is not Kind.LLAMA_CPP:
            return self._tokenize(**_as_body(chat))
        # Its chat route frames the rendered text, from which it has taken a BOS that it is about to add.
        rendered = self._post("/apply-template", **_as_body(chat)).get("prompt")
        if not isinstance(rendered, str):
            raise Refusal("its answer has no prompt")
        return self.text_ids(rendered)

    def text_of(self, ids: Sequence[int]) -> str:
        if self.ollama:
            return self.ollama.text_of(ids)
        options = {"skip_special_tokens": False} if self.kind is Kind.SGLANG else {}
        answer = self._post("/detokenize", tokens=list(ids), **options)
        for key in ("content", "prompt", "text"):  # llama.cpp's, vLLM's and SGLang's
            if isinstance(text := answer.get(key), str):
                return text
        raise Refusal("its answer has no text")

    def generate(self, prompt: Prompt, max_tokens: int, forced: int | None = None) -> ServerReply:
        """Generate greedily. With `forced`, the model is made to write that id."""
        if self.ollama and isinstance(prompt, str):
            return _ollama_reply(self.ollama.complete(prompt, max_tokens))
        is_chat = not isinstance(prompt, str)
        body = _as_body(prompt) | {"max_tokens": max_tokens, "temperature": 0}
        if forced is not None:
            body["logit_bias"] = {str(forced): _STRONGEST_BIAS}
        if self.kind is Kind.LLAMA_CPP:  # it gives a token's id beside its log-probability
            body |= {"logprobs": True, "top_logprobs": 1} if is_chat else {"logprobs": 1}
        elif self.kind not in (Kind.OLLAMA, Kind.OTHER):
            body["return_token_ids"] = True
        return _reply(self._post("/v1/chat/completions" if is_chat else "/v1/completions", **body))

    def embedded_length(self, text: str) -> int | None:
        return as_count(found_at(self._post("/v1/embeddings", input=text), "usage", "prompt_tokens"))

    def eos_token(self) -> str | None:
        """Ask for the text of the server's EOS, which only llama.cpp and Ollama tell."""
        with suppress(Refusal):
            if self.ollama:
                return self.ollama.eos_token()
            if self.kind is Kind.LLAMA_CPP:
                text = self.connection.ask(f"/props?{urlencode({'model': self.model})}").get("eos_token")
                return text if isinstance(text, str) and text else None
        return None

    def _tokenize(self, **body: Any) -> list[int]:
        # No ids are no answer: llama.cpp gives that to a request of another server's shape.
        if not (ids := as_ids(self._post("/tokenize", **body).get("tokens"))):
            raise Refusal("its answer has no ids")
        return ids

    def _post(self, route: str, **body: Any) -> dict[str, Any]:
        return self.connection.ask(route, {"model": self.model, **body})


def connect(url: str, model: str, served_model: str | None = None) -> Client:
    """Find what kind of server is at `url`, and its name for `model`, unless `served_model` gives that."""
    connection = Connection.to(url)
    try:
        cards, reason = _model_cards(connection), "the list is empty"
    except Refusal as refusal:
        cards, reason = [], str(refusal)
    if default := _default_model(connection, cards, served_model):
        return default
    if not cards and served_model is None:
        raise PadwiseError(
            f"{connection.url}/v1/models lists no model ({reason}). Correct the URL, or name the model with "
            "--served-model (served_model= in Python)."
        )
    card = _chosen(cards or [{"id": served_model}], model, served_model, connection)
    client = Client(connection, _BY_OWNER.get(str(card.get("owned_by")), Kind.OTHER), card["id"])
    if client.kind is not Kind.OTHER:
        return client
    if is_ollama(connection):
        return replace(client, kind=Kind.OLLAMA, ollama=Ollama(connection, client.model))
    with suppress(Refusal):  # a proxy in front of llama.cpp lists the models as its own
        (proxied := replace(client, kind=Kind.LLAMA_CPP)).chat_ids(_GREETING)
        return proxied
    return client


_GREETING = SampleChat("a greeting", [{"role": "user", "content": "Hello"}])


def _model_cards(connection: Connection) -> list[dict[str, Any]]:
    if not isinstance(data := connection.ask("/v1/models").get("data"), list):
        raise Refusal("its answer has no list")
    return [each for each in data if isinstance(found_at(each, "id"), str)]


def _default_model(connection: Connection, cards: list[dict[str, Any]], wanted: str | None) -> Client | None:
    """Make a client that names no model, if the server lists no owners and takes such a request, as MLX's does.

    MLX's server lists the models in the hub's cache, and unloads its own for any that a request names. Even its own
    path makes it load again, without its adapter.
    """
    if any("owned_by" in card for card in cards):
        return None
    client = Client(connection, Kind.OTHER, _DEFAULT_MODEL)
    try:
        client.generate("Hello", max_tokens=1)
    except Refusal:
        return None
    if wanted not in (None, _DEFAULT_MODEL):
        raise PadwiseError(
            f"{connection.url} answers as MLX's server does, which unloads its model when a request names one. Start "
            "it with the model to check, and leave out --served-model (served_model= in Python)."
        )
    return client


def _chosen(cards: list[dict[str, Any]], model: str, wanted: str | None, connection: Connection) -> dict[str, Any]:
    if wanted is not None:
        fitting = [card for card in cards if card["id"] in (wanted, f"{wanted}:latest")]
    else:
        fitting = [card for card in cards if model in _names(card)]
        fitting = fitting or [card for card in cards if _stem(model) in map(_stem, _names(card))] or cards
    # vLLM lists one model once for each of its names, with the same root.
    if len({str(card.get("root") or card["id"]) for card in fitting}) == 1:
        return fitting[0]
    names = listed((connection.quoted(card["id"]) for card in cards), most=8)
    raise PadwiseError(f"{connection.url} serves {names}. Choose one with --served-model (served_model= in Python).")


def _names(card: dict[str, Any]) -> list[str]:
    return [name for name in (card["id"], card.get("root")) if isinstance(name, str)]


def _stem(name: str) -> str:
    return PurePath(name).name.lower().removesuffix(":latest").removesuffix(".gguf")


def _as_body(prompt: Prompt) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    return {"messages": prompt.messages} | ({"tools": prompt.tools} if prompt.tools else {})


def _reply(answer: dict[str, Any]) -> ServerReply:
    if not isinstance(choice := found_at(answer, "choices", 0), dict):
        raise Refusal("its answer has no choices")
    parts = [found_at(choice, "message", key) for key in ("reasoning_content", "reasoning", "content")]
    text = "".join(dict.fromkeys(each for each in (*parts, choice.get("text")) if isinstance(each, str)))
    scored = found_at(choice, "logprobs", "content")
    scored_ids = [found_at(each, "id") for each in scored] if isinstance(scored, list) else None
    ids = as_ids(choice.get("token_ids") or choice.get("response_token_ids") or scored_ids)
    length, reason = as_count(found_at(answer, "usage", "completion_tokens")), choice.get("finish_reason")
    return ServerReply(
        text,
        reason if isinstance(reason, str) else None,
        ids if ids and len(ids) == length else None,  # llama.cpp leaves out a token that is part of a character
        length,
        as_ids(answer.get("prompt_token_ids") or choice.get("prompt_token_ids")),
        as_count(found_at(answer, "usage", "prompt_tokens")),
    )


def _ollama_reply(answer: dict[str, Any]) -> ServerReply:
    if not isinstance(text := answer.get("response"), str):
        raise Refusal("its answer has no text")
    length, prompt_length = (as_count(answer.get(key)) for key in ("eval_count", "prompt_eval_count"))
    reason = answer.get("done_reason")
    return ServerReply(text, reason if isinstance(reason, str) else None, None, length, None, prompt_length)
