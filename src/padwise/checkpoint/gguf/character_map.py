"""Normalise by a SentencePiece character map as llama.cpp does: replace the longest key at each place.

`tokenizers` reads the same map, but replaces a short grapheme by the value of its first key, which loses accents, and
does not compose a long one. So it gets one character at a time here. The keys of several characters are Unicode's
compositions, and those are then composed.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache

import numpy as np
from tokenizers import Regex, normalizers

from padwise.checkpoint.gguf.characters import literally

# Code points that Unicode reserves. Each ends a grapheme, blocks composition, and is in no map or vocabulary.
_KEY_END, _CHARACTER_END, _STAND_IN = "\ufff0", "\ufff1", "\ufff2"


def character_map_steps(stored: bytes) -> list[normalizers.Normalizer]:
    long_keys = _long_keys(stored)
    return [
        normalizers.Replace(Regex(f"[{_KEY_END}{_CHARACTER_END}]"), _STAND_IN),
        normalizers.Replace(Regex(rf"(?:{long_keys or '(?!)'}|[\s\S])\K"), _KEY_END),
        normalizers.Replace(Regex(rf"[^{_KEY_END}]\K(?!{_KEY_END})"), _CHARACTER_END),
        normalizers.Precompiled(stored),
        normalizers.Replace(_CHARACTER_END, ""),
        *([normalizers.NFC()] if long_keys else []),
        normalizers.Replace(_KEY_END, ""),
    ]


def _long_keys(stored: bytes) -> str:
    """Build a pattern for the longest key of two or more characters, from the double-array trie over UTF-8 bytes."""
    units = np.frombuffer(stored, "<u4", count=int.from_bytes(stored[:4], "little") // 4, offset=4).tolist()

    def node_after(index: int) -> int:
        return int(index ^ (units[index] >> 10 << (8 if units[index] & 0x200 else 0)))

    edges = defaultdict(list)  # node -> its byte, whether a key ends with that, and the next node
    for index, unit in enumerate(units):
        if (byte := unit & 0xFF) and not unit >> 31:  # the top bit marks a value
            edges[index ^ byte].append((byte, bool(unit & 0x100), node_after(index)))

    def characters(node: int, start: bytes = b"") -> Iterator[tuple[str, bool, int]]:
        for byte, is_key, following in edges[node]:
            encoded = start + bytes([byte])
            if len(encoded) == 1 + sum(encoded[0] >= lead for lead in (0xC0, 0xE0, 0xF0)):
                yield encoded.decode(), is_key, following
            else:
                yield from characters(following, encoded)

    @cache
    def pattern(node: int, is_first: bool = False) -> str:
        by_ending = defaultdict[str, str](str)
        for character, is_key, following in characters(node):
            may_end = is_key and not is_first
            if rest := pattern(following):
                by_ending[f"(?:{rest})?" if may_end else f"(?:{rest})"] += character
            elif may_end:
                by_ending[""] += character
        return "|".join(f"[{literally(starts)}]{ending}" for ending, starts in by_ending.items())

    return pattern(node_after(0), is_first=True)
