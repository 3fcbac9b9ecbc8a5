"""Read a batch's sequences as rollouts, and take the loss mask's word for which of their tokens were sampled."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from padwise.audit.measure.batch.parsed_batch import ParsedBatch, among
from padwise.audit.measure.batch.rollout import Rollout, SampleSpan
from padwise.audit.measure.reference.loss_mask import runs_of
from padwise.batch_keys import IGNORE_INDEX
from padwise.records.unpacking import Flags


def trained_tokens(batch: ParsedBatch) -> Flags | None:
    """Flag the tokens that the loss is on. A trainer that samples shows that only by its gradient."""
    if batch.observed.weighted is not None or batch.observed.has_unseen_mask:
        return batch.observed.weighted
    return None if batch.labels is None else np.asarray(batch.labels != IGNORE_INDEX)


def hidden_text(batch: ParsedBatch) -> Flags:
    """Flag each run within a row that the attention mask hides, and that is more than pads."""
    hidden, roles = np.zeros(batch.ids.shape, bool), batch.roles
    for row, attended in enumerate(batch.attended):
        for start, end in runs_of(~attended):
            is_text = not among(batch.ids[row, start:end], roles.pads | roles.ends | {0}).all()
            hidden[row, start:end] = is_text and start > 0 and end < len(attended)
    return hidden


def sequences_of(batch: ParsedBatch) -> list[Rollout]:
    """Give each sequence with the tokens that the model sees or is taught, and with no samples yet."""
    trained, found = trained_tokens(batch), []
    is_used = batch.attended | hidden_text(batch) | (False if trained is None else trained)
    for row, all_columns in batch.sequences:
        if len(columns := all_columns[is_used[row, all_columns]]):
            ids, flags = batch.ids[row, columns], None if trained is None else trained[row, columns]
            last = IGNORE_INDEX if batch.last_targets is None else batch.last_targets[row, columns[-1]]
            if flags is not None:
                flags[0] = False  # Nothing predicts the first token.
                if last != IGNORE_INDEX:
                    columns, ids, flags = np.append(columns, columns[-1]), np.append(ids, last), np.append(flags, True)
            found.append(Rollout(row, columns, ids, flags))
    return found


def by_loss_mask(
    batch: ParsedBatch, rollouts: Sequence[Rollout], reply_columns: Sequence[int] | None = None
) -> list[Rollout]:
    """Take each run of trained tokens for a sample, in the sequences in which no sample was seen.

    `reply_columns` say where each row's first sample starts. By default that is where the labels start.
    """

    def first_label(each: Rollout) -> int | None:
        if batch.labels is None:
            return None
        columns = each.columns[1:]
        return next(iter(columns[batch.labels[each.row, columns] != IGNORE_INDEX].tolist()), None)

    starts = set(map(first_label, rollouts)) - {None}
    shared = starts.pop() if len(starts) == 1 else None  # which stands for a sample that is masked whole

    def read(each: Rollout) -> Rollout:
        column = reply_columns[each.row] if reply_columns else first_label(each) or shared
        length = None if column is None else int(each.columns.searchsorted(column))
        if not length or (length == 1 and not reply_columns):  # If the prompt is trained, nothing says where it ends.
            return each
        runs = [] if each.trained is None else runs_of(each.trained)
        spans = [SampleSpan(start, end, each.ids[end - 1] in batch.roles.ends) for start, end in runs]
        return replace(each, prompt_length=length, spans=spans)

    return [read(each) if each.prompt_length is None else each for each in rollouts]
