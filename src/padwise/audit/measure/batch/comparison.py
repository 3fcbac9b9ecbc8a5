"""Compare each sequence of some batches with a right one.

The batches are judged together, since one row cannot show what is a choice: whether a row was cut, or whether a special
token is the user's own.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from padwise.audit.measure.batch.parsed_batch import ParsedBatch, among
from padwise.audit.measure.batch.rollout import Rollout
from padwise.audit.measure.batch.rollouts.faults import rollout_faults
from padwise.audit.measure.batch.rollouts.turns import compare_turns, without_samples
from padwise.audit.measure.reference.difference import Cause, Difference, FoundSequence, LossScope, Placed, Verdict
from padwise.audit.measure.reference.reference import Reference
from padwise.batch_keys import IGNORE_INDEX

_SHORTEST_CUT = 32  # tokens. Shorter rows may well have one length by chance
_ENOUGH = 4  # sequences, to take what they all have for a fault of the data's


@dataclass(frozen=True)
class Known:
    """What is known of some batches from elsewhere."""

    max_length: int | None = None  # where rows were cut. If it is None, the longest rows may be cut
    has_endings: bool = False  # the model learns to stop from earlier batches, or before it is taught preferences
    is_templated: bool = False  # the template was seen to render the chats, so their white space is the messages' own
    are_windows: bool = False  # the rows are cut from a stream of documents
    is_written_by_hand: bool = False  # the tokenizer was seen to get texts, and the template no chats


@dataclass(frozen=True)
class _Judged:
    batch: int
    key: str
    row: int
    columns: NDArray[np.intp]
    sequence: FoundSequence
    verdict: Verdict


@dataclass(frozen=True)
class BatchComparison:
    differences: list[list[Placed]]  # for each batch
    verdicts: list[Verdict]  # for each sequence
    has_endings: bool  # some sequence that is trained has one
    are_windows: bool  # the rows are cut from a stream of documents


def compare_batches(batches: Sequence[ParsedBatch], reference: Reference, known: Known) -> BatchComparison:
    compared = list(_inputs(batches, reference, known.max_length)) + list(_answers(batches, reference))
    are_windows = known.are_windows or _are_windows(compared)
    has_endings = known.has_endings or any(each.verdict.has_ending for each in compared if each.sequence.teaches_ending)
    differences: list[list[Placed]] = [[] for _ in batches]
    found = [*_own(compared, known, are_windows), *_foreign_tokens(compared, reference), *_odd_pairs(compared)]
    found += _ended_after_cut(compared, reference)
    if unanswered := list(_unanswered(compared)):
        found = [each for each in found if each[1].cause is not Cause.EMPTY_REPLY] + unanswered
    found += () if has_endings else _all_cut(compared)
    for each, (cause, index, tokens) in found:
        if cause is not Cause.TEMPLATE_HAS_NO_ENDING or not has_endings:
            column = int(each.columns[min(index, len(each.columns) - 1)])
            differences[each.batch].append(Placed(cause, tokens, each.key, each.row, column, each.verdict.is_chat))
    for number, placed in rollout_faults(batches, reference):
        differences[number].append(placed)
    verdicts = [each.verdict for each in compared if each.key == "input_ids"]
    return BatchComparison(differences, verdicts, has_endings, are_windows)


def _inputs(batches: Sequence[ParsedBatch], reference: Reference, max_length: int | None) -> Iterator[_Judged]:
    lengths = Counter(len(columns) for batch in batches for _, columns in batch.sequences)
    longest = max(lengths, default=0)
    for number, batch in enumerate(batches):
        if batch.rollouts and batch.is_prompt:
            yield from (_rollout(number, each, batch, reference) for each in batch.rollouts if each.prompt_length)
            continue
        is_packed, labels = len(batch.sequences) > len(batch.ids), batch.labels
        for row, columns in batch.sequences:
            ids, trained = batch.ids[row, columns], None
            if labels is not None and batch.task in ("causal", "mlm"):
                trained = labels[row, columns] != IGNORE_INDEX
            is_longest = len(ids) == longest and (max_length is None or longest >= max_length - 1)
            is_chunk = is_longest and lengths[longest] > 1
            fills_row = (
                is_packed and len(batch.ids) > 1 and not batch.pads[row].any() and columns[-1] == batch.ids.shape[1] - 1
            )
            if reference.spec.architecture.kind == "decoder":
                predicts = batch.task == "causal" and batch.predicts_tokens and not batch.is_prompt
                last = IGNORE_INDEX if batch.last_targets is None else batch.last_targets[row, columns[-1]]
                if trained is not None and last != IGNORE_INDEX:
                    ids, trained = np.append(ids, last), np.append(trained, True)
                may_lack_start = (is_chunk and not batch.is_prompt) or is_packed
                sequence = FoundSequence(
                    ids,
                    trained,
                    is_longest or fills_row,
                    may_lack_start,
                    batch.is_prompt,
                    teaches_ending=predicts and batch.is_trained,
                    is_scored=not batch.is_trained,
                )
                verdict = reference.compare_for_decoder(sequence)
            else:
                if trained is not None and labels is not None:  # a masked token is compared as what it was
                    ids = np.where(
                        trained & ~among(labels[row, columns], reference.roles.special), labels[row, columns], ids
                    )
                # Truncation keeps a frame. Only text that is joined and then cut into chunks of one length loses it.
                is_chunk &= batch.task != "classify" and batch.is_trained and 2 * lengths[longest] > lengths.total()
                sequence = FoundSequence(ids, None, is_chunk, is_chunk)
                given = batch.others.get("token_type_ids")
                type_ids = given[row, columns] if given is not None and given.shape == batch.ids.shape else None
                verdict = reference.inputs.compare(
                    sequence, type_ids, needs_types=reference.has_token_types and not batch.is_from_file
                )
            yield _Judged(number, "input_ids", row, columns, sequence, verdict)


def _rollout(number: int, rollout: Rollout, batch: ParsedBatch, reference: Reference) -> _Judged:
    sequence = FoundSequence(without_samples(rollout), None, False, False, is_prompt=True)
    verdict = compare_turns(rollout, reference, is_open=not batch.is_sampled)
    return _Judged(number, "input_ids", rollout.row, rollout.columns, sequence, verdict)


def _answers(batches: Sequence[ParsedBatch], reference: Reference) -> Iterator[_Judged]:
    answers = [(number, *each) for number, batch in enumerate(batches) for each in batch.answers]
    longest = max((len(columns) for _, _, columns in answers), default=0)
    for number, row, columns in answers:
        labels = batches[number].labels
        assert labels is not None
        sequence = FoundSequence(
            labels[row, columns], None, len(columns) == longest, False, teaches_ending=batches[number].is_trained
        )
        verdict = reference.answers.compare(sequence)
        gaps = np.flatnonzero(np.diff(columns, prepend=-1) > 1).tolist()
        if gaps and not verdict.differences:
            verdict = replace(verdict, differences=[Difference(Cause.PARTLY_UNTRAINED, gaps[0])])
        yield _Judged(number, "labels", row, columns, sequence, verdict)


def _own(compared: Sequence[_Judged], known: Known, are_windows: bool) -> Iterator[tuple[_Judged, Difference]]:
    """Yield each sequence's own differences, as far as the other sequences bear them out.

    A loss may start elsewhere in the header only if it does in every chat. White space beside a message is taken for
    the message's own, unless every chat has the same.
    """
    by_reply = [each.verdict for each in compared if each.verdict.loss in (LossScope.REPLIES, LossScope.SOME_REPLIES)]
    is_choice = all(
        Cause.OTHER_START in {each.cause for each in verdict.differences} for verdict in by_reply if not verdict.is_cut
    )
    chats = [each.verdict for each in compared if each.verdict.is_chat and not each.verdict.is_cut]
    # These may be a message's own. They count if every chat has the same, and the script writes the format by hand.
    of_content = {Cause.EXTRA_SPACE: not known.is_templated, Cause.OTHER_DEFAULT_SYSTEM: known.is_written_by_hand}
    alike = Counter(each.tokens for verdict in chats for each in verdict.differences if each.cause in of_content)
    for each in compared:
        for difference in each.verdict.differences:
            cause, is_window = difference.cause, are_windows and not each.verdict.is_chat
            if cause in of_content and (not of_content[cause] or alike[difference.tokens] < max(len(chats), 2)):
                continue
            if is_window and cause is Cause.MISSING and not difference.at:
                continue
            if cause is Cause.JOINED_DOCUMENTS and (
                is_window or (each.sequence.may_be_cut and each.sequence.may_lack_start)
            ):
                cause = Cause.WINDOW_OF_DOCUMENTS
            elif cause is Cause.OTHER_START and not is_choice:
                cause = Cause.UNEVEN_START
            yield each, difference._replace(cause=cause)


def _full_rows(compared: Sequence[_Judged]) -> list[_Judged]:
    """Give the inputs that have the greatest length, if there are several."""
    inputs = [each for each in compared if each.key == "input_ids" and not each.sequence.is_prompt]
    longest = max((len(each.columns) for each in inputs), default=0)
    full = [each for each in inputs if len(each.columns) == longest]
    return full if len(full) > 1 else []


def _are_windows(compared: Sequence[_Judged]) -> bool:
    """Say whether most rows are texts of one length, of which some but not all start as a text does.

    If none does, that shows windows only where their documents' own openings or endings stand inside them.
    """
    full = [each.verdict for each in _full_rows(compared) if not each.verdict.is_chat]
    midway = sum(each.starts_midway for each in full)
    is_joined = any(found.cause is Cause.JOINED_DOCUMENTS for each in full for found in each.differences)
    is_cut = any(each.is_cut for each in full)
    return 2 * len(full) > len(compared) and (is_joined or (is_cut and 4 * midway > len(full)))


def _ended_after_cut(compared: Sequence[_Judged], reference: Reference) -> list[tuple[_Judged, Difference]]:
    """Flag the endings in mid-sentence, if most rows of the greatest length have one after a different word."""
    full = [
        each for each in _full_rows(compared) if each.sequence.teaches_ending and len(each.columns) >= _SHORTEST_CUT
    ]
    ends = ((each, reference.documents.ends_in_mid_sentence(each.sequence.ids.tolist())) for each in full)
    found = [(each, Difference(Cause.ENDING_AFTER_CUT, at)) for each, at in ends if at]
    words = {each.sequence.ids[difference.at - 1] for each, difference in found}
    is_heaped = (
        len(full) > 2 * sum(len(each.columns) == len(full[0].columns) - 1 for each in compared) if full else False
    )
    return found if is_heaped and len(words) >= _ENOUGH and 2 * len(found) > len(full) else []


def _all_cut(compared: Sequence[_Judged]) -> list[tuple[_Judged, Difference]]:
    """Flag the cut answers, given that no sequence has an ending. Chunks of long documents need none."""
    answers = [each for each in compared if each.verdict.is_chat or each.verdict.loss is LossScope.COMPLETION]
    if any(each.cause is Cause.NO_ENDING for answer in answers for each in answer.verdict.differences):
        return []  # The longest rows lack theirs for the same reason as the others, and need not be cut.
    cut = [each for each in answers if each.sequence.teaches_ending and each.verdict.is_cut]
    return [(each, Difference(Cause.ALL_CUT, len(each.columns) - 1)) for each in cut if len(cut) >= _ENOUGH]


def _unanswered(compared: Sequence[_Judged]) -> Iterator[tuple[_Judged, Difference]]:
    """Flag the chats with no reply or an empty one, if most are so. Real data has a few."""
    chats = [each for each in compared if each.sequence.teaches_ending and each.verdict.loss and each.verdict.is_chat]
    unanswered = [each for each in chats if each.verdict.lacks_reply and not each.verdict.is_cut]
    if len(unanswered) >= _ENOUGH and 2 * len(unanswered) > len(chats):
        yield from ((each, Difference(Cause.NO_REPLY, len(each.columns) - 1)) for each in unanswered)


def _foreign_tokens(compared: Sequence[_Judged], reference: Reference) -> Iterator[tuple[_Judged, Difference]]:
    """Flag special tokens with no role. One that comes with another, as tags do, or in most sequences is the user's."""
    judged = [each for each in compared if each.verdict.is_chat or reference.spec.architecture.kind != "decoder"]
    holders = [(each, reference.foreign.intersection(each.sequence.ids.tolist())) for each in judged]
    uses = Counter((each.key, token_id) for each, ids in holders for token_id in ids)
    sizes = Counter(each.key for each in judged)
    own = {token_id for _, ids in holders if len(ids) > 1 for token_id in ids}
    own |= {token_id for (key, token_id), count in uses.items() if 2 * count > sizes[key]}
    for each, ids in holders:
        if ids - own and reference.roles.media.isdisjoint(each.sequence.ids.tolist()):
            index = each.sequence.ids.tolist().index(token_id := min(ids - own))
            yield each, Difference(Cause.FOREIGN_TOKEN, index, (reference.checkpoint.text_of(token_id) or "",))


def _odd_pairs(compared: Sequence[_Judged]) -> Iterator[tuple[_Judged, Difference]]:
    """Flag the few pairs among texts, or texts among pairs: a separator more or less turns one into the other."""
    inputs = [each for each in compared if each.key == "input_ids"]
    sound = [each for each in inputs if not each.verdict.differences and not each.verdict.is_cut]
    pairs = [each for each in sound if each.verdict.parting is not None]
    odd = pairs if 2 * len(pairs) <= len(sound) else [each for each in sound if each.verdict.parting is None]
    if 3 * len(odd) <= len(sound):
        yield from ((each, Difference(Cause.ODD_PAIR, each.verdict.parting or 0)) for each in odd)
