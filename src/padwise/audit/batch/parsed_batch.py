"""Work out, from anyone's batch, which tokens are pads and where its sequences start.

Nothing in a batch says so outright: its mask may be the very thing that is wrong, and a pad may share its id with EOS.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from padwise.audit.finding import Location
from padwise.batching.collator import Task
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.settings import config_setting, ids_in
from padwise.checkpoint.spec import Token, TokenSpec
from padwise.checkpoint.stops import turn_ends
from padwise.errors import PadwiseError
from padwise.records.record import IGNORE_INDEX
from padwise.records.unpacking import Flags, sequence_starts


@dataclass(frozen=True)
class RoleIds:
    """From the tokenizer, or from the config where there is no such token."""

    pads: frozenset[int]
    openers: frozenset[int]  # BOS and [CLS]
    closers: frozenset[int]  # EOS and [SEP]
    ends: frozenset[int]  # what ends a text or a turn
    unknown: frozenset[int]

    @staticmethod
    def of(checkpoint: Checkpoint, spec: TokenSpec) -> "RoleIds":
        def ids(*tokens: Token | None, setting: str = "") -> frozenset[int]:
            named = frozenset(token.id for token in tokens if token)
            return named or frozenset(ids_in(config_setting(checkpoint, setting)) if setting else ())

        turn_end_ids = {token_id for token_id in map(checkpoint.id_of, turn_ends(checkpoint)) if token_id is not None}
        eos = ids(spec.eos, setting="eos_token_id")
        return RoleIds(
            pads=ids(spec.pad) | ids(setting="pad_token_id") or eos,  # with no pad, people use EOS
            openers=ids(spec.bos, spec.cls, setting="bos_token_id"),
            closers=eos | ids(spec.sep),
            ends=eos | set(spec.effective_stop_ids) | turn_end_ids,
            unknown=ids(spec.unk),
        )


@dataclass(frozen=True)
class ParsedBatch:
    ids: NDArray[np.int64]
    mask: Flags | None
    has_own_mask: bool  # one for each pair of tokens, which is not looked into
    positions: NDArray[np.int64] | None
    cu_seqlens: NDArray[np.int64] | None
    numberings: tuple[NDArray[np.int64] | None, ...]  # the mask and `seq_idx`, which may number the sequences
    labels: NDArray[np.int64] | None  # None too where they are classes for whole rows
    use_cache: bool | None
    task: Task | None
    roles: RoleIds

    @cached_property
    def attended(self) -> Flags:
        return np.ones(self.ids.shape, bool) if self.mask is None else self.mask

    @cached_property
    def starts(self) -> Flags:
        """The first attended token of each sequence."""
        return sequence_starts(self.attended, self.positions, self.cu_seqlens, self.numberings)

    @cached_property
    def masked_pads(self) -> Flags:
        """The masked tokens that are filler. Any other masked token is real."""
        roles, masked = self.roles, ~self.attended
        at_edge = masked & ~(_any_before(self.attended) & _any_before(self.attended[:, ::-1])[:, ::-1])
        usual = roles.pads | roles.ends | (({0} | roles.unknown) - roles.openers)
        fillers = Counter(self.ids[at_edge & among(self.ids, usual)].tolist())
        # One masked EOS among other pads is a real token, and so is a masked turn end in the middle of a row.
        filler = max(
            fillers, key=lambda each: (each in self._only_pads, fillers[each], each in roles.pads), default=None
        )
        found = masked & among(self.ids, self._only_pads)
        found |= at_edge & (self.ids == filler)
        return found & ~self._masked_endings(found) if filler in roles.ends else found

    def _masked_endings(self, filler: Flags) -> Flags:
        """Where the pad is EOS, the first masked one after a text, if its label shows that it is the text's own."""
        endings = filler & shifted(self.attended)
        if self.task == "causal" and self.labels is not None:
            trained: Flags = filler & (self.labels != IGNORE_INDEX)
            if trained.any() and not (trained & ~endings).any() and (filler & ~trained).any():
                return trained
        return np.zeros_like(filler)

    @cached_property
    def spare_sequences(self) -> Flags:
        """Sequences of nothing but pads, with which packed rows are filled up."""
        number = self.starts.cumsum().reshape(self.ids.shape)
        has_text = (
            np.bincount(number[self.attended & ~among(self.ids, self.roles.pads)], minlength=number.max() + 1) > 0
        )
        is_spare: Flags = ~has_text[number] & (self.starts.sum(1, keepdims=True) > 1)
        return self.attended & is_spare

    @cached_property
    def attended_pads(self) -> Flags:
        """Runs of the pad id at a row's ends, where they are too long to be a real first or last token."""
        roles, is_text = self.roles, self.attended & ~self.spare_sequences
        is_pad = is_text & among(self.ids, roles.pads)
        other = is_text & ~is_pad
        leading, trailing = is_pad & ~_any_before(other), is_pad & ~_any_before(other[:, ::-1])[:, ::-1]
        found = np.zeros_like(is_pad)
        for run, real_ids, step in ((leading, roles.openers, -1), (trailing, roles.ends | roles.closers, 1)):
            run = run & other.any(1, keepdims=True)  # noqa: PLW2901
            longest = int(run.sum(1).max())
            if set(self.ids[run].tolist()) & (real_ids | roles.unknown):
                # The token next to the text is real. Two in all, where the mask vouches for them, are a doubled one.
                if longest > 2 or self.mask is None:
                    found |= (run[:, ::step] & _any_before(run[:, ::step]))[:, ::step]
            # Some embedding models end each text with one pad, in place of EOS.
            elif longest > 1 or step == -1 or (run & shifted(among(self.ids, roles.closers))).any():
                found |= run
        return found

    @cached_property
    def pads(self) -> Flags:
        return self.masked_pads | self.attended_pads | self.spare_sequences

    @cached_property
    def firsts(self) -> Flags:
        """The first real token of each sequence."""
        return sequence_starts(~self.pads, self.positions, None) | (
            self.starts & ~self.pads & _any_before(self.attended)
        )

    @cached_property
    def lasts(self) -> Flags:
        lasts = np.zeros_like(self.firsts)
        lasts[~self.pads] = np.roll(self.firsts[~self.pads], -1)
        return lasts

    @property
    def left_pads(self) -> Flags:
        return self.pads & ~_any_before(~self.pads)

    @property
    def _only_pads(self) -> frozenset[int]:
        """The pad ids that have no other role."""
        return self.roles.pads - self.roles.ends - self.roles.openers - self.roles.closers


