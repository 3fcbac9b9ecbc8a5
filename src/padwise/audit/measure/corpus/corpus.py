"""What the rules need to know of token files: each file's facts, and the lengths of all the documents."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby

import numpy as np

from padwise.audit.measure.corpus.markers import Markers
from padwise.audit.measure.corpus.part_scan import MOST_SPOTS, Kind, PartScan, Spot, Spots
from padwise.records.token_files.token_file import TokenFile


@dataclass
class FileScan:
    """A spot's document counts from the file's first."""

    file: TokenFile
    documents: int = 0
    separators: int = 0
    bos: int = 0
    windows: int = 0  # that were encoded again
    spots: dict[Kind, Spots] = field(default_factory=lambda: defaultdict(Spots))
    starts_with_separator: bool = False
    index_fault: str | None = None
    indexed_tokens: int | None = None
    longest: tuple[int, Spot] | None = None  # a document's length, and its start
    median_length: int = 0
    unended: int = 0  # tokens after the last document's end
    tail: Spot | None = None  # the file's last text


@dataclass(frozen=True)
class Corpus:
    markers: Markers
    files: Sequence[FileScan]
    lengths: Counter[int]  # how many documents have each

    @staticmethod
    def of(markers: Markers, parts: Iterable[PartScan], spot_at: Callable[[TokenFile, int], str]) -> "Corpus":
        """Join the scans of parts, which come in order. `spot_at` gives the text around an offset."""
        files, lengths = [], Counter[int]()
        for file, own in groupby(parts, lambda each: each.part.file):
            files.append(_joined(file, own, lengths, spot_at))
            for each in (file.file, *([file.index.file] if file.index else [])):
                each.require_unchanged()
        return Corpus(markers, files, lengths)

    @cached_property
    def median_length(self) -> int:
        return _median(self.lengths)

    def without(self, is_left_out: Callable[[str], bool]) -> "Corpus":
        kept = [each for each in self.files if not is_left_out(each.file.file.name)]
        return self if len(kept) == len(self.files) else replace(self, files=kept)


def _median(lengths: Counter[int]) -> int:
    ordered = sorted(lengths)
    counts = np.cumsum([lengths[each] for each in ordered])
    return ordered[np.searchsorted(counts, counts[-1] / 2)] if ordered else 0


def _joined(
    file: TokenFile, parts: Iterator[PartScan], all_lengths: Counter[int], spot_at: Callable[[TokenFile, int], str]
) -> FileScan:
    scan, lengths, start, longest = FileScan(file), Counter[int](), 0, (0, 0, 0)
    for seen in parts:
        for kind, spots in seen.spots.items():
            kept = scan.spots[kind]
            kept.count += spots.count
            kept.ids += spots.ids
            first = spots.first[: MOST_SPOTS - len(kept.first)]
            kept.first += [each._replace(document=scan.documents + each.document) for each in first]
        scan.tail = seen.tail._replace(document=scan.documents + seen.tail.document)
        ends = seen.ends
        if seen.part.stop == file.tokens and (last := int(ends[-1]) if len(ends) else start) < file.tokens:
            scan.unended, ends = file.tokens - last, np.append(ends, file.tokens)
        if len(ends):
            sizes = np.diff(ends, prepend=start)
            lengths.update(dict(zip(*(each.tolist() for each in np.unique(sizes, return_counts=True)), strict=True)))
            at = int(sizes.argmax())
            longest = max(longest, (int(sizes[at]), int(ends[at] - sizes[at]), scan.documents + at))
            start = int(ends[-1])
        scan.documents += len(ends)
        scan.separators += seen.separators
        scan.bos += seen.bos
        scan.windows += seen.windows
        scan.starts_with_separator |= seen.starts_with_separator and not seen.part.start
        scan.index_fault, scan.indexed_tokens = seen.part.index_fault, seen.part.indexed_tokens
    if lengths:
        scan.longest = longest[0], Spot(longest[1], longest[2], spot_at(file, longest[1]))
    scan.median_length = _median(lengths)
    all_lengths.update(lengths)
    return scan
