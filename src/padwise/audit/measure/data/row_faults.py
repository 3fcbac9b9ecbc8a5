"""Faults that show in a row as it was read, and not in any one of its sequences."""

import re

import numpy as np
from numpy.typing import NDArray

from padwise.checkpoint.chat.matching import shared_length
from padwise.messages.message import is_excluded
from padwise.records.record import Chat, Preference, Text

_SENTENCE_END = re.compile(r"""([.!?:。！？…]["'”’」』)\]_*]*|[」』])\s*$""")
_SENTENCE_WITHIN = re.compile(r"""[.!?]["'”’]? +["'“‘]?[^\Wa-z\d]|。.""")
_SHORTEST_WRAPPED_LINE = 30


def ends_in_mid_sentence(line: str, following: str) -> bool:
    """Say whether two lines are from prose that was wrapped, and not from a list with no capitals or full stops."""
    runs_on = len(line) >= _SHORTEST_WRAPPED_LINE and following[:1].isalpha() and not following[0].isupper()
    if not runs_on or _SENTENCE_END.search(line[-10:]):
        return False
    return _SENTENCE_WITHIN.search(f"{line[-200:]} {following[:200]}") is not None


def has_two_prompts(pair: Preference) -> bool:
    """Say whether the sides part before the assistant first says something different."""
    match pair.chosen, pair.rejected:
        case Chat(chosen), Chat(rejected):
            for one, other in zip(chosen, rejected, strict=False):
                if one != other:
                    return any(each["role"] != "assistant" or is_excluded(each) for each in (one, other))
        case Text(chosen), Text(rejected):  # dialogues written out as text, as Anthropic's HH data has them
            return shared_length(chosen, rejected) < min(chosen.find("Assistant:"), rejected.find("Assistant:"))
    return False


def sameness(chosen: NDArray[np.uint32], rejected: NDArray[np.uint32], limit: int | None) -> str | None:
    if np.array_equal(chosen, rejected):
        return "same"
    return "same when cut" if limit and np.array_equal(chosen[:limit], rejected[:limit]) else None
