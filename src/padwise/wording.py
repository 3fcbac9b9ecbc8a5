"""Put numbers, tokens and lists into sentences."""

import re
import unicodedata
from collections.abc import Iterable
from difflib import get_close_matches


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def share(part: float, whole: float = 1.0) -> str:
    """Write a percentage that never rounds something to nothing."""
    percent = 100 * part / whole if whole else 0.0
    if 0 < percent < 0.1:
        return "under 0.1%"
    return f"{percent:.1f}%" if 0 < percent < 10 else f"{percent:.0f}%"


def listed(items: Iterable[object], most: int = 5) -> str:
    texts = list(map(str, items))
    if len(texts) > most:
        texts[most:] = [f"{len(texts) - most:,} more"]
    return " and ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))


def character(text: str) -> str:
    """Show a character as it is, or its code point if it would be invisible alone."""
    return text if unicodedata.category(text)[0] not in "CMZ" else f"U+{ord(text):04X}"


def printable(text: str) -> str:
    """Escape what could move a terminal's cursor, change its colours or reorder a line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def printable_lines(text: str) -> str:
    """Make each line of a text printable, and keep the line ends."""
    return "\n".join(map(printable, text.split("\n")))


def without_commands(line: str) -> str:
    """Escape a line so that a CI runner, which reads the log, does not take it for a command."""
    return re.sub(r"^(\s*:)(?=:)|(##)(?=\[)", r"\g<0>\\", line)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    return "".join(f" Did you mean {match}?" for match in get_close_matches(word, sorted(known), n=1))
