"""Find recorded samples in a sequence: as they were, tokenized again, or after another prompt.

Ids are searched for as strings, with one character for each id.
"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from padwise.audit.measure.batch.rollout import Likeness, Rollout, Sample, SampleSpan
from padwise.audit.measure.batch.rollouts.letters import Letters, Speller
from padwise.audit.measure.reference.roles import RoleIds
from padwise.checkpoint.chat.matching import shared_length

_DISTINCT = 6  # tokens. A shorter sample may stand anywhere by chance, and counts only where a reply is expected
_SLACK = 2  # tokens, by which a loss mask may be off
_LONGEST_PREFILL = 8  # untrained tokens that a template may put before a reply, such as an empty thought
_GRAM, _SIMILAR = 5, 0.7  # Texts are similar if one has this share of the other's runs of so many letters.


def _as_string(ids: Iterable[int]) -> str:
    return "".join(chr(each % (sys.maxunicode + 1)) for each in ids)


@dataclass(frozen=True, eq=False)
class _Entry:
    sample: Sample
    prompt: str
    ids: str
    letters: str

    @cached_property
    def body(self) -> str:
        """The ids without the stop id."""
        return self.ids[:-1] if self.sample.has_stopped else self.ids

    @property
    def is_distinct(self) -> bool:
        return len(self.body) >= _DISTINCT and len(self.letters) >= _DISTINCT


class SampleIndex:
    def __init__(self, samples: Iterable[Sample], speller: Speller, roles: RoleIds, only_pads: frozenset[int]) -> None:
        """`only_pads` may be sampled as any id is, and a mask that is made from the ids then hides them."""
        self._speller, self._roles = speller, roles

        def without_pads(ids: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(each for each in ids if each not in only_pads)

        forms = dict.fromkeys(samples)
        for each in list(forms):
            if ids := without_pads(each.ids):
                has_stopped = each.has_stopped and ids[-1] == each.ids[-1]
                forms[replace(each, prompt=without_pads(each.prompt), ids=ids, has_stopped=has_stopped)] = None
        self._entries = [
            _Entry(each, _as_string(each.prompt), _as_string(each.ids), speller.letters(each.ids).text)
            for each in forms
        ]
        self._distinct = [each for each in self._entries if each.is_distinct]
        self._short = {(each.ids, each.sample.is_own): each for each in self._entries if not each.is_distinct}

    def follows_a_prompt(self, rollout: Rollout) -> bool:
        """Say whether a sequence goes on from a prompt that was sampled from."""
        string = _as_string(rollout.ids.tolist())
        return any(string.startswith(each.prompt) for each in self._entries)

    def locate(self, rollout: Rollout) -> Rollout:
        """Return the sequence with the samples that stand in it."""
        search = _Search(rollout, self._speller, self._roles)
        anchored = [each for each in self._entries if search.string.startswith(each.prompt)]
        spans = _apart([], sorted(filter(None, map(search.exact, anchored)), key=search.rank))
        taken = {span.start for span in spans}
        others = [span for each in anchored if len(each.prompt) not in taken for span in search.altered(each)]
        if rollout.trained is None or not spans or search.has_more_than(spans):
            # After another prompt, a short sample counts only if it is trained, and one stands for all its equals.
            elsewhere = [*self._distinct, *(self._short.values() if search.trains_outside(spans) else ())]
            others += [span for each in dict.fromkeys([*anchored, *elsewhere]) for span in search.anywhere(each)]
        spans = sorted(_apart(spans, sorted(others, key=search.rank)), key=lambda span: span.start)
        replies = [span for span in spans if span.follows_prompt or rollout.is_trained(span)]
        is_only_prompt = any(each.prompt == search.string for each in anchored)
        return replace(
            rollout,
            prompt_length=replies[0].start if replies else len(rollout.ids) if is_only_prompt else None,
            spans=replies,
            quotes=[span for span in spans if span not in replies],
        )


def _apart(chosen: list[SampleSpan], candidates: Iterable[SampleSpan]) -> list[SampleSpan]:
    """Add each candidate that overlaps no earlier choice."""
    for span in candidates:
        if all(span.end <= other.start or other.end <= span.start for other in chosen):
            chosen = [*chosen, span]
    return chosen


class _Search:
    """The ways in which a sample can stand in one sequence."""

    def __init__(self, rollout: Rollout, speller: Speller, roles: RoleIds) -> None:
        self._speller, self._roles = speller, roles
        self._ids: list[int] = rollout.ids.tolist()
        self._trained = np.zeros(len(self._ids), bool) if rollout.trained is None else rollout.trained
        self.string = _as_string(self._ids)

    @cached_property
    def _letters(self) -> Letters:
        return self._speller.letters(self._ids)

    def rank(self, span: SampleSpan) -> tuple[int, ...]:
        """Put first the longest span, then the most faithful, then the one whose prompt is most like the sequence's."""
        assert span.sample is not None
        prompt, before = _as_string(span.sample.prompt), self.string[: span.start]
        shared = shared_length(prompt, before) + shared_length(prompt[::-1], before[::-1])
        is_cut = span.end - span.start < len(span.sample.ids)
        length = span.end - span.start
        return -length, span.likeness.value, not span.follows_prompt, -shared, is_cut, not span.sample.is_own

    def has_more_than(self, spans: Sequence[SampleSpan]) -> bool:
        """Say whether a token outside these spans is trained, or the first of them may follow earlier samples."""
        first = min(span.start for span in spans)
        return self.trains_outside(spans) or not self._roles.ends.isdisjoint(self._ids[:first])

    def trains_outside(self, spans: Iterable[SampleSpan]) -> bool:
        rest = self._trained.copy()
        for span in spans:
            rest[span.tokens] = False
        return bool(rest.any())

    def exact(self, entry: _Entry) -> SampleSpan | None:
        """Match a sample that follows its prompt whole, or as far as the sequence goes."""
        found = self.string[len(entry.prompt) :][: len(entry.ids)]
        return self._same_ids(entry, len(entry.prompt), len(found)) if found and entry.ids.startswith(found) else None

    def altered(self, entry: _Entry) -> Iterator[SampleSpan]:
        """Match what follows a sample's prompt, where that is the sample's start or much of its text."""
        start, size = len(entry.prompt), len(self._ids)
        shared = shared_length(entry.ids, self.string[start:])
        first = next((at for at in range(start, min(start + _LONGEST_PREFILL, size)) if self._trained[at]), None)
        if first is None:
            if shared and shared >= min(len(entry.body), _DISTINCT):
                yield self._same_ids(entry, start, shared)
            return
        end = next((at for at in range(first, size) if not self._trained[at]), size)
        rest = self._ids[start + shared : end]
        if shared and (shared == len(entry.body) or all(map(self._speller.is_blank, rest))):
            yield self._same_ids(entry, start, shared)  # It was cut, as at a stop string, or it lost its stop id.
        elif letters := self._speller.letters(self._ids[first:end]).text:
            has_ending = self._ids[end - 1] in self._roles.ends
            if entry.letters.startswith(letters) and (letters == entry.letters or end - first >= _DISTINCT):
                yield SampleSpan(start, end, has_ending, entry.sample, Likeness.SAME_TEXT)
            elif _is_similar(letters, entry.letters):
                yield SampleSpan(start, end, has_ending, entry.sample, Likeness.SIMILAR_TEXT)

    def anywhere(self, entry: _Entry) -> Iterator[SampleSpan]:
        """Match a sample's ids or its letters wherever they stand."""
        spans = [
            self._same_ids(entry, at, shared_length(entry.ids, self.string[at:]))
            for at in _places(entry.body or entry.ids, self.string)
        ]
        spans += [self._same_text(entry, at) for at in _places(entry.letters, self._letters.text)]
        return (span for span in spans if entry.is_distinct or span.follows_prompt or self._is_a_trained_run(span))

    def _same_ids(self, entry: _Entry, start: int, length: int) -> SampleSpan:
        has_ending = entry.sample.has_stopped and length == len(entry.ids)
        follows_prompt = start == len(entry.prompt) and self.string.startswith(entry.prompt)
        return SampleSpan(start, start + length, has_ending, entry.sample, follows_prompt=follows_prompt)

    def _same_text(self, entry: _Entry, at: int) -> SampleSpan:
        """Make a span of a sample's letters, and of the blank tokens around them that are the sample's too."""
        ids, sample, is_blank = self._ids, entry.sample, self._speller.is_blank
        start, end = self._letters.tokens[at].start, self._letters.tokens[at + len(entry.letters) - 1].stop
        length = len(entry.prompt)
        follows_prompt = length <= start and self.string.startswith(entry.prompt)
        follows_prompt = follows_prompt and all(map(is_blank, ids[length:start]))
        leading = set(sample.ids[: next(at for at, each in enumerate(sample.ids) if not is_blank(each))])
        while start > (length if follows_prompt else 0) and (follows_prompt or ids[start - 1] in leading):
            start -= 1
        has_ending, special = False, self._roles.special | self._roles.ends
        for index in range(end, len(ids)):
            is_special = ids[index] in special
            if has_ending or (ids[index] not in sample.ids if is_special else not is_blank(ids[index])):
                break
            if is_special:
                end, has_ending = index + 1, sample.has_stopped and ids[index] == sample.ids[-1]
        return SampleSpan(start, end, has_ending, sample, Likeness.SAME_TEXT, follows_prompt)

    def _is_a_trained_run(self, span: SampleSpan) -> bool:
        before, after = span.start - _SLACK - 1, span.end + _SLACK + 1
        is_bounded = not self._trained[max(before, 0) : span.start].all()
        is_bounded &= after > len(self._ids) or not self._trained[span.end : after].all()
        return is_bounded and bool(self._trained[span.tokens].mean() > 0.5)


def _places(part: str, whole: str) -> Iterator[int]:
    at = whole.find(part) if part else -1
    while at >= 0:
        yield at
        at = whole.find(part, at + len(part))


def _is_similar(letters: str, sampled: str) -> bool:
    if sampled.endswith(letters):  # as an answer is, however short, once its reasoning is dropped
        return True
    grams, known = ({text[at : at + _GRAM] for at in range(len(text) - _GRAM + 1)} for text in (letters, sampled))
    return len(grams & known) > _SIMILAR * len(grams)
