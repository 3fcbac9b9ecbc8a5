"""Hold what a model's results were seen to depend on against what they may depend on."""

from dataclasses import dataclass, field
from enum import Enum

import numpy as np

from padwise.audit.measure.batch.observed import Experiment
from padwise.audit.measure.batch.parsed_batch import ParsedBatch
from padwise.batch_keys import IGNORE_INDEX
from padwise.records.unpacking import Flags


class Leak(Enum):
    """What a result must not depend on. Each value completes "The model was run again with changes to ..."."""

    LATER_TOKENS = "later tokens"
    OTHER_SEQUENCES = "other sequences in a row"
    PADS = "pads"
    OTHER_ROWS = "other rows"


@dataclass(frozen=True)
class Dependence:
    tried: set[Leak] = field(default_factory=set)
    of_tokens: dict[Leak, Flags] = field(default_factory=dict)  # the tokens whose results moved
    of_rows: dict[Leak, Flags] = field(default_factory=dict)  # the changed tokens of the rows whose results moved

    def places(self, leak: Leak) -> Flags | None:
        return self.of_tokens.get(leak, self.of_rows.get(leak))


def dependence_of(batch: ParsedBatch) -> Dependence:
    batch, found = batch.whole or batch, Dependence()
    if (reruns := batch.observed.reruns) is None:
        return found

    def note(kind: dict[Leak, Flags], leak: Leak, tried: Flags, moved: Flags) -> None:
        if tried.any():
            found.tried.add(leak)
        if (tried & moved).any():
            kind[leak] = kind.get(leak, False) | (tried & moved)

    for experiment in reruns.experiments:
        if experiment.tokens is not None:
            for leak, tried in _tokens_tried(batch, experiment).items():
                note(found.of_tokens, leak, tried, experiment.tokens > reruns.tolerance)
        has_real = (experiment.changed & ~batch.pads).any(1, keepdims=True)
        if (distances := experiment.rows if has_real.any() or experiment.all is None else experiment.all) is not None:
            moved, has_change = distances[:, None] > reruns.tolerance, experiment.changed.any(1, keepdims=True)
            if has_real.any():
                note(found.of_rows, Leak.OTHER_ROWS, batch.firsts & ~has_change, moved)
            else:
                note(found.of_rows, Leak.PADS, experiment.changed, moved)
    # A model that mixes its rows, or that sees ahead, fails the other experiments for that same reason.
    echoes = {Leak.OTHER_ROWS: set(Leak) - {Leak.OTHER_ROWS}, Leak.LATER_TOKENS: {Leak.PADS}}
    for leak, explained in echoes.items():
        for each in explained if found.places(leak) is not None else ():
            found.of_tokens.pop(each, None)
            found.of_rows.pop(each, None)
    return found


def _tokens_tried(batch: ParsedBatch, experiment: Experiment) -> dict[Leak, Flags]:
    """Flag the results that count and that may see none of the changed tokens, by the nearest kind of those."""
    counted, is_causal = batch.attended & ~batch.pads, batch.task == "causal" and batch.labels is not None
    if is_causal:
        counted &= np.roll(np.asarray(batch.labels != IGNORE_INDEX), -1, 1) & ~batch.lasts
    elif batch.observed.reads is not None:
        counted &= batch.observed.reads
    changed, tried = experiment.changed, {leak: np.zeros_like(counted) for leak in Leak}
    for row, columns in batch.sequences:
        own = changed[row, columns]
        if own.any():
            tried[Leak.LATER_TOKENS][row, columns[: own.argmax()]] = is_causal
        elif (changed[row] & ~batch.pads[row]).any():
            tried[Leak.OTHER_SEQUENCES][row, columns] = True
        elif changed[row].any():
            tried[Leak.PADS][row, columns] = True
        elif (changed & ~batch.pads).any():
            tried[Leak.OTHER_ROWS][row, columns] = True
    return {leak: flags & counted for leak, flags in tried.items()}
