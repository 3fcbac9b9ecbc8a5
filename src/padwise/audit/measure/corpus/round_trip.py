"""Decode stretches of ids and encode them again. A tokenizer gives its own ids back, and not another's."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import dropwhile, groupby, pairwise
from typing import NamedTuple

from tokenizers import Tokenizer

from padwise.audit.measure.corpus.markers import Markers

WINDOW = 256  # tokens
_EDGE = 3  # tokens at a stretch's ends, which may be the pieces of a word or of a character
_BYTE, _OF_A_WORD = re.compile(r"<0x[0-9A-F]{2}>"), re.compile(r"[^\W_]|\ufffd")


class RoundTrip(NamedTuple):
    compared: int
    changed: int
    texts: list[str]  # between the special tokens


def round_trip(backend: Tokenizer, window: Sequence[int], markers: Markers) -> RoundTrip:
    """`backend` must neither pad nor cut."""

    special = set(markers.special)

    def is_plain(token: int) -> bool:
        return 0 <= token < markers.vocabulary and token not in special

    def is_byte(token: int) -> bool:
        return is_plain(token) and bool(_BYTE.fullmatch(backend.id_to_token(token) or ""))

    # A character that is cut spoils the whole run of byte tokens around it.
    whole = list(dropwhile(is_byte, reversed(list(dropwhile(is_byte, window)))))[::-1]
    compared, changed, texts = 0, Counter[int](), []
    for before, ids in pairwise([[-1], *(list(group) for _, group in groupby(whole, is_plain))]):
        if not is_plain(ids[0]) or before[-1] == markers.unk:  # which may stand in the middle of a word
            continue
        texts.append(backend.decode(ids, skip_special_tokens=False))
        compared += len(inner := ids[_EDGE:-_EDGE])
        changed += Counter(inner) - Counter(backend.encode(texts[-1], add_special_tokens=False).ids)
    # White space and punctuation also change where a text was encoded line by line.
    in_words = sum(times for token, times in changed.items() if _OF_A_WORD.search(backend.decode([token])))
    return RoundTrip(compared, in_words, texts)
