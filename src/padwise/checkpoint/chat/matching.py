"""Find tokens and chat markers in text."""

import re
from collections.abc import Iterable, Sequence

# What a marker looks like when the vocabulary has no token for it: <|user|>, <end_of_turn>, <<SYS>>, [INST].
MARKER_SHAPE = re.compile(r"<</?[A-Z]+>>|<[|｜][^<>\s]{1,40}>|</?[A-Za-z_]\w*\|?>|\[/?[A-Z][A-Z_]+\]")


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern for any of `texts`, preferring the longest, as a tokenizer does."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def shared_length(*sequences: Sequence[object]) -> int:
    """How many items the sequences agree on, from their start."""
    first, shortest = sequences[0], min(map(len, sequences))
    if all(each[:shortest] == first[:shortest] for each in sequences):
        return shortest
    return next(index for index, items in enumerate(zip(*sequences, strict=False)) if len(set(items)) > 1)
