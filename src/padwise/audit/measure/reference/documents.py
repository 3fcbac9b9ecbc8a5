"""Compare a decoder's sequence that is no chat with a document: the tokenizer's opening, text, and one EOS."""

import re
from collections.abc import Iterator

import numpy as np

from padwise.audit.measure.reference.difference import Cause, Difference, FoundSequence, LossScope, Verdict
from padwise.audit.measure.reference.loss_mask import runs_of
from padwise.audit.measure.reference.roles import RoleIds
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.spec import TokenSpec
from padwise.encoding.frame import Frame
from padwise.encoding.spelling import token_bytes
from padwise.records.unpacking import Flags

_MIDWAY = re.compile(rb" ?[a-z,.;]")  # how a text starts that was cut from a longer one
_OPEN = re.compile(rb"[a-z,]$")


class DocumentReference:
    def __init__(self, checkpoint: Checkpoint, spec: TokenSpec, roles: RoleIds) -> None:
        self._backend, self._spec, self._roles = checkpoint.require_backend(), spec, roles
        self._opening = Frame.of(self._backend.post_processor).prefix
        self._with_role = (roles.openers | roles.ends | roles.pads) & roles.special

    def compare(self, sequence: FoundSequence) -> Verdict:
        ids, roles = sequence.ids.tolist(), self._roles
        last = self._last_before_space(ids, len(ids))
        found = list(self._special_tokens(sequence, ids, last))
        lacks_opening = ids[: len(self._opening)] != self._opening
        if sequence.is_prompt and last:
            found += self._unready(ids, last)
        if lacks_opening and not sequence.may_lack_start:
            found.append(Difference(Cause.MISSING, 0, (self._name(self._opening[0]),)))
        has_ending = not roles.ends.isdisjoint(ids[1:])
        is_cut = ids[last] not in roles.ends and sequence.may_be_cut
        loss = None
        if sequence.teaches_ending and roles.ends:
            stops = self._spec.stop_ids if self._spec.stop_ids_known else roles.ends
            if ids[last] in roles.ends or (ids[last] in roles.special and not is_cut):
                has_ending = True
                if ids[last] not in stops and (sequence.trained is None or sequence.trained[last]):
                    found.append(Difference(Cause.NOT_A_STOP, last, (self._name(ids[last]),)))
            elif not is_cut:
                found.append(self._missing_ending(ids))
        if sequence.trained is not None and sequence.trained[1:].any():
            loss, differences = self._loss_mask(sequence.trained.copy(), ids, last)
            found += differences
        starts_midway = lacks_opening or (not self._opening and _MIDWAY.match(self._text(ids[0])) is not None)
        is_cut &= sequence.teaches_ending
        return Verdict(found, is_cut=is_cut, has_ending=has_ending, loss=loss, starts_midway=starts_midway)

    def ends_in_mid_sentence(self, ids: list[int]) -> int | None:
        """Find a last ending that follows a word or a comma, and return its index."""
        last = self._last_before_space(ids, len(ids))
        is_open = last and ids[last] in self._roles.ends and _OPEN.search(self._text(ids[last - 1]))
        return last if is_open and ids[last - 1] not in self._roles.special else None

    def _unready(self, ids: list[int], last: int) -> Iterator[Difference]:
        if ids[last] in self._roles.closers and ids[last] in self._roles.ends:
            yield Difference(Cause.ENDED_PROMPT, last, (self._name(ids[last]),))
        elif self._text(ids[-1]) == b" " and not self._text(ids[-2]).isspace():
            yield Difference(Cause.PROMPT_ENDS_IN_SPACE, len(ids) - 1)

    def _text(self, token_id: int) -> bytes:
        return token_bytes(self._backend, token_id) if 0 <= token_id < 2**32 else b""

    def _name(self, token_id: int) -> str:
        return str(self._backend.id_to_token(token_id))

    def _last_before_space(self, ids: list[int], end: int) -> int:
        """Return the index of the last token before `end` that is more than white space."""
        index = end - 1
        while index > max(end - 4, 0) and self._text(ids[index]).isspace():
            index -= 1
        return index

    def _missing_ending(self, ids: list[int]) -> Difference:
        eos = self._name(self._spec.eos.id if self._spec.eos else min(self._roles.ends))
        is_spelled = self._backend.decode([each for each in ids[-24:] if each >= 0]).rstrip().endswith(eos)
        return Difference(Cause.MARKERS_AS_TEXT if is_spelled else Cause.NO_ENDING, len(ids) - 1, (eos,))

    def _special_tokens(self, sequence: FoundSequence, ids: list[int], last: int) -> Iterator[Difference]:
        roles, trained = self._roles, sequence.trained
        for index in np.flatnonzero(np.isin(sequence.ids, list(self._with_role))).tolist():
            token_id = ids[index]
            if index < max(len(self._opening), 1):
                if token_id not in roles.openers | roles.ends and token_id not in self._opening:
                    yield Difference(Cause.EXTRA, index, (self._name(token_id),))
            elif index == last:
                before = self._last_before_space(ids, index)
                if token_id in roles.ends and ids[before] == token_id and before:
                    yield Difference(Cause.DOUBLED_END, before)
            elif index == 1 and token_id == ids[0]:
                yield Difference(Cause.DOUBLED_START, 0)
            elif token_id in roles.ends:
                # With a prompt beside it, and no new opening, it ends a turn in a format of the user's own.
                goes_on = ids[index + 1] in roles.openers or trained is None or trained[[index - 1, index + 1]].all()
                is_before_last = self._last_before_space(ids, last) == index and ids[last] in roles.ends
                if sequence.teaches_ending and goes_on and not is_before_last:
                    yield Difference(Cause.JOINED_DOCUMENTS, index + 1)
            elif ids[index - 1] not in roles.ends:
                yield Difference(Cause.EXTRA, index, (self._name(token_id),))

    def _loss_mask(self, trained: Flags, ids: list[int], last: int) -> tuple[LossScope | None, list[Difference]]:
        """Judge the loss mask. A trained stretch may start anywhere, and goes on to the end or to a special token."""
        roles, found = self._roles, []
        trained[0] = trained[1]
        if last and trained[last] and ids[last] in roles.ends and not trained[:last].any():
            return None, [Difference(Cause.ONLY_ENDING_TRAINED, last - 1)]
        for _, end in runs_of(trained):
            if end > last or ids[self._last_before_space(ids, end)] in roles.ends | roles.special:
                continue
            if ids[end] in roles.ends:
                found.append(Difference(Cause.UNTRAINED_ENDING, end))
            elif ids[end] not in roles.pads | roles.media | roles.special:
                if trained[:end].all() and not trained[end:last].any():
                    return None, [Difference(Cause.ONLY_PROMPT_TRAINED, end)]
                found.append(Difference(Cause.PARTLY_UNTRAINED, end))
        return LossScope.EVERYTHING if trained[: len(self._opening) + 2].any() else LossScope.COMPLETION, found
