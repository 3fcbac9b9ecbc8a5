"""How a server's ids differ from training's, and why."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum
from unicodedata import normalize

from padwise.audit.measure.batch.places import aligned, shown_token
from padwise.audit.measure.samples import SampleChat
from padwise.audit.measure.server.client import Client, Prompt
from padwise.audit.measure.server.connection import Refusal, found_at
from padwise.audit.measure.server.expected import Expected, TrainingView
from padwise.checkpoint.chat.matching import shared_length

_AROUND = 5  # tokens that are drawn on each side of a difference
_ALIGNED = 3  # tokens that must agree beside a BOS or an EOS, for that to be the difference


class IdCause(Enum):
    DOUBLED_BOS = "doubled BOS"
    ADDED_BOS = "added BOS"
    MISSING_BOS = "missing BOS"
    OTHER_BOS = "another BOS"
    ADDED_EOS = "added EOS"
    MISSING_EOS = "missing EOS"
    VOCABULARY = "another vocabulary"
    SPLIT_MARKER = "marker tokenized as text"
    TOKENIZER = "same text, other ids"
    LOADER = "same text, with the ids of tokenizer.json"
    UNCOMPOSED = "accents not composed"
    TEMPLATE = "another text"
    DROPPED_TOOLS = "tools dropped"
    COUNT = "another count of tokens"


@dataclass(frozen=True)
class IdDifference:
    cause: IdCause
    expected: str  # training's first token that differs, its lost marker, or its count of tokens. Empty past the end
    found: str  # the server's
    drawing: tuple[str, ...] = ()


def differences(
    prompt: Prompt, expected: Expected, found: list[int], view: TrainingView, client: Client
) -> Iterator[IdDifference]:
    """Yield how the ids differ. A fault at either end is mended before the rest is compared, so it hides no other."""
    ids = expected.ids
    if found == ids:
        return
    if not means_the_same(found, view, client):
        yield _in_vocabulary(ids, found, view, client)
        return
    if at_start := _at_start(ids, found, view):
        cause, mended = at_start
        yield _drawn(cause, ids, found, view, 0 if cause is not IdCause.DOUBLED_BOS else 1)
        found = mended
    if at_end := _at_end(ids, found, view):
        cause, mended = at_end
        shorter = min(len(found), len(mended))
        yield _drawn(cause, mended, found, view, shorter)
        found = mended
    if found != ids:
        cause = _within(prompt, expected, found, view, client)
        difference = _drawn(cause, ids, found, view, shared_length(ids, found))
        if cause is IdCause.SPLIT_MARKER:  # the ids may part at a space before it
            difference = replace(difference, expected=shown_token(view.checkpoint, _lost_markers(ids, found, view)[0]))
        yield difference


def means_the_same(ids: list[int], view: TrainingView, client: Client) -> bool:
    """Say whether the server reads these ids as the model's tokenizer does. Assume so if it will not say."""
    if any(view.checkpoint.text_of(each) is None for each in ids):
        return False
    try:
        served = letters(client.text_of(ids))
    except Refusal:
        return True
    return any(served == letters(view.decode(ids, skip_special_tokens=skip)) for skip in (False, True))


def letters(text: str) -> str:
    """Remove what decoders disagree on: spaces, the marks that stand for them, and parts of characters."""
    return re.sub(r"[\s▁#\ufffd]|</w>", "", text)


def _at_start(ids: list[int], found: list[int], view: TrainingView) -> tuple[IdCause, list[int]] | None:
    """Find a fault at the start. Return its cause, and the server's ids with training's start."""
    if not ids or not found or _start_alike(ids, found):
        return None
    has_bos = ids[:1] == view.encoder.frame.prefix[:1] or (view.spec.bos is not None and ids[0] == view.spec.bos.id)
    if has_bos and found[:2] == [ids[0]] * 2 != ids[:2]:
        return IdCause.DOUBLED_BOS, found[1:]
    is_foreign = found[1:] == ids and view.decode(found[:1]).strip()  # as the default BOS of a GGUF file can be
    if is_foreign or (view.is_control(found[0]) and _start_alike(ids, found[1:])):
        return IdCause.ADDED_BOS, found[1:]
    if has_bos and _start_alike(ids[1:], found):
        return IdCause.MISSING_BOS, ids[:1] + found
    if has_bos and _start_alike(ids[1:], found[1:]):
        return IdCause.OTHER_BOS, ids[:1] + found[1:]
    return None


