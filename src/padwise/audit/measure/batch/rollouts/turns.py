"""Compare the parts of a rollout that the model did not write: its first prompt, and what follows each sample."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from padwise.audit.measure.batch.rollout import Rollout, SampleSpan
from padwise.audit.measure.reference.difference import Cause, Difference, FoundSequence, Verdict
from padwise.audit.measure.reference.reference import Reference


def without_samples(rollout: Rollout) -> NDArray[np.int64]:
    """Give the ids, with -1 for each that the model wrote, or may have written."""
    ids = rollout.ids.copy()
    for span in (*rollout.spans, *rollout.quotes):
        ids[span.tokens] = -1
    if not rollout.is_seen:
        ids[rollout.prompt_length :] = -1
    return ids


def compare_turns(rollout: Rollout, reference: Reference, *, is_open: bool) -> Verdict:
    """Compare a rollout with the template. With `is_open`, the model is to go on from the rollout's end."""
    prompt = rollout.ids[: rollout.prompt_length]
    verdict = reference.compare_for_decoder(FoundSequence(prompt, None, False, False, is_prompt=True))
    found = list(verdict.differences)
    for span, end in _gaps(rollout, is_open=is_open):
        if span.sample is None and not reference.sure_stops.isdisjoint(rollout.ids[span.start : span.end - 1].tolist()):
            continue  # The mask runs on past a stop id, so it does not show where the sample ends.
        ids, stop = rollout.ids[span.end : end], int(rollout.ids[span.end - 1]) if span.has_ending else None
        if verdict.is_chat and reference.chats:
            differences = reference.chats.compare_after_sample(ids, stop, prompt)
        else:
            again = np.flatnonzero(np.isin(ids, list(reference.roles.openers - reference.roles.ends)))
            differences = [Difference(Cause.OPENS_AGAIN, at) for at in again[:1].tolist()]
        found += [each._replace(at=span.end + each.at) for each in differences]
    own = [each for each in found if not any(span.start <= each.at < span.end for span in rollout.quotes)]
    return replace(verdict, differences=own)


def _gaps(rollout: Rollout, *, is_open: bool) -> Iterator[tuple[SampleSpan, int]]:
    """Yield each sample that another follows, with that one's start. Where a sample was changed, its end is unsure."""
    ends = [*(span.start for span in rollout.spans[1:]), *([len(rollout.ids)] if is_open else [])]
    changed = rollout.changed_span
    for span, end in zip(rollout.spans, ends, strict=False):
        if span is changed:
            return
        yield span, end
