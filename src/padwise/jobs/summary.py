"""The counts of a whole run, made from its journal."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from padwise.records.read_log import ReadLog
from padwise.wording import listed

STATIC_BATCH = 32  # the batch size that padding is worked out for
_MOST_LISTED = 10


@dataclass
class Summary:
    rows: int = 0
    resumed: int = 0  # rows from an earlier run
    failed: int = 0
    first_error: str | None = None
    cut: int = 0
    first_cut: list[int] = field(default_factory=list)  # their indexes in the output
    empty: int = 0
    first_empty: list[int] = field(default_factory=list)
    log: ReadLog = field(default_factory=ReadLog)
    tokens: list[int] = field(default_factory=lambda: [0, 0])
    unk_tokens: list[int] = field(default_factory=lambda: [0, 0])
    static_slots: int = 0  # in padded batches of `STATIC_BATCH`, in the data's order
    new_tokens: list[int] = field(default_factory=lambda: [0, 0])  # of this run alone
    seconds: float = 0.0
    totals: list[tuple[str, str]] = field(default_factory=list)  # the job's own lines

    def count(self, entries: Iterator[Any]) -> None:
        while batch := list(islice(entries, STATIC_BATCH)):
            ran = [entry["tokens"] for entry in batch if not entry["error"]]
            self.static_slots += len(ran) * sum(map(max, zip(*ran, strict=True)))
            for entry in batch:
                self.first_error = self.first_error or entry["error"]
                self.failed += bool(entry["error"])
                self.cut += entry["is_cut"]
                self.empty += entry.get("is_empty", False)
                for key, indexes in (("is_cut", self.first_cut), ("is_empty", self.first_empty)):
                    if entry.get(key) and len(indexes) < _MOST_LISTED:
                        indexes.append(self.rows)
                self.log.add(entry.get("notes", ()), entry.get("reading"))
                for side in (0, 1) if not entry["error"] else ():
                    self.tokens[side] += entry["tokens"][side]
                    self.unk_tokens[side] += entry["unk_tokens"][side]
                    if self.rows >= self.resumed:
                        self.new_tokens[side] += entry["tokens"][side]
                self.rows += 1


def at_indexes(first: list[int], total: int) -> str:
    more = [f"{total - len(first):,} more"] if total > len(first) else []
    return f"at index {listed([*first, *more], most=_MOST_LISTED + 1)}"
