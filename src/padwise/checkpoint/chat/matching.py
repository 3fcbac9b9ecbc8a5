"""Find tokens and chat markers in text."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import groupby

# What a marker looks like when the vocabulary has no token for it: <|user|>, <end_of_turn>, <<SYS>>, [INST].
MARKER_SHAPE = re.compile(r"<</?[A-Z]+>>|<[|｜][^<>\s]{1,40}>|</?[A-Za-z_]\w*\|?>|\[/?[A-Z][A-Z_]+\]")
# Vocabularies add the tags of HTML to read web pages, and byte tokens to spell what they otherwise lack.
_ORDINARY = re.compile(
    r"</?(html|head|title|body|header|footer|nav|section|article|div|span|iframe|p|br|hr|h[1-6]|blockquote|pre|code"
    r"|a|b|i|u|s|em|strong|sub|sup|img|ul|ol|li|dl|dt|dd|table|caption|thead|tbody|tfoot|tr|th|td)>|<0x[0-9A-F]{2}>"
)
_FEW_TEXTS = 16
_MOST_LEVELS = 16


def is_marker(token: str) -> bool:
    """Tell whether an added token is a name between signs, such as <|file_sep|> or [E1], and so no word or space."""
    text = token.strip().strip("▁")
    if len(text) < 3 or _ORDINARY.fullmatch(text):
        return False
    is_enclosed = all(end != "_" and unicodedata.category(end)[0] in "PS" for end in (text[0], text[-1]))
    return is_enclosed and (any(map(str.isalnum, text)) or bool(MARKER_SHAPE.fullmatch(text)))


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern for any of `texts`, preferring the longest, as a tokenizer does."""
    return re.compile(_alternatives(sorted(set(texts)), 0) or "(?!)")


def _alternatives(texts: list[str], level: int) -> str:
    """Group sorted texts by how they start. A flat list would try each of thousands of reserved tokens at each "<"."""
    if len(texts) <= _FEW_TEXTS or level == _MOST_LEVELS:
        return "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))
    branches = []
    for _, each in groupby(texts, lambda text: text[:1]):
        group = list(each)
        start = group[0][: shared_length(group[0], group[-1])]
        branches.append(f"{re.escape(start)}(?:{_alternatives([text[len(start) :] for text in group], level + 1)})")
    return "|".join(reversed(branches))  # the empty text sorts first, and must be tried last


def shared_length(*sequences: Sequence[object]) -> int:
    """Count the items that the sequences agree on, from their start."""
    first, shortest = sequences[0], min(map(len, sequences))
    if all(each[:shortest] == first[:shortest] for each in sequences):
        return shortest
    return next(index for index, items in enumerate(zip(*sequences, strict=False)) if len(set(items)) > 1)
