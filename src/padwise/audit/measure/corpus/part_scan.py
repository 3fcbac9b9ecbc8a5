"""Look at one part of a token file: its separators, its ids, and a sample of its text."""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from padwise.audit.measure.corpus.markers import Markers
from padwise.audit.measure.corpus.passes import LONG_RUN, long_runs, unusual_places
from padwise.audit.measure.corpus.round_trip import WINDOW, round_trip
from padwise.records.token_files.indexes import DatatroveIndex, Offsets
from padwise.records.token_files.parts import Part
from padwise.records.token_files.token_file import TokenFile

MOST_SPOTS = 20  # of each kind, in a file
_MARGIN = LONG_RUN  # tokens that are read on each side of a part
_WINDOWS, _WINDOWS_OF_A_FILE = 8, 32  # to encode again: of each part, and at least
_FOREIGN = 0.01  # the share of a window's tokens that may change. Of a tokenizer's own, next to none do
_STARTS = 32  # of documents, to decode in each part
_NEAR = 10  # tokens on each side, in an excerpt
_LEAST_CHUNK = 128  # tokens
_WRAP = 2**16


class Kind(Enum):
    NO_SEPARATOR = auto()
    ONLY_BOS = auto()  # with no EOS before it
    OTHER_SEPARATOR = auto()  # another token ends an indexed document
    OTHER_SPECIAL = auto()  # in a file without an index, where it may be meant as a separator
    SPELLED_SEPARATOR = auto()
    DOUBLE_SEPARATOR = auto()
    INNER_SEPARATOR = auto()  # inside an indexed document
    NO_BOS = auto()
    DOUBLE_BOS = auto()
    SPELLED_BOS = auto()  # at the start of a document's text
    OUT_OF_RANGE = auto()
    WRAPPED = auto()
    FOREIGN = auto()
    RUN = auto()


class Spot(NamedTuple):
    offset: int  # in tokens, from the file's start
    document: int  # from 0, among those that end in the part or later
    excerpt: str


@dataclass
class Spots:
    """All the places of one kind are counted, and the first are kept."""

    count: int = 0
    first: list[Spot] = field(default_factory=list)
    ids: Counter[int] = field(default_factory=Counter)  # at the first places


@dataclass
class PartScan:
    part: Part
    ends: Offsets  # of the documents whose last token is in the part
    spots: dict[Kind, Spots]
    separators: int
    bos: int
    starts_with_separator: bool
    windows: int  # that were encoded again
    tail: Spot  # its last text


class PartScanner:
    """It pickles, for a cluster's workers."""

    def __init__(self, backend: Tokenizer, markers: Markers) -> None:
        self._backend, self._markers = backend, markers

    def __call__(self, part: Part) -> PartScan:
        return _Look(self._backend, self._markers, part).scan()

    def excerpt(self, file: TokenFile, offset: int) -> str:
        return _decoded(self._backend, file.read(max(offset - _NEAR, 0), offset + _NEAR), self._markers.vocabulary)


def _decoded(backend: Tokenizer, ids: NDArray[Any], vocabulary: int) -> str:
    """Decode ids, and write those that are out of range as numbers."""
    runs = groupby(ids.tolist(), lambda each: 0 <= each < vocabulary)
    return "".join(
        backend.decode(list(run), skip_special_tokens=False) if is_known else "".join(f"⟨{each}⟩" for each in run)
        for is_known, run in runs
    )


