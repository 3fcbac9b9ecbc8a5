"""Whether a server stops where the model ends its reply."""

from contextlib import suppress
from dataclasses import dataclass, replace

from padwise.audit.measure.samples import SampleChat
from padwise.audit.measure.server.client import Client, Prompt, ServerReply
from padwise.audit.measure.server.connection import Refusal
from padwise.audit.measure.server.differences import means_the_same
from padwise.audit.measure.server.expected import TrainingView
from padwise.audit.measure.server.ollama import Ollama

MAX_TOKENS = 48

_QUESTION = SampleChat("a question", [{"role": "user", "content": "What is the capital of France?"}])
_OPENING = "That is the end of the"
_FORCED_TOKENS = 6


@dataclass(frozen=True)
class ServerStopping:
    """Where a server stops. Each token is named by its text."""

    reply: str = ""
    hit_limit: bool = False
    stops_at: tuple[str, ...] = ()  # endings at which it was seen to stop, or Ollama is set to
    runs_past: tuple[str, ...] = ()
    untested: tuple[str, ...] = ()
    leaked: str | None = None  # a turn end that stands in the reply's text
    wrong_stop: str | None = None  # its EOS, or the token that ended the reply, if the model's output never ends so
    refusal: str | None = None  # why there was no reply

    @property
    def in_short(self) -> str:
        if self.refusal:
            return "not tested"
        seen = {"stops at": self.stops_at, "runs past": self.runs_past, "not tested at": self.untested}
        parts = [f"{verb} {' and '.join(tokens)}" for verb, tokens in seen.items() if tokens]
        return "; ".join([*parts, f"its reply {'was cut at the limit' if self.hit_limit else 'ended'}"])


def observe_stopping(view: TrainingView, client: Client) -> ServerStopping:
    """See where the server stops. A small model may never write its turn end, so it is also made to write it."""
    prompt = _QUESTION if view.checkpoint.template else _OPENING
    try:
        reply = client.generate(prompt, MAX_TOKENS)
    except Refusal as refusal:
        return ServerStopping(refusal=str(refusal))
    endings, verdicts = _endings(view), {}
    end_ids = (view.checkpoint.id_of(token) for closing in endings for token in closing)
    shares_ids = means_the_same([each for each in end_ids if each is not None], view, client)
    if not (shares_ids and reply.ids and means_the_same(reply.ids[-1:], view, client)):
        reply = replace(reply, ids=None)

    texts = [reply.text]
    for closing in endings:
        verdict = _stopped_at(closing, reply, view)
        if verdict is None and client.ollama:
            verdict = _stops_by_its_settings(closing, client.ollama)
        elif verdict is None and shares_ids:
            verdict, text = _stops_when_forced(closing, prompt, reply, view, client)
            texts.append(text)
        verdicts[closing[-1]] = verdict
    wrong_stop = _wrong_stop(endings, reply, view, client) if shares_ids else None
    return ServerStopping(
        reply=client.connection.quoted(reply.text),
        hit_limit=reply.finish_reason == "length",
        stops_at=tuple(token for token, verdict in verdicts.items() if verdict),
        runs_past=tuple(token for token, verdict in verdicts.items() if verdict is False),
        untested=tuple(token for token, verdict in verdicts.items() if verdict is None),
        leaked=next((token for token in verdicts if token in "".join(texts)), None),
        wrong_stop=wrong_stop and client.connection.quoted(wrong_stop),
    )


def _endings(view: TrainingView) -> list[tuple[str, ...]]:
    """List, for a reply and for a tool call, the tokens at any one of which generation may stop."""
    chat = view.checkpoint.chat_format
    if chat and (endings := chat.unstopped(lambda _: False)):
        return [ending.closing for ending in endings]
    return [(view.spec.eos.token,)] if view.spec.eos else []


def _stopped_at(closing: tuple[str, ...], reply: ServerReply, view: TrainingView) -> bool | None:
    """Say whether the server stopped at this ending. Return None if the reply does not show that it was written."""
    ids = [view.checkpoint.id_of(token) for token in closing]
    if reply.text.partition(closing[-1])[2].strip() or (reply.ids and ids[-1] in reply.ids[:-1]):
        return False
    if reply.finish_reason == "stop" and reply.ids and reply.ids[-1] in ids:
        return True
    return None


def _stops_by_its_settings(closing: tuple[str, ...], ollama: Ollama) -> bool | None:
    with suppress(Refusal):
        verdicts = [ollama.stops_at(token) for token in closing]
        return True if any(verdicts) else None if None in verdicts else False
    return None


def _stops_when_forced(
    closing: tuple[str, ...], prompt: Prompt, free: ServerReply, view: TrainingView, client: Client
) -> tuple[bool | None, str]:
    """Force the ending, and say whether the server stops: None if it may have ignored `logit_bias`.

    Also return the text of a reply that stopped.
    """
    verdicts: list[bool | None] = []
    for token in closing:
        verdicts.append(None)
        if (token_id := view.checkpoint.id_of(token)) is None:
            continue
        with suppress(Refusal):
            reply = client.generate(prompt, _FORCED_TOKENS, forced=token_id)
            is_blank = not reply.text.replace(token, "").strip()
            if reply.ids[0] == token_id if reply.ids else is_blank:
                if reply.finish_reason == "stop" and (reply.length or 0) <= 1:
                    return True, reply.text
                # Without ids, a blank reply may be hidden reasoning. Then the free one was blank too.
                if reply.finish_reason == "length" and (reply.ids or free.text.strip()):
                    verdicts[-1] = False
    return (None if None in verdicts else False), ""


def _wrong_stop(endings: list[tuple[str, ...]], reply: ServerReply, view: TrainingView, client: Client) -> str | None:
    checkpoint = view.checkpoint
    right = {*map(checkpoint.text_of, view.end_ids), *(token for closing in endings for token in closing)}
    if (eos := client.eos_token()) is not None and eos not in right:
        return eos
    if reply.finish_reason != "stop" or not reply.ids or view.is_control(reply.ids[-1]):
        return None
    # A turn end that is several tokens long is stopped at as text.
    written = view.decode(reply.ids)
    return None if any(token and token in written for token in right) else view.decode(reply.ids[-1:])
