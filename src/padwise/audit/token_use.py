"""Which tokens the data holds, and the first row with each."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from padwise.audit.finding import Location
from padwise.records.reader import Row


class TokenUse:
    def __init__(self, rows: int) -> None:
        self.first_places: dict[int, Location] = {}
        self._is_known = np.zeros(rows + 1, bool)
        self._is_known[rows] = True  # which stands for every id past the rows

    def absorb(self, later: "TokenUse") -> None:
        self.first_places |= {key: place for key, place in later.first_places.items() if key not in self.first_places}

    def add(self, row: Row, ids: NDArray[Any] | Sequence[int]) -> None:
        if len(ids) and not (is_known := self._is_known.take(ids, mode="clip")).all():
            new = np.asarray(ids)[~is_known].clip(0)
            self._is_known[new] = True
            self.first_places |= dict.fromkeys(new.tolist(), Location(row.file, None, row.number, row.line))
