"""Turn a batch's differences from the reference into problems."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from padwise.audit.finding import Severity
from padwise.audit.measure.batch.parsed_batch import ParsedBatch
from padwise.audit.measure.batch.places import Places
from padwise.audit.measure.reference.difference import Cause, Placed
from padwise.audit.rules.rule import Problem
from padwise.audit.rules.subject import Skip, Subject
from padwise.records.unpacking import Flags

# Where an error leaves it unsure which tokens make up a sequence, these rules' warnings may only follow from it.
ECHOES_OF_A_MISREAD_ROW = ("special-tokens-differ", "packing-leaks")


class Wording(NamedTuple):
    severity: Severity
    message: str  # with a field for each of the difference's tokens, and one named `reference`
    remedy: str
    key: str | None = None  # the array that is wrong, if not the one that was compared


def flags_of(subject: Subject, cause: Cause, key: str = "input_ids") -> Flags:
    """Flag the tokens that differ for this cause. None is flagged if the batch could not be compared."""
    differences = subject.examined.differences
    found = () if isinstance(differences, str) else differences
    return _flags(subject.batch, [each for each in found if each.cause is cause and each.key == key], key)


def problems(subject: Subject, wordings: Mapping[Cause, Wording]) -> Iterator[Problem]:
    """Yield a problem for each cause in `wordings`, and for each set of tokens that it is found with."""
    if isinstance(differences := subject.examined.differences, str):
        raise Skip(differences)
    groups: dict[tuple[Cause, tuple[str, ...], str], list[Placed]] = {}
    for each in differences:
        if each.cause in wordings:
            groups.setdefault((each.cause, each.tokens, each.key), []).append(each)
    for (cause, tokens, key), placed in groups.items():
        wording = wordings[cause]
        reference = "the chat template" if placed[0].is_in_chat else "the tokenizer"
        message = wording.message.format(*tokens, reference=reference)
        first = min(placed, key=lambda each: (each.row, each.column))
        where = Places(_flags(subject.batch.whole or subject.batch, placed, key), wording.key or key, first.sampled)
        yield Problem(message, wording.remedy, where, wording.severity)


def _flags(batch: ParsedBatch, placed: Sequence[Placed], key: str) -> Flags:
    flags = np.zeros((batch.ids if key == "input_ids" or batch.labels is None else batch.labels).shape, bool)
    for each in placed:
        flags[each.row, each.column] = True
    return flags
