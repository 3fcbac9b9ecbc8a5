"""Hold a model's embedding rows against its base's."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from padwise.checkpoint.weights.tensors import Rows, Table

_RELATED = 0.3  # a cosine. Tuning leaves it near 1, and unrelated rows give about 0
_OF_THE_USUAL = 0.5


@dataclass(frozen=True)
class RowDrift:
    """Two figures for each id that both tables have. A figure is NaN where the new row is not finite."""

    cosines: Rows
    kept: Rows  # how much of the old row is in the new one. Training adds to a row, so this stays near 1

    @staticmethod
    def between(before: Table, after: Table, tokens: int) -> "RowDrift":
        """Compare two tables' rows after subtracting the base's mean, which all rows share much of."""
        count = min(len(before), len(after), tokens)
        mean, _ = before.mean_and_std(count)
        figures = []
        for start, block in before.blocks(count):
            moved = after[start : start + len(block)]
            old, new = block - mean, moved - mean
            with np.errstate(all="ignore"):
                products, old_norms = np.einsum("ij,ij->i", old, new), np.linalg.norm(old, axis=1)
                found = products / np.maximum([old_norms * np.linalg.norm(new, axis=1), old_norms**2], 1e-30)
            found[:, ~moved.any(1)] = 0
            found[:, (moved == block).all(1)] = 1
            figures.append(found)
        return RowDrift(*np.concatenate(figures, axis=1))

    @property
    def is_related(self) -> bool:
        """Whether most rows are still recognisably the base's."""
        return _usual(self.cosines) > _RELATED

    @property
    def lost_ids(self) -> NDArray[np.intp]:
        """Return the ids whose rows have little left of the base's, while most rows have much."""
        is_low = [each < _OF_THE_USUAL * _usual(each) for each in (self.cosines, self.kept)]
        return np.flatnonzero(is_low[0] & is_low[1])


def _usual(figures: Rows) -> float:
    return float(np.median(np.nan_to_num(figures)))


def former_id(row: Rows, before: Table) -> int | None:
    """Return the id under which the base has this row, if it has it."""
    mean, _ = before.mean_and_std()
    own = row - mean
    lengths = np.concatenate(
        [(b - mean) @ own / np.maximum(np.linalg.norm(b - mean, axis=1), 1e-30) for _, b in before.blocks()]
    )
    return int(lengths.argmax()) if lengths.max() > 0.9 * np.linalg.norm(own) > 0 else None
