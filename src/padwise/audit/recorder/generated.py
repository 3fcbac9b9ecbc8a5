"""Whether a batch holds what `generate` wrote, as in a loop of one's own for reinforcement learning."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Mapping
from typing import Any

_MOST_ROWS = 4096


class GeneratedRows:
    def __init__(self) -> None:
        self._rows: deque[list[int]] = deque(maxlen=_MOST_ROWS)

    def add(self, output: Any) -> None:
        if getattr(rows := getattr(output, "sequences", output), "ndim", 0) == 2:
            self._rows.extend(rows.tolist())

    def cover(self, batch: Mapping[str, Any], special: Collection[int]) -> bool:
        """Say whether `generate` wrote every row, but for special tokens and a last one, which a script may change."""

        def text(ids: list[int]) -> tuple[int, ...]:
            return tuple(each for each in ids if each not in special)

        known = {each for row in self._rows for each in (text(row), text(row[:-1]))}
        return bool(known) and all(text(row) in known for row in batch["input_ids"])
