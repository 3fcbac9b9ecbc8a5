"""Hold a model's embedding rows against its base's."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from padwise.checkpoint.weights.tensors import Rows, Table

# Of the cosine between a row and its former self. Tuning leaves it near 1, and unrelated rows give about 0.
_RELATED = 0.7
_OF_THE_USUAL = 0.5


@dataclass(frozen=True)
class RowDrift:
    cosines: Rows  # for each id that both have; NaN where a row is not finite

    @staticmethod
    def between(before: Table, after: Table, tokens: int) -> "RowDrift":
        """Rows are taken from their table's mean, which all of them share much of."""
        count = min(len(before), len(after), tokens)
        mean, _ = before.mean_and_std(count)
        cosines = []
        for start, block in before.blocks(count):
            old, new = block - mean, after[start : start + len(block)] - mean
            with np.errstate(all="ignore"):
                norms = np.linalg.norm(old, axis=1) * np.linalg.norm(new, axis=1)
                found = np.where((old == new).all(1), 1, np.einsum("ij,ij->i", old, new) / np.maximum(norms, 1e-30))
            cosines.append(np.where((new + mean).any(1) | ~block.any(1), found, 0))  # a row that became zero is lost
        return RowDrift(np.concatenate(cosines).astype(np.float32))

    @property
    def usual(self) -> float:
        return float(np.median(np.nan_to_num(self.cosines)))

    @property
    def is_related(self) -> bool:
        """Whether most rows are still recognisably the base's."""
        return self.usual > _RELATED

    @property
    def lost_ids(self) -> NDArray[np.intp]:
        """Those whose rows have little left of the base's, while most have much."""
        return np.flatnonzero(~(self.cosines > _OF_THE_USUAL * self.usual))


def former_id(row: Rows, before: Table) -> int | None:
    """The id under which the base has this row, if it has it."""
    mean, _ = before.mean_and_std()
    own = row - mean
    cosines = np.concatenate(
        [(b - mean) @ own / np.maximum(np.linalg.norm(b - mean, axis=1), 1e-30) for _, b in before.blocks()]
    )
    return int(cosines.argmax()) if cosines.max() > 0.95 * np.linalg.norm(own) > 0 else None
