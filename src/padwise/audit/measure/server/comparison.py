"""Send a server each sample, and hold what it makes of it against what training does."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from padwise.audit.measure.evidence import excerpt
from padwise.audit.measure.samples import SampleChat, Samples
from padwise.audit.measure.server.client import Client, Kind, Prompt
from padwise.audit.measure.server.connection import Refusal
from padwise.audit.measure.server.differences import IdCause, IdDifference, differences, letters
from padwise.audit.measure.server.expected import Expected, TrainingView
from padwise.audit.measure.server.served import Basis, Renamed, SampleGroup, Served, Trial
from padwise.audit.measure.server.stopping import observe_stopping
from padwise.checkpoint.chat.matching import shared_length
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.spec import TokenSpec
from padwise.errors import PadwiseError, RecordError

# A real request runs the model. So only the first of each group are sent as one, while they bear /tokenize out.
_CONFIRMED = 3


@dataclass(frozen=True)
class _Seen:
    """What the server made of one sample."""

    ids: list[int] | None = None
    length: int | None = None
    reason: str | None = None
    refusal: str | None = None
    contradicts_tokenize: bool = False


def compare_server(client: Client, checkpoint: Checkpoint, spec: TokenSpec, samples: Samples) -> Served:
    view = TrainingView(checkpoint, spec)
    generates = spec.architecture.generates and "modules.json" not in checkpoint.files.paths
    prompts: list[Prompt] = [*samples.texts, *(samples.chats if generates and checkpoint.template else ())]
    trials = []
    confirmed: Counter[SampleGroup] = Counter()
    doubted: set[SampleGroup] = set()
    for prompt in prompts:
        name, group = _described(prompt)
        try:
            readings = view.readings(prompt)
        except RecordError as error:
            trials.append(Trial(name, group, Basis.NO_REFERENCE, reason=str(error)))
            continue
        if not readings[0].ids:
            continue
        is_real = generates and (confirmed[group] < _CONFIRMED or group in doubted)
        seen = _ask(prompt, view, client, is_real=is_real, generates=generates)
        confirmed[group] += is_real and not seen.refusal
        doubted |= {group} if seen.contradicts_tokenize else set()
        trial = Trial(name, group, *_judged(prompt, readings, seen, view, client), seen.reason, seen.refusal)
        if trial.differences and generates and _is_taken_as_a_chat(prompt, seen, client):
            trial = Trial(name, group, Basis.REFUSED, reason="the server puts its chat template around a plain text")
        trials.append(trial)

    if not any(trial.is_compared for trial in trials):
        reason = next((trial.refusal or trial.reason for trial in trials), "there are no samples")
        raise PadwiseError(
            f"{client.connection.url} gave neither ids nor a count of tokens for any text or chat ({reason}). "
            "Give the URL of the server itself, and not of a gateway."
        )
    renamed = _first_renamed(view, client) if any(trial.basis is Basis.IDS for trial in trials) else None
    stopping = observe_stopping(view, client) if generates else None
    model = client.connection.quoted(client.model)
    return Served(client.connection.url, client.kind, model, tuple(trials), renamed, stopping)


def _described(prompt: Prompt) -> tuple[str, SampleGroup]:
    if isinstance(prompt, str):
        return f"the text {excerpt(prompt)!r}", SampleGroup.TEXTS
    return prompt.name, SampleGroup.TOOL_CHATS if prompt.has_tools else SampleGroup.CHATS


def _ask(prompt: Prompt, view: TrainingView, client: Client, *, is_real: bool, generates: bool) -> _Seen:
    """Ask the server for one sample's ids. What a real request gets counts for more than what /tokenize says."""
    ids = None
    with suppress(Refusal):
        ids = client.text_ids(prompt) if isinstance(prompt, str) else client.chat_ids(prompt)
    if ids and not is_real:
        return _Seen(ids)
    try:
        if isinstance(prompt, str) and not generates:
            real_ids, length = None, client.embedded_length(prompt)
        else:
            reply = client.generate(prompt, max_tokens=1, forced=_silencing_id(prompt, view, client))
            real_ids, length = reply.prompt_ids, reply.prompt_length
    except Refusal as refusal:
        return _Seen(ids, reason="the server refuses such a request", refusal=str(refusal))
    if real_ids:
        return _Seen(real_ids, contradicts_tokenize=real_ids != ids)
    if length is None:
        return _Seen(ids, reason="the server's answers have no count of prompt tokens")
    if ids is None:
        return _Seen(None, length, "the server has no route that gives ids")
    if length != len(ids):
        return _Seen(None, length, "a real request has another count than /tokenize gives", contradicts_tokenize=True)
    return _Seen(ids)


def _is_taken_as_a_chat(prompt: Prompt, seen: _Seen, client: Client) -> bool:
    """Say whether a text has the count of a chat that holds only that text, as it has at Ollama behind a gateway."""
    if isinstance(prompt, str) and seen.ids is None and client.kind is Kind.OTHER:
        with suppress(Refusal):
            chat = SampleChat("a text", [{"role": "user", "content": prompt}])
            return client.generate(chat, max_tokens=1).prompt_length == seen.length
    return False


def _silencing_id(prompt: Prompt, view: TrainingView, client: Client) -> int | None:
    """Choose an id that forces an empty reply, since llama.cpp fails on a tool call that is cut to one token."""
    is_parsed = client.kind is Kind.LLAMA_CPP and not isinstance(prompt, str) and prompt.tools
    return view.spec.eos.id if is_parsed and view.spec.eos else None


def _judged(
    prompt: Prompt, readings: list[Expected], seen: _Seen, view: TrainingView, client: Client
) -> tuple[Basis, tuple[IdDifference, ...]]:
    if (ids := seen.ids) is not None:
        # The server may add a BOS, so the readings are also compared from their ends.
        closest = max(readings, key=lambda each: (each.ids == ids, _overlap(each.ids, ids)))
        return Basis.IDS, tuple(differences(prompt, closest, ids, view, client))
    if seen.length is None:
        return Basis.REFUSED, ()
    if any(seen.length in each.lengths for each in readings):
        return Basis.COUNT, ()
    return Basis.COUNT, (IdDifference(IdCause.COUNT, str(len(readings[0].ids)), str(seen.length)),)


def _overlap(ids: list[int], others: list[int]) -> int:
    return shared_length(ids, others) + shared_length(ids[::-1], others[::-1])


def _first_renamed(view: TrainingView, client: Client) -> Renamed | None:
    """Find the first added token that the server reads otherwise. Fine-tunes change those, and the samples use few."""
    rows = view.spec.embedding_rows
    ids = sorted(token.id for token in view.checkpoint.added_tokens.values() if rows is None or token.id < rows)

    def served(some: list[int]) -> str | None:
        with suppress(Refusal):  # as at an id past the end of its vocabulary
            return client.text_of(some)
        return None

    def agrees(some: list[int]) -> bool:
        return letters(served(some) or "") == letters(view.decode(some))

    if not ids or served([0]) is None or agrees(ids):
        return None
    while len(ids) > 1:
        first, second = ids[: len(ids) // 2], ids[len(ids) // 2 :]
        ids = second if agrees(first) else first
    if agrees(ids):
        return None
    text = served(ids)
    return Renamed(view.decode(ids), ids[0], client.connection.quoted(text) if text else None)
