"""What is to be scored of a sequence, in windows that fit the model."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple


class ScoringWindow(NamedTuple):
    ids: list[int]  # the last is a target, and so is not fed to the model
    targets: list[int]  # the indexes of the ids to score, in order
    source: list[int] | None = None  # what an encoder reads, where `ids` are a decoder's labels


def windows_of(
    ids: list[int], targets: list[int], length: int, stride: int, prefix: list[int]
) -> Iterator[ScoringWindow]:
    """Yield windows that score each target once, and feed at most `length` tokens.

    After the first, a window scores at most `stride`. Each opens with `prefix`, such as a BOS, if the sequence does.
    """
    kept = len(prefix) if ids[: len(prefix)] == prefix else 0
    done = 0
    while done < len(targets):
        count = bisect_left(targets, max(targets[done] + min(stride, length + 1 - kept - bool(kept)), length + 1))
        end = targets[count - 1] + 1
        left_out = max(end - 1 - length, 0)
        yield ScoringWindow(ids[:kept] + ids[kept + left_out : end], [each - left_out for each in targets[done:count]])
        done = count