def _at_end(ids: list[int], found: list[int], view: TrainingView) -> tuple[IdCause, list[int]] | None:
    ours, theirs = ids[::-1], found[::-1]
    if not ids or not found or _start_alike(ours, theirs):
        return None
    if found[-1] in view.end_ids and _start_alike(ours, theirs[1:]):
        return IdCause.ADDED_EOS, found[:-1]
    if ids[-1:] == view.encoder.frame.suffix[-1:] and _start_alike(ours[1:], theirs):
        return IdCause.MISSING_EOS, found + ids[-1:]
    return None


def _start_alike(ids: list[int], others: list[int]) -> bool:
    return ids[:_ALIGNED] == others[:_ALIGNED]


def _within(prompt: Prompt, expected: Expected, found: list[int], view: TrainingView, client: Client) -> IdCause:
    ids, served_text, is_text = expected.ids, view.decode(found), isinstance(prompt, str)
    if view.saved_ids(expected.text, is_framed=is_text) == found:
        return IdCause.LOADER
    if (composed := normalize("NFC", expected.text)) != expected.text:
        with suppress(Refusal):
            is_same_if_composed = is_text or normalize("NFC", served_text) == view.decode(ids)
            if is_same_if_composed and ids == client.text_ids(composed, is_framed=is_text):
                return IdCause.UNCOMPOSED
    if isinstance(prompt, SampleChat) and not _is_same_text(expected, found, view, client):
        names = [str(found_at(tool, "function", "name")) for tool in prompt.tools or ()]
        is_dropped = any(name in expected.text and name not in served_text for name in names)
        return IdCause.DROPPED_TOOLS if is_dropped else IdCause.TEMPLATE
    return IdCause.SPLIT_MARKER if _lost_markers(ids, found, view) else IdCause.TOKENIZER


def _lost_markers(ids: list[int], found: list[int], view: TrainingView) -> list[int]:
    unknown = {view.encoder.pipeline.unk_id} - view.end_ids  # UNK is no marker, unless it has another role too
    markers = (each for each in dict.fromkeys(ids) if view.is_control(each) and each not in unknown)
    return [each for each in markers if found.count(each) < ids.count(each)]


def _is_same_text(expected: Expected, found: list[int], view: TrainingView, client: Client) -> bool:
    if view.decode(found) == view.decode(expected.ids):
        return True
    with suppress(Refusal):  # a tokenizer that adds a space decodes to other text than it was given
        return any(client.text_ids(expected.text, is_framed=is_framed) == found for is_framed in (False, True))
    return False


def _in_vocabulary(ids: list[int], found: list[int], view: TrainingView, client: Client) -> IdDifference:
    at = shared_length(ids, found)
    names = {}
    with suppress(Refusal):
        for each in found[max(at - _AROUND, 0) : at + _AROUND + 1]:
            names[each] = client.connection.quoted(client.text_of([each]).replace(" ", "·"))[:28]
    return _drawn(IdCause.VOCABULARY, ids, found, view, at, names)


def _drawn(
    cause: IdCause, ids: list[int], found: list[int], view: TrainingView, at: int, served: dict[int, str] | None = None
) -> IdDifference:
    """Draw a difference. `served` holds the server's own names for ids, where they are not the model's."""
    shown = range(max(at - _AROUND, 0), min(at + _AROUND + 1, max(len(ids), len(found))))

    def cells(side: Sequence[int], index: int, names: dict[int, str] | None) -> tuple[str, str]:
        if index >= len(side):
            return "", ""
        name = shown_token(view.checkpoint, side[index]) if names is None else names.get(side[index], "?")
        return name, str(side[index])

    columns = [(*cells(ids, i, None), *cells(found, i, served), "^" if i == at else "") for i in shown]
    drawing = aligned(["training", "", "server", "", ""], list(columns), shown.index(at))
    return IdDifference(cause, cells(ids, at, None)[0], cells(found, at, served)[0], drawing)
