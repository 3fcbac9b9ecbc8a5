"""Name the places where rollouts are trained otherwise than they were sampled.

The batches are judged together, since one row cannot show whether a mask is a choice, or whether a sample was cut.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from padwise.audit.measure.batch.parsed_batch import ParsedBatch, among
from padwise.audit.measure.batch.rollout import Likeness, Rollout, SampleSpan
from padwise.audit.measure.batch.rollouts.letters import Speller
from padwise.audit.measure.batch.rollouts.masks import hidden_text, trained_tokens
from padwise.audit.measure.reference.difference import Cause, Placed
from padwise.audit.measure.reference.loss_mask import runs_of
from padwise.audit.measure.reference.reference import Reference
from padwise.checkpoint.chat.matching import shared_length
from padwise.records.unpacking import Flags

_SHOWN = 8  # sampled ids that are kept for a drawing
_CHOSEN = 0.25  # of the tokens. If holes leave more out, the trainer chooses tokens, as by their entropy


class _Located(NamedTuple):
    number: int  # of its batch
    batch: ParsedBatch  # with its samples
    rollout: Rollout

    def at(self, cause: Cause, index: int, *tokens: str, sampled: Sequence[int] = ()) -> "_Fault":
        column = int(self.rollout.columns[min(index, len(self.rollout.columns) - 1)])
        return self.number, Placed(cause, tokens, "input_ids", self.rollout.row, column, False, tuple(sampled[:_SHOWN]))


_Fault = tuple[int, Placed]  # with the number of its batch


def rollout_faults(batches: Sequence[ParsedBatch], reference: Reference) -> Iterator[_Fault]:
    located = [
        _Located(number, batch.whole or batch, rollout)
        for number, batch in enumerate(batches)
        for rollout in batch.rollouts
        if batch.is_trained and rollout.trained is not None
    ]
    for each in located:
        if span := each.rollout.changed_span:
            yield _change(each, span, reference)
    # In data like any other, the chat's turns say what should be trained.
    sampled = [each for each in located if batches[each.number].is_sampled]
    hidden = {each.number: each.batch for each in sampled}
    hidden_flags = {number: hidden_text(batch) for number, batch in hidden.items()}
    for each in sampled:
        places = np.flatnonzero(hidden_flags[each.number][each.rollout.row, each.rollout.columns])
        yield from (each.at(Cause.HIDDEN_BETWEEN_SAMPLES, int(at)) for at in places[:1])
    seen = [each for each in sampled if each.rollout.is_seen]
    intact = [each for each in seen if not each.rollout.changed_span]
    for each in intact:
        yield from _unsampled(each)
    yield from _untrained(intact)
    yield from _lost_endings(seen)
    unseen = [each for each in sampled if not each.rollout.is_seen]
    for each in unseen:
        yield from _past_a_stop(each, reference)
        yield from _trained_pad(each)
    yield from _endings_outside_the_mask(unseen)
    yield from _of_stored_rows([each for each in unseen if each.batch.is_from_file])


def _change(each: _Located, span: SampleSpan, reference: Reference) -> _Fault:
    """Name the first difference between a sequence and a sample in it, that sample's prompt included."""
    assert span.sample is not None
    ids, prompt = each.rollout.ids.tolist(), span.sample.prompt
    sampled = (*prompt, *span.sample.ids)
    at = shared_length(ids, sampled)
    if at >= len(prompt) and (span.follows_prompt or span.likeness is not Likeness.SAME_IDS):
        cause = Cause.SAMPLE_RETOKENIZED if span.likeness is Likeness.SAME_TEXT else Cause.SAMPLE_REWRITTEN
    else:
        speller = Speller(reference.checkpoint.backend, reference.roles.special)
        is_same_text = speller.letters(prompt).text == speller.letters(ids[: span.start]).text
        cause = Cause.PROMPT_RETOKENIZED if is_same_text else Cause.PROMPT_REWRITTEN
    return each.at(cause, at, sampled=sampled[at:])


def _trained(rollout: Rollout) -> Flags:
    assert rollout.trained is not None
    return rollout.trained


def _unsampled(each: _Located) -> Iterator[_Fault]:
    """Flag the trained tokens that stand outside every sample."""
    rollout, batch = each.rollout, each.batch
    stray, ending_at = _trained(rollout).copy(), {span.end: span.has_ending for span in rollout.spans}
    for span in rollout.spans:
        stray[span.tokens] = False
    if (runs := runs_of(stray)) and runs[0][0] == 1:
        if batch.is_imitated:  # Supervised training may take the whole chat.
            return
        yield each.at(Cause.PROMPT_REINFORCED, 1)
        runs = runs[1:]
    for start, end in runs:
        if start in ending_at and rollout.ids[start] in batch.roles.ends and (end == start + 1 or ending_at[start]):
            yield each.at(Cause.SECOND_ENDING if ending_at[start] else Cause.ADDED_ENDING, start)
        else:
            yield each.at(Cause.NOT_SAMPLED, start)
    if not runs:
        yield from _trained_pad(each)


def _trained_pad(each: _Located) -> Iterator[_Fault]:
    """Flag a loss on the pad after the last sample's stop id."""
    rollout, batch = each.rollout, each.batch
    trained, after = trained_tokens(batch), int(rollout.columns[-1]) + 1
    is_closed = bool(rollout.spans) and rollout.spans[-1].has_ending and after < batch.ids.shape[1]
    if is_closed and trained is not None and trained[rollout.row, after] and batch.pads[rollout.row, after]:
        yield each.number, Placed(Cause.PAD_AFTER_SAMPLE, (), "input_ids", rollout.row, after, False)