class _Look:
    """Places count from the start of the margin that is read before the part."""

    def __init__(self, backend: Tokenizer, markers: Markers, part: Part) -> None:
        self._backend, self._markers, self._part = backend, markers, part
        self._shift = max(part.start - _MARGIN, 0)
        self._ids = part.file.read(self._shift, part.stop + _MARGIN)
        self._start, self._stop = part.start - self._shift, part.stop - self._shift
        self._spots: dict[Kind, Spots] = {}

        places = unusual_places(self._ids, markers.special, markers.vocabulary)
        self._runs = long_runs(self._ids)
        # What a long run repeats is one fault, and not thousands.
        is_repeat = np.searchsorted((self._runs + np.array([1, 0])).ravel(), places, side="right") % 2 == 1
        self._places = self._own(places[~is_repeat])
        self._separators = self._places[self._is_separator(self._places)]
        self._bos = self._places[self._is_bos(self._places)]
        self._ends = self._unindexed_ends() if part.ends is None else part.ends - self._shift
        self._chunk = self._shuffled_chunk_size()

    def scan(self) -> PartScan:
        values = self._at(self._places)
        self._note(Kind.OUT_OF_RANGE, self._places[(values < 0) | (values >= self._markers.vocabulary)])
        self._note(Kind.RUN, self._own(self._runs[:, 0]))
        doubled = self._separators[self._at(self._separators - 1) == self._at(self._separators)]
        self._note(Kind.DOUBLE_SEPARATOR, self._inside_chunks(doubled))
        self._note(Kind.DOUBLE_BOS, self._bos[self._is_bos(self._bos - 1)])
        self._look_for_a_spelled_bos()
        self._look_for_wrapped_ids()
        if self._part.ends is None:
            self._look_between_markers()
        else:
            self._look_at_indexed_ends()
        windows = self._encode_again()
        starts_with_separator = bool(self._is_separator(np.array([self._start]))[0])
        tail = self._spot(self._stop - 1)
        counts = len(self._separators), len(self._bos)
        return PartScan(
            self._part, self._ends + self._shift, self._spots, *counts, starts_with_separator, windows, tail
        )

    def _unindexed_ends(self) -> Offsets:
        """End a document after a separator, and before a BOS that follows text."""
        bos = self._places_after(self._markers.bos)
        after_text = bos[~self._is_separator(bos - 1) & ~self._is_bos(bos - 1) & ~self._follows_a_turn(bos - 1)]
        ends = self._separators[self._separators + self._shift > 0] + 1
        ends = ends[~(self._follows_a_turn(ends) & (ends + self._shift == self._part.file.tokens - 1))]
        is_whole_chat = self._stop == len(self._ids) and self._follows_a_turn(np.array([self._stop - 1]))[0]
        return np.sort(np.concatenate([ends, after_text, np.full(int(is_whole_chat), self._stop)]))

    def _shuffled_chunk_size(self) -> int | None:
        """Find whether datatrove has cut the stream into chunks of one size to shuffle them, which breaks documents."""
        part, ends = self._part, self._ends + self._shift
        if not isinstance(part.file.index, DatatroveIndex) or not len(self._separators):
            return None
        size = int(np.gcd.reduce(ends[~self._is_separator(self._ends - 1)], initial=part.file.tokens))
        if not _LEAST_CHUNK <= size < part.file.tokens:
            return None
        return size if np.isin(np.arange(part.stop // size * size, part.start, -size), ends).all() else None

    def _inside_chunks(self, places: Offsets) -> Offsets:
        inside: Offsets = places[(places + self._shift) % self._chunk > 0] if self._chunk else places
        return inside

    def _places_after(self, token: int | None) -> Offsets:
        """Find a special token where it follows one of the part's own tokens."""
        places = np.append(self._places[self._places > self._start], self._stop)
        found: Offsets = (
            places[self._at(places) == token] if token is not None and self._stop > self._start else places[:0]
        )
        return found

    def _look_between_markers(self) -> None:
        ends, markers = self._ends, self._markers
        self._note(Kind.ONLY_BOS, ends[~self._is_separator(ends - 1) & ~self._follows_a_turn(ends - 1)] - 1)
        starts = ends[~self._is_separator(ends)]
        # A chat that has lost its BOS may look like one more turn, but not all of a file's chats do.
        self._note_lost_bos(starts[~self._follows_a_turn(starts)] if len(self._bos) or self._part.start else starts)
        others = [each for each in markers.special if each not in (*markers.separators, markers.bos)]
        self._note(Kind.OTHER_SPECIAL, self._places[np.isin(self._at(self._places), others)])

    def _look_at_indexed_ends(self) -> None:
        markers = self._markers
        ends = self._inside_chunks(self._ends[np.diff(self._ends, prepend=self._start) > 0])  # of no empty document
        # A separator may also stand before each document, and then none follows the last.
        is_last = (ends + self._shift == self._part.file.tokens) & self._leads_with_separator()
        bare = ends[~self._is_separator(ends - 1) & ~is_last]
        bare = bare[~self._follows_a_turn(bare - 1)]
        last = bare[~self._is_separator(bare)] - 1
        closing = self._at(last)
        is_other = np.isin(closing, [each for each in markers.special if each != markers.unk])
        for token, times in Counter(closing.tolist()).most_common(1):
            # A plain token was meant as a separator if it ends nearly all documents, or most and stands nowhere else.
            ends_most = times > max(len(ends) / 2, 2)
            if times > max(0.95 * len(ends), 20) or (ends_most and np.count_nonzero(self._ids == token) < 1.1 * times):
                is_other |= (closing == token) & self._is_no_text(token)
        is_before_bos = self._is_bos(last + 1) | ((last + 1 == len(self._ids)) & bool(len(self._bos)))
        self._note(Kind.OTHER_SEPARATOR, last[is_other])
        self._note(Kind.ONLY_BOS, last[~is_other & is_before_bos])
        self._note(Kind.NO_SEPARATOR, last[~is_other & ~is_before_bos])

        inner = self._separators[self._separators > self._start]
        inner = inner[np.searchsorted(self._ends, inner) == np.searchsorted(self._ends, inner + 2)]
        inner = inner[
            ~self._is_separator(inner - 1) & ~self._is_separator(inner + 1) & ~self._follows_a_turn(inner + 1)
        ]
        if self._part.indexed_tokens is not None:
            inner = inner[inner + self._shift < self._part.indexed_tokens]
        self._note(Kind.INNER_SEPARATOR, inner)
        self._note_lost_bos(ends if self._part.start or self._chunk else np.append(0, ends))

    def _is_no_text(self, token: int) -> bool:
        """Say whether a token cannot be what a text usually ends with, as white space or a full stop can."""
        return not 0 <= token < self._markers.vocabulary or self._backend.decode([token]).strip() not in ("", ".", "。")

    def _leads_with_separator(self) -> bool:
        return bool(np.isin(self._part.file.read(0, 1), self._markers.separators).any())

    def _note_lost_bos(self, starts: Offsets) -> None:
        if self._markers.bos is not None:
            self._note(Kind.NO_BOS, starts[(starts < len(self._ids)) & ~self._is_bos(starts)])

    def _look_for_a_spelled_bos(self) -> None:
        """Read how a sample of the documents start. A text that now and then starts with those letters is not meant."""
        sample = self._bos[:: len(self._bos) // _STARTS + 1]
        if len(sample) and (bos := self._backend.id_to_token(self._markers.bos)):
            sample = sample[~self._is_bos(sample + 1)]
            starts = (self._ids[place + 1 : place + 1 + len(bos.encode()) + _NEAR] for place in sample.tolist())
            texts = (_decoded(self._backend, each, self._markers.vocabulary) for each in starts)
            spelled = sample[np.array([text.lstrip().startswith(bos) for text in texts], bool)]
            if len(spelled) > max(len(sample) / 10, 1):
                self._note(Kind.SPELLED_BOS, spelled)

    def _look_for_wrapped_ids(self) -> None:
        """Find where an id has lost its upper bits, or has turned negative."""
        ids, markers = self._ids[self._start : self._stop], self._markers
        if ids.dtype == np.int16 and markers.vocabulary > _WRAP // 2:
            self._note(Kind.WRAPPED, self._places[self._at(self._places) < 0])
        elif markers.vocabulary > _WRAP and len(ids):
            lost = [each % _WRAP for each in (*markers.separators[:1], markers.bos or 0) if each >= _WRAP]
            if ids.itemsize <= 2 or (lost and not len(self._separators) and ids.max() < _WRAP):
                places = self._start + np.flatnonzero(np.isin(ids, lost))
                self._note(Kind.WRAPPED, places if len(places) or ids.itemsize > 2 else np.array([self._start]))

    def _encode_again(self) -> int:
        size, markers = self._stop - self._start, self._markers
        wanted = max(_WINDOWS, _WINDOWS_OF_A_FILE * size // max(self._part.file.tokens, 1))
        starts = np.linspace(
            self._start, max(self._stop - WINDOW, self._start), min(wanted, -(-size // WINDOW)), dtype=int
        )
        spelled = [text for each in markers.separators if (text := self._backend.id_to_token(each))]
        foreign, spelling, windows = [], [], 0
        for start in starts.tolist():
            if ((self._runs[:, 0] < start + WINDOW) & (self._runs[:, 1] > start)).any():
                continue
            found = round_trip(self._backend, self._ids[start : start + WINDOW].tolist(), markers)
            windows += 1
            if any(each in text for each in spelled for text in found.texts):
                spelling.append(start)
            elif found.changed > max(_FOREIGN * found.compared, 1):
                foreign.append(start)
        self._note(Kind.SPELLED_SEPARATOR, np.array(spelling, np.int64))
        self._note(Kind.FOREIGN, np.array(foreign, np.int64))
        return windows

    def _note(self, kind: Kind, places: Offsets) -> None:
        if len(places):
            first = places[:MOST_SPOTS]
            self._spots[kind] = Spots(len(places), list(map(self._spot, first)), Counter(self._at(first).tolist()))

    def _spot(self, place: Any) -> Spot:
        near = self._ids[max(int(place) - _NEAR, 0) : int(place) + _NEAR]
        document = int(np.searchsorted(self._ends, place, side="right"))
        return Spot(max(int(place), 0) + self._shift, document, _decoded(self._backend, near, self._markers.vocabulary))

    def _own(self, places: Offsets) -> Offsets:
        own: Offsets = places[(places >= self._start) & (places < self._stop)]
        return own

    def _at(self, places: Offsets) -> NDArray[np.int64]:
        """Return the ids at these places. Past either end of the file stands one that no token has."""
        found = self._ids.take(places, mode="clip").astype(np.int64) if len(self._ids) else np.zeros_like(places)
        found[(places < 0) | (places >= len(self._ids))] = np.iinfo(np.int64).min
        return found

    def _is_separator(self, places: Offsets) -> NDArray[np.bool_]:
        return np.isin(self._at(places), self._markers.separators)

    def _follows_a_turn(self, places: Offsets) -> NDArray[np.bool_]:
        if not self._markers.after_turn:
            return np.zeros(len(places), bool)
        return np.isin(self._at(places), self._markers.after_turn) & self._is_separator(places - 1)

    def _is_bos(self, places: Offsets) -> NDArray[np.bool_]:
        return np.isin(self._at(places), [] if self._markers.bos is None else [self._markers.bos])
