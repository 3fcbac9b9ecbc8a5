"""Which tokens the data holds, and the first row with each."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from padwise.audit.finding import Location
from padwise.encoding.tokenizing.tokens import MANY_TOKENS
from padwise.records.reader import Row


class TokenUse:
    def __init__(self, rows: int) -> None:
        self.first_places: dict[int, Location] = {}
        self._is_known = np.zeros(rows + 1, bool)
        self._is_known[rows] = True  # which stands for every id past the rows

    def absorb(self, later: "TokenUse") -> None:
        self.first_places |= {key: place for key, place in later.first_places.items() if key not in self.first_places}

    def add(self, sequences: Sequence[tuple[Row, NDArray[Any] | list[int]]]) -> None:
        parts = [np.unique(ids) if len(ids) > MANY_TOKENS else ids for _, ids in sequences]
        ids = np.concatenate([np.zeros(0, np.int64), *parts], dtype=np.int64, casting="unsafe")
        places = np.flatnonzero(~self._is_known.take(ids, mode="clip"))
        new, firsts = np.unique(ids[places], return_index=True)
        self._is_known[new] = True
        owners = np.searchsorted(np.cumsum([len(each) for each in parts]), places[firsts], side="right").tolist()
        rows = {index: sequences[index][0] for index in set(owners)}
        where = {index: Location(row.file, None, row.number, row.line) for index, row in rows.items()}
        self.first_places |= zip(new.tolist(), map(where.__getitem__, owners), strict=True)
