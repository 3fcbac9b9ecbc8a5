"""Where in a batch a fault is, and a drawing of the tokens around it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from rich.cells import cell_len, set_cell_size

from padwise.audit.measure.batch.parsed_batch import ParsedBatch
from padwise.batch_keys import IGNORE_INDEX
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.encoding.spelling import token_bytes
from padwise.records.unpacking import Flags
from padwise.wording import printable

_WIDTH = 92
_MOST_AROUND = 7  # tokens on each side
_WIDEST_TOKEN = 28


@dataclass(frozen=True)
class Places:
    """The tokens of a batch that have a fault, and the name of the array that is wrong there."""

    flags: Flags
    key: str
    sampled: Sequence[int] = ()  # the ids that stood from the first place on when the model sampled

    @property
    def firsts(self) -> list[tuple[int, int]]:
        """The rows that have a flag, each with its first flagged column."""
        return [(row, int(self.flags[row].argmax())) for row in np.flatnonzero(self.flags.any(1)).tolist()]

    def drawing(self, batch: ParsedBatch, checkpoint: Checkpoint) -> tuple[str, ...]:
        """Draw the tokens around the first place, with a mark under it."""
        batch = batch.whole or batch
        if batch.speech and self.key != "labels":
            return ()
        row, column = np.argwhere(self.flags)[0].tolist()
        is_answer = batch.task == "seq2seq" and self.key.startswith(("labels", "decoder_"))
        ids = batch.labels if is_answer and batch.labels is not None else batch.ids
        width = ids.shape[1] if batch.absent is None or is_answer else int((~batch.absent[row]).sum())
        shown = range(max(column - _MOST_AROUND, 0), min(column + _MOST_AROUND + 1, width))
        if column not in shown:
            return ()
        lines = {"label" if is_answer else "token": [shown_token(checkpoint, ids[row, at]) for at in shown]}
        if self.sampled:
            sampled = dict(enumerate(self.sampled, column))
            lines["sampled"] = [shown_token(checkpoint, sampled[at]) if at in sampled else "" for at in shown]
        if (weighted := batch.observed.weighted) is not None and not is_answer:
            lines["trained"] = ["yes" if each else "-" for each in weighted[row, shown]]
        elif batch.labels is not None and batch.task != "seq2seq":
            labels = np.roll(batch.labels[row], -batch.label_shifts[row])[shown]
            if batch.task == "classify":
                lines["class"] = ["-" if label == IGNORE_INDEX else str(label) for label in labels]
            elif ((labels == IGNORE_INDEX) | (labels == ids[row, shown])).all():
                lines["trained"] = ["-" if label == IGNORE_INDEX else "yes" for label in labels]
            else:
                lines["label"] = [shown_token(checkpoint, label) for label in labels]
        others = {"attention_mask": batch.numberings[0], "position_ids": batch.positions, **batch.others}
        if (values := others.get(self.key)) is not None and values.shape == ids.shape:
            has_tokens = self.key == "decoder_input_ids"
            lines[self.key] = [
                shown_token(checkpoint, each) if has_tokens else str(each) for each in values[row, shown]
            ]
        lines[""] = ["^" if at == column else "" for at in shown]
        return aligned(list(lines), list(zip(*lines.values(), strict=True)), shown.index(column))


def shown_token(checkpoint: Checkpoint, given: int | np.int64) -> str:
    token_id = int(given)
    if token_id == IGNORE_INDEX:
        return "-"
    if (piece := checkpoint.text_of(token_id)) is None or checkpoint.backend is None:
        return piece or str(token_id)
    text = token_bytes(checkpoint.backend, token_id).decode(errors="backslashreplace")
    return printable(text.replace(" ", "·"))[:_WIDEST_TOKEN]


def aligned(names: Sequence[str], columns: list[tuple[str, ...]], marked: int) -> tuple[str, ...]:
    """Draw as many of the columns around the marked one as fit on a line."""
    while sum(max(map(cell_len, each)) + 1 for each in (names, *columns)) > _WIDTH and len(columns) > 1:
        if marked >= len(columns) - marked:
            columns, marked = columns[1:], marked - 1
        else:
            columns = columns[:-1]
    cells = [[set_cell_size(text, max(map(cell_len, each))) for text in each] for each in (names, *columns)]
    return tuple(" ".join(line).rstrip() for line in zip(*cells, strict=True))