def _untrained(located: Sequence[_Located]) -> list[_Fault]:
    """Flag the trained samples whose first or last tokens are untrained. One that is left out whole is a choice.

    So are holes within a sample. Where a clipped ratio could have made a gap, it counts only if most samples have it.
    """
    found: dict[tuple[Cause, bool], list[_Fault]] = defaultdict(list)
    samples = tokens = in_holes = 0
    for each in located:
        for span in filter(each.rollout.is_trained, each.rollout.spans):
            is_pad = among(each.rollout.ids[span.tokens], each.batch.only_pads)
            left_out = ~_trained(each.rollout)[span.tokens] & ~is_pad
            left_out[-1] &= not (span.has_ending and span.sample and span.sample.may_end_in_pad)
            runs, size = runs_of(left_out), len(left_out)
            has_holes = any(start > 0 and end < size for start, end in runs)
            samples, tokens, in_holes = samples + 1, tokens + size, in_holes + has_holes * int(left_out.sum())
            for start in (start for start, end in runs if start == 0 or end == size):
                is_ending = span.has_ending and start == size - 1
                cause = Cause.UNTRAINED_STOP if is_ending else Cause.SAMPLE_PARTLY_UNTRAINED
                found[cause, start == 0].append(each.at(cause, span.start + start))
    if in_holes > _CHOSEN * tokens:
        return []
    may_be_clipped = in_holes or any(each.batch.observed.lowers_tokens for each in located)
    least = samples / 2 if may_be_clipped else 0
    return [fault for alike in found.values() if len(alike) >= least for fault in alike]


def _lost_endings(located: Sequence[_Located]) -> Iterator[_Fault]:
    """Flag the samples that lack only their stop id. A row that fills its batch may have been cut just there."""
    stopped = [
        (each, span, span.sample.ids)
        for each in located
        for span in filter(each.rollout.is_trained, each.rollout.spans)
        if span.sample and span.sample.has_stopped and not span.sample.may_end_in_pad and span.is_as_sampled
    ]
    lost = [(each, span, ids) for each, span, ids in stopped if span.end - span.start == len(ids) - 1]
    is_usual = len(lost) > 1 and 2 * len(lost) > sum(span.end == len(each.rollout.ids) for each, span, _ in stopped)
    for each, span, ids in lost:
        last_column = np.flatnonzero(~each.batch.pads.all(0))[-1]
        if is_usual or span.end < len(each.rollout.ids) or each.rollout.columns[-1] < last_column:
            yield each.at(Cause.LOST_STOP, span.end - 1, sampled=ids[-2:])


def _past_a_stop(each: _Located, reference: Reference) -> Iterator[_Fault]:
    """Flag a run of trained tokens that goes on after an id at which every sampler stops."""
    rollout = each.rollout
    for span in rollout.spans:
        if len(stops := np.flatnonzero(among(rollout.ids[span.start : span.end - 1], reference.sure_stops))):
            at = span.start + int(stops[0])
            if rollout.ids[at + 1] == rollout.ids[at] and span.end == at + 2:
                yield each.at(Cause.SECOND_ENDING, at + 1)
            else:
                yield each.at(Cause.TRAINED_PAST_STOP, at + 1, reference.checkpoint.text_of(int(rollout.ids[at])) or "")


def _endings_outside_the_mask(located: Sequence[_Located]) -> Iterator[_Fault]:
    """Flag the endings at which the loss stops short, if most do. A script may close a sample that was cut."""
    spans = [(each, span) for each in located for span in each.rollout.spans]
    longest = max((span.end - span.start for _, span in spans), default=0)
    for is_last in (False, True):
        alike = [(each, span) for each, span in spans if (span is each.rollout.spans[-1]) == is_last]
        short = [
            (each, span)
            for each, span in alike
            if not span.has_ending
            and among(each.rollout.ids[span.end :][:1], each.batch.roles.ends).any()
            and (span.end - span.start < longest or span.end + 1 == len(each.rollout.ids))
        ]
        if 2 * len(short) > len(alike):
            yield from (each.at(Cause.STOP_OUTSIDE_MASK, span.end) for each, span in short)


def _of_stored_rows(located: Sequence[_Located]) -> Iterator[_Fault]:
    """Flag what most of a file's rows have: no trained token, a loss that starts late, or no ending though uncut."""
    trained = [each for each in located if each.rollout.spans]
    if not trained:
        yield from (each.at(Cause.ALL_SAMPLES_MASKED, each.rollout.prompt_length or 0) for each in located)
    late = [each for each in trained if each.rollout.spans[0].start == (each.rollout.prompt_length or 0) + 1]
    if 2 * len(late) > len(trained):
        yield from (each.at(Cause.SAMPLE_PARTLY_UNTRAINED, each.rollout.spans[0].start - 1) for each in late)
    if any(among(each.rollout.ids[each.rollout.spans[-1].end - 1 :], each.batch.roles.ends).any() for each in trained):
        return
    # A limit may be on the last sample, on all that follows the prompt, or on the whole sequence.
    lengths = np.array(
        [
            [len(each.ids) - start for start in (each.spans[-1].start, each.prompt_length or 0, 0)]
            for _, _, each in trained
        ]
    ).reshape(-1, 3)
    uncut = [each for each, own in zip(trained, lengths, strict=True) if (own < lengths.max(0)).all()]
    if len(uncut) > 1 and 2 * len(uncut) >= len(trained):
        yield from (each.at(Cause.NO_SAMPLE_ENDS, len(each.rollout.ids) - 1) for each in uncut)
