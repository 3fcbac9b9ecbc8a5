"""Part rows of tokens into their sequences, without their pads.

Tools mark where a sequence starts in five ways, and each counts: positions that restart, `seq_lengths`,
`cu_seq_lens_q`, a `seq_idx` for each token, and an attention mask that numbers the sequences, as in [1, 1, 2, 2, 0].
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from padwise.batch_keys import IGNORE_INDEX, LOSS_MASKS, TOKEN_LAYOUT
from padwise.errors import PadwiseError, RecordError

Flags = NDArray[np.bool_]
Columns = Mapping[str, NDArray[Any]]  # each has a value for each token


class UnpackingError(RecordError):
    """One of several rows cannot be parted."""

    def __init__(self, cause: str, row: int = 0) -> None:
        super().__init__(cause)
        self.row = row


@dataclass(frozen=True)
class Unpacked:
    columns: Columns  # the real tokens, end to end, without the layout's columns and with loss masks in `labels`
    lengths: NDArray[np.int64]  # of each sequence
    rows: NDArray[np.int64]  # the row that each sequence is from

    def sequences(self) -> list[dict[str, NDArray[Any]]]:
        ends = self.lengths.cumsum().tolist()
        return [
            {name: values[start:end] for name, values in self.columns.items()}
            for start, end in zip([0, *ends], ends, strict=False)
        ]


def unpack_row(columns: Columns, seq_lengths: NDArray[np.int64] | None = None) -> Unpacked:
    sizes = np.array([len(columns["input_ids"])])
    if seq_lengths is not None:
        return unpack_rows(columns, sizes, (seq_lengths, np.array([len(seq_lengths)])))
    if sizes[0] and columns.keys().isdisjoint(TOKEN_LAYOUT):  # the usual row, which needs none of that work
        return Unpacked(_with_loss_masks_in_labels(columns), sizes, np.zeros(1, np.int64))
    return unpack_rows(columns, sizes)


def unpack_rows(
    columns: Columns, sizes: NDArray[np.int64], seq_lengths: tuple[NDArray[Any], NDArray[np.int64]] | None = None
) -> Unpacked:
    """Part rows of these `sizes`, which `columns` hold end to end. `seq_lengths` comes with its count in each row.

    A row that has only pads gives no sequence.
    """
    row_of_token = np.repeat(np.arange(len(sizes)), sizes)
    mask, seq_idx = columns.get("attention_mask"), columns.get("seq_idx")
    real = np.ones(len(row_of_token), bool) if mask is None else mask != 0
    if seq_idx is not None:
        real &= seq_idx >= 0
    by_lengths = None if seq_lengths is None else _numbers_by_lengths(*seq_lengths, sizes, row_of_token, real)
    is_start = _starts_among(real, columns.get("position_ids"), [row_of_token, mask, seq_idx, by_lengths])
    kept = {name: values[real] for name, values in columns.items() if name not in TOKEN_LAYOUT}
    return Unpacked(_with_loss_masks_in_labels(kept), lengths_between(is_start), row_of_token[real][is_start])


def sequence_starts(
    real: Flags,
    positions: NDArray[Any] | None = None,
    cu_seqlens: NDArray[Any] | None = None,
    numberings: Iterable[NDArray[Any] | None] = (),
) -> Flags:
    """Flag the `real` tokens, [rows, width], that start a sequence. `numberings` are the batch's mask and `seq_idx`."""
    row_of_token = np.arange(len(real))[:, None]
    by_cu_seqlens = None if cu_seqlens is None else _numbers_by_cu_seqlens(cu_seqlens, real)
    starts = np.zeros(real.shape, bool)
    starts[real] = _starts_among(real, positions, [row_of_token, *numberings, by_cu_seqlens])
    return starts


def lengths_between(is_start: Flags) -> NDArray[np.int64]:
    return np.diff(np.flatnonzero(is_start), append=is_start.size)


def _starts_among(real: Flags, positions: NDArray[Any] | None, numberings: Iterable[NDArray[Any] | None]) -> Flags:
    """Flag each real token at which a numbering changes, or the position does not rise."""
    is_start = np.zeros(np.count_nonzero(real), bool)
    is_start[:1] = True
    for numbering in numberings:
        if numbering is not None:
            numbers = np.broadcast_to(numbering, real.shape)[real]
            is_start[1:] |= numbers[1:] != numbers[:-1]
    if positions is not None:
        steps = np.broadcast_to(positions, real.shape)[real]
        is_start[1:] |= steps[1:] <= steps[:-1]
    return is_start


def _numbers_by_lengths(
    lengths: NDArray[Any],
    counts: NDArray[np.int64],
    sizes: NDArray[np.int64],
    row_of_token: NDArray[np.int64],
    real: Flags,
) -> NDArray[np.int64]:
    """Number each token's sequence. A row's lengths may count its pads, or leave them out."""
    row_of_length = np.repeat(np.arange(len(sizes)), counts)
    totals = np.bincount(row_of_length, lengths, minlength=len(sizes))
    counts_pads = totals == sizes
    is_wrong = ~counts_pads & (totals != np.bincount(row_of_token[real], minlength=len(sizes)))
    is_wrong[row_of_length[lengths < 1]] = True
    if is_wrong.any():
        row = int(is_wrong.argmax())
        raise UnpackingError(f"'seq_lengths' should be positive and add up to the {sizes[row]} of 'input_ids'", row)
    numbers = np.zeros(len(real), np.int64)
    numbers[real | counts_pads[row_of_token]] = np.repeat(np.arange(len(lengths)), lengths.astype(np.int64))
    return numbers


def _numbers_by_cu_seqlens(cu_seqlens: NDArray[Any], real: Flags) -> NDArray[np.int64]:
    """Number each token's sequence from `cu_seq_lens_q`, which counts over the whole batch."""
    total = cu_seqlens.max(initial=0)
    if total not in (real.size, np.count_nonzero(real)):
        raise PadwiseError(
            f"cu_seq_lens_q ends at {total:,}, and the batch has {real.size:,} tokens. "
            "Give the boundaries of this batch, or leave them out."
        )
    places = np.arange(real.size) if total == real.size else real.cumsum() - 1
    return np.searchsorted(np.sort(cu_seqlens.ravel()), places, side="right").reshape(real.shape)


def _with_loss_masks_in_labels(columns: Columns) -> Columns:
    """Fold loss masks into `labels`, since Trainer drops a column that the model does not take."""
    kept = dict(columns)
    for name in LOSS_MASKS:
        if name in kept:
            labels = kept.get("labels", kept["input_ids"]).astype(np.int64)
            kept["labels"] = np.where(kept.pop(name), labels, IGNORE_INDEX)
    return kept