def read_batch(batch: Mapping[str, Any], checkpoint: Checkpoint, spec: TokenSpec, task: Task | None) -> ParsedBatch:
    if not isinstance(batch, Mapping) or (ids := _rows(batch, "input_ids")) is None or not ids.size:
        raise PadwiseError("A batch is a mapping with 'input_ids', as a collator returns it.")
    given_mask = batch.get("attention_mask")
    has_own_mask = isinstance(given_mask, Mapping) or len(getattr(given_mask, "shape", ())) > 2
    mask, positions = None if has_own_mask else _rows(batch, "attention_mask"), _rows(batch, "position_ids")
    if task is None and batch.get("labels") is not None:
        task = training_task(spec)
    labels = _rows(batch, "labels") if task in ("causal", "mlm", "seq2seq") else None
    if positions is not None and positions.shape == (1, ids.shape[1]):
        positions = np.broadcast_to(positions, ids.shape)
    seq_idx = _rows(batch, "seq_idx")
    per_token = {"attention_mask": mask, "position_ids": positions, "seq_idx": seq_idx}
    per_token["labels"] = None if task == "seq2seq" else labels
    for key, values in per_token.items():
        if values is not None and values.shape != ids.shape:
            hint = " For a classifier, pass task='classify'." if key == "labels" else " Pad them alike."
            raise PadwiseError(f"The batch's {key!r} has the shape {values.shape}, and 'input_ids' {ids.shape}.{hint}")
    return ParsedBatch(
        ids,
        None if mask is None else mask.astype(bool),
        has_own_mask,
        positions,
        _rows(batch, "cu_seq_lens_q"),
        (mask, seq_idx),
        labels,
        batch.get("use_cache"),
        task,
        RoleIds.of(checkpoint, spec),
    )


def training_task(spec: TokenSpec) -> Task:
    architecture = spec.architecture
    if architecture.head.classifies:
        return "classify"
    return "causal" if architecture.kind == "decoder" else "mlm" if architecture.kind == "encoder" else "seq2seq"


def among(ids: NDArray[np.int64], wanted: frozenset[int]) -> Flags:
    return np.isin(ids, list(wanted))


def places(flags: Flags, key: str) -> list[Location]:
    """Each row that has a flag, counted from 1, with its first flagged column."""
    return [
        Location(None, key, int(row) + 1, None, f"{key}[{row}, {flags[row].argmax()}]")
        for row in np.flatnonzero(flags.any(1))
    ]


def shifted(flags: Flags, columns: int = 1) -> Flags:
    """Each token gets the flag of the one that stands `columns` before it."""
    return np.pad(flags, ((0, 0), (columns, 0)))[:, : flags.shape[1]]


def _any_before(flags: Flags) -> Flags:
    """Whether there is a flag in an earlier column."""
    return flags.cumsum(1) > flags


def _rows(batch: Mapping[str, Any], key: str) -> NDArray[np.int64] | None:
    if (value := batch.get(key)) is None:
        return None
    try:
        array = np.atleast_2d(np.asarray(value.tolist() if hasattr(value, "tolist") else value, np.int64))
    except (ValueError, TypeError) as error:
        raise PadwiseError(
            f"The batch's {key!r} is not rows of numbers, all of one width. Collate it first."
        ) from error
    return array.reshape(-1, array.shape[-1]) if array.size else array
