"""Work out, from anyone's batch, which tokens are pads and where its sequences start.

Nothing in a batch says so outright: its mask may be the very thing that is wrong, and a pad may share its id with EOS.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from padwise.audit.measure.batch.observed import Observed
from padwise.audit.measure.batch.rollout import Rollout
from padwise.audit.measure.batch.speech import Speech
from padwise.audit.measure.reference.roles import RoleIds
from padwise.batch_keys import IGNORE_INDEX
from padwise.batching.collator import Task
from padwise.records.unpacking import Flags, sequence_starts


@dataclass(frozen=True)
class ParsedBatch:
    ids: NDArray[np.int64]
    mask: Flags | None
    has_own_mask: bool  # one for each pair of tokens. `mask` is made from it, where it can be read
    positions: NDArray[np.int64] | None
    cu_seqlens: NDArray[np.int64] | None
    numberings: tuple[NDArray[np.int64] | None, ...]  # the mask and `seq_idx`, which may number the sequences
    labels: NDArray[np.int64] | None  # each under its own token. None too where they are classes for whole rows
    use_cache: bool | None
    task: Task | None
    roles: RoleIds
    label_shifts: NDArray[np.int64]  # by how many columns each row's labels were given too far left
    others: Mapping[str, NDArray[np.int64]]  # such as `token_type_ids`
    has_media: bool  # images or sound come with it
    absent: Flags | None = None  # for rows of unequal lengths, as a file has them: the columns past their ends
    whole: "ParsedBatch | None" = None  # if these are only the prompts of a batch: that batch
    last_targets: NDArray[np.int64] | None = None  # on a sequence's last token: the one that only its labels hold
    sees_next: Flags | None = None  # by its own mask
    model_shifts_labels: bool | None = True  # None if that is unknown, and they were read as if it did
    predicts_tokens: bool = True  # False if the loss was seen to read the model otherwise, as a head of one's own does
    observed: Observed = field(default_factory=Observed)
    is_for_transformers: bool = True  # False if its labels and loss mask are laid out for a model such as Megatron's
    axes: NDArray[np.int64] | None = None  # positions in time, height and width, perhaps after the text's own
    image_count: int | None = None  # of its images or tiles, where their array shows that
    speech: Speech | None = None  # If it is sound, its labels also stand for its ids.
    rollouts: Sequence[Rollout] = ()  # its sequences, if they hold samples. Their columns are those of `whole`
    is_imitated: bool = False  # it is trained on samples as on anyone's text, and not by their rewards
    has_seen_sampler: bool = False  # its run was seen to draw samples
    has_unmatched_samples: bool = False  # its loss may follow rewards, and it holds none of those samples

    @property
    def is_sampled(self) -> bool:
        """Whether the model itself wrote the trained tokens, which are left out."""
        return self.whole is not None

    @property
    def is_trained(self) -> bool:
        """Whether its labels teach the model. Otherwise they only say which tokens are scored."""
        return self.observed.use == "train"

    @property
    def is_prompt(self) -> bool:
        """Whether a decoder is to go on from each of its sequences."""
        return self.task == "generate" or self.is_sampled or self.observed.is_prompt

    @property
    def is_from_file(self) -> bool:
        """Whether these are stored rows, which a collator has yet to lay out."""
        return (self.whole or self).absent is not None

    @property
    def has_unread_mask(self) -> bool:
        return self.has_own_mask and self.mask is None

    @cached_property
    def attended(self) -> Flags:
        attended = np.ones(self.ids.shape, bool) if self.mask is None else self.mask
        return attended if self.absent is None else attended & ~self.absent

    @cached_property
    def starts(self) -> Flags:
        """The first attended token of each sequence."""
        return sequence_starts(self.attended, self.positions, self.cu_seqlens, self.numberings)

    @cached_property
    def masked_pads(self) -> Flags:
        """The masked tokens that are filler. Any other masked token is real."""
        roles, masked = self.roles, ~self.attended
        if self.absent is not None:
            masked &= ~self.absent
        at_edge = masked & ~(_any_before(self.attended) & _any_after(self.attended))
        usual = roles.pads | roles.ends | (({0} | roles.unknown) - roles.openers)
        fillers = Counter(self.ids[at_edge & among(self.ids, usual)].tolist())
        # One masked EOS among other pads is a real token, and so is a masked turn end in the middle of a row.
        filler = max(
            fillers, key=lambda each: (each in self.only_pads, fillers[each], each in roles.pads), default=None
        )
        found = masked & among(self.ids, self.only_pads)
        found |= at_edge & (self.ids == filler)
        found = found & ~self._masked_endings(found) if filler in roles.ends else found
        return found if self.absent is None else found | self.absent

    def _masked_endings(self, filler: Flags) -> Flags:
        """Flag the first masked token after a text, if the pad is EOS and its label shows that it is the text's own."""
        endings = filler & shifted(self.attended)
        trained = filler & self._trained
        is_masked_within = among(self.ids[~self.attended & _any_after(self.attended)], self.roles.ends)
        is_by_id = (filler & ~trained).any() or (is_masked_within.any() and self.attended[:, 0].all())
        if trained.any() and not (trained & ~endings).any() and is_by_id:
            return trained
        return np.zeros_like(filler)

    @cached_property
    def spare_sequences(self) -> Flags:
        """The sequences of nothing but pads, with which packed rows are filled up."""
        number = self.starts.cumsum().reshape(self.ids.shape)
        has_text = (
            np.bincount(number[self.attended & ~among(self.ids, self.roles.pads)], minlength=number.max() + 1) > 0
        )
        is_spare: Flags = ~has_text[number] & (self.starts.sum(1, keepdims=True) > 1)
        return self.attended & is_spare

    @cached_property
    def attended_pads(self) -> Flags:
        """The runs of the pad id at a row's ends that are too long to be a real first or last token."""
        roles, is_text = self.roles, self.attended & ~self.spare_sequences
        is_pad = is_text & among(self.ids, roles.pads)
        other = is_text & ~is_pad
        leading, trailing = is_pad & ~_any_before(other), is_pad & ~_any_after(other)
        found = np.zeros_like(is_pad)
        for run, real_ids, step in ((leading, roles.openers, -1), (trailing, roles.ends | roles.closers, 1)):
            run = run & other.any(1, keepdims=True)  # noqa: PLW2901
            longest = int(run.sum(1).max())
            if set(self.ids[run].tolist()) & (real_ids | roles.unknown):
                # The token next to the text is real. Two in all, where the mask vouches for them, are a doubled one.
                if longest > 2 or self.mask is None:
                    found |= (run[:, ::step] & _any_before(run[:, ::step]))[:, ::step]
                if self.mask is None and step == 1:  # nor is it real after a turn end and its newline
                    found |= run & shifted(among(self.ids, roles.ends), 2) & ~self._trained
            elif step == -1 and longest == 1 and self._may_start_at_an_ending(run):
                continue
            # Some embedding models end each text with one pad, in place of EOS.
            elif longest > 1 or step == -1 or (run & shifted(among(self.ids, roles.closers))).any():
                found |= run
        return found | self._unmasked_zeros

    def _may_start_at_an_ending(self, firsts: Flags) -> bool:
        """Say whether the rows may be chunks of joined text, which can start at an ending with a trained token next."""
        is_next_trained = self.labels is None or self._trained[shifted(firsts)].all()
        return bool(self.task == "causal" and among(self.ids[firsts], self.roles.ends).all() and is_next_trained)

    @property
    def _unmasked_zeros(self) -> Flags:
        """The zeros with which `pad_sequence` fills rows. A causal model needs no mask if their labels are -100."""
        if self.mask is not None or self.task != "causal" or self.labels is None or 0 in self.roles.ends:
            return np.zeros(self.ids.shape, bool)
        is_filler = (self.ids == 0) & ~self._trained
        return np.asarray(np.logical_and.accumulate(is_filler[:, ::-1], 1)[:, ::-1])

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

    @cached_property
    def sequences(self) -> list[tuple[int, NDArray[np.intp]]]:
        """The row of each, and the columns of its real tokens."""
        rows, columns = np.nonzero(~self.pads)
        starts = np.flatnonzero(self.firsts[rows, columns])
        return list(zip(rows[starts].tolist(), np.split(columns, starts[1:]), strict=False))

    @cached_property
    def answers(self) -> list[tuple[int, NDArray[np.intp]]]:
        """Return the row and the columns of each answer in an encoder-decoder's labels."""
        if self.task != "seq2seq" or self.labels is None:
            return []
        is_filler = (self.labels == IGNORE_INDEX) | among(self.labels, self.roles.pads)
        is_real = (self.labels != IGNORE_INDEX) & _any_after(~is_filler) | ~is_filler
        if self.roles.pads & self.roles.ends:
            is_real |= shifted(is_real) & (self.labels != IGNORE_INDEX)
        return [(row, np.flatnonzero(flags)) for row, flags in enumerate(is_real) if flags.any()]

    @property
    def _trained(self) -> Flags:
        is_known = self.task == "causal" and self.labels is not None
        return np.asarray(self.labels != IGNORE_INDEX) if is_known else np.zeros(self.ids.shape, bool)

    @property
    def left_pads(self) -> Flags:
        return self.pads & ~_any_before(~self.pads)

    @property
    def only_pads(self) -> frozenset[int]:
        """The pad ids that have no other role."""
        return self.roles.pads - self.roles.ends - self.roles.openers - self.roles.closers


def among(ids: NDArray[np.int64], wanted: frozenset[int]) -> Flags:
    return np.isin(ids, list(wanted))


def shifted(flags: Flags, columns: int = 1) -> Flags:
    """Give each token the flag of the one that stands `columns` before it."""
    return np.pad(flags, ((0, 0), (columns, 0)))[:, : flags.shape[1]]


def _any_before(flags: Flags) -> Flags:
    """Say for each token whether an earlier column has a flag."""
    return flags.cumsum(1) > flags


def _any_after(flags: Flags) -> Flags:
    return _any_before(flags[:, ::-1])[:, ::-1]
