"""Rules on what the tokens of a batch see: its mask, its positions and its boundaries."""

from collections.abc import Iterator

import numpy as np

from padwise.audit.measure.batch.dependence import Leak
from padwise.audit.measure.batch.parsed_batch import among, shifted
from padwise.audit.measure.batch.places import Places
from padwise.audit.measure.reference.difference import Cause
from padwise.audit.rules.batch.differences import ECHOES_OF_A_MISREAD_ROW, Wording, problems
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Needs, Skip, Subject
from padwise.batch_keys import IGNORE_INDEX
from padwise.records.unpacking import sequence_starts

_DO_NOT_PACK = "Do not pack for this model. Batch by length with padwise.TokenBudgetSampler."


def _require_plain_mask(subject: Subject) -> None:
    if subject.batch.has_unread_mask:
        raise Skip("the batch's mask for each pair of tokens is of a kind that cannot be read")


@rule("target-visible", Stage.BATCH, "error")
def target_visible(subject: Subject) -> Iterator[Problem]:
    """A decoder's token sees a later one, which it is trained to predict.

    The loss falls to zero, and the model learns to copy. Where a model is at hand, padwise changes each row's last
    tokens and sees whether earlier predictions move. It also reads a pairwise attention mask. transformers takes such a
    mask as it is, and adds no causal mask. A float mask is added to the attention scores, so zeros and ones hide
    nothing.
    """
    batch = subject.batch
    if batch.sees_next is not None and (labels := subject.labels("causal")) is not None:
        found = shifted(batch.sees_next & ~batch.pads) & (labels != IGNORE_INDEX) & ~batch.pads
        if found.any():
            yield Problem(
                "The attention mask lets a token see the next one, which it is trained to predict.",
                "Make the mask causal, and of booleans. One of floats must be 0 where a token is seen, and -inf where "
                "not.",
                Places(found, "attention_mask"),
            )
            return
    if (moved := subject.examined.dependence.places(Leak.LATER_TOKENS)) is not None:
        yield Problem(
            "A token's prediction changes when only later tokens are changed, so the model sees what it is to predict.",
            "Give each attention layer a causal mask, or is_causal=True. Convolutions and norms must not look ahead "
            "either.",
            Places(moved, "input_ids"),
        )


@rule("empty-row", Stage.BATCH, "warning")
def empty_row(subject: Subject) -> Iterator[Problem]:
    """A row has only pads.

    Its text was empty, or it was cut after it was padded. If the batch has token labels, `no-supervised-tokens` reports
    the row instead.
    """
    batch = subject.batch
    if batch.labels is not None or batch.is_sampled:
        return
    if (found := batch.pads & batch.pads.all(1, keepdims=True)).any():
        yield Problem("A row has only pads.", "Remove empty texts, and cut before padding.", Places(found, "input_ids"))


@rule("pad-attended", Stage.BATCH, "error", explains=ECHOES_OF_A_MISREAD_ROW)
def pad_attended(subject: Subject) -> Iterator[Problem]:
    """Pads are not masked.

    Each sequence's result then depends on how much padding it got. Right padding needs no mask in a causal model. A
    single pad id at the end of a text is assumed to be deliberate. Where a model is at hand, padwise also changes the
    pads and sees whether real tokens' results move, which finds a model that ignores its mask.
    """
    _require_plain_mask(subject)
    batch, examined = subject.batch, subject.examined
    is_harmless = batch.mask is None and subject.spec.architecture.kind == "decoder"
    found = batch.attended_pads & batch.left_pads if is_harmless else batch.attended_pads
    if found.any() and (examined.execution.has_known_class or batch.mask is not None):
        how = "there is no attention_mask" if batch.mask is None else "the attention_mask is 1 there"
        yield Problem(
            f"The model attends to pads: {how}.",
            "Build the mask from each sequence's length, as padwise.Collator does.",
            Places(found, "input_ids" if batch.mask is None else "attention_mask"),
        )
    elif (moved := examined.dependence.of_tokens.get(Leak.PADS)) is not None:
        yield Problem(
            "A real token's result changes with the embeddings of its row's pads, so it depends on its padding.",
            "Mask the pads in each layer that mixes tokens, and give an RNN pack_padded_sequence. See that the mask "
            "has the sense that the layer expects.",
            Places(moved, "input_ids"),
        )


@rule("real-token-masked", Stage.BATCH, "error", "note", explains=ECHOES_OF_A_MISREAD_ROW)
def real_token_masked(subject: Subject) -> Iterator[Problem]:
    """The attention mask hides a token that is not a pad.

    A mask that is built from ids does this: `ids != 0` hides RoBERTa's BOS and GPT-2's "!", and `ids != pad` hides each
    turn end where the pad is EOS. If both the mask and the label hide a text's last EOS, padwise cannot tell it from a
    pad. In a causal model's training, a hidden last token leaves the loss as it is, and is only a note.
    """
    _require_plain_mask(subject)
    batch = subject.batch
    if (found := ~batch.attended & ~batch.masked_pads).any():
        is_harmless = batch.task == "causal" and batch.labels is not None and not (found & ~batch.lasts).any()
        is_by_id = not among(batch.ids[batch.attended], frozenset(batch.ids[found].tolist())).any()
        yield Problem(
            "The mask hides a sequence's last token. No prediction is made from that, so the loss is the same."
            if is_harmless
            else "The mask hides real tokens.",
            "Build the mask from lengths and not from ids, as padwise.Collator does."
            if is_by_id
            else "Build the mask from the final ids, after each token has been added, and pad both on the same side.",
            Places(found, "attention_mask"),
            "note" if is_harmless else None,
        )
    mask = batch.others.get("decoder_attention_mask")
    if batch.task != "seq2seq" or batch.labels is None or mask is None or mask.shape != batch.labels.shape:
        return
    if (found := (mask == 0) & (batch.labels != IGNORE_INDEX) & ~among(batch.labels, batch.roles.pads)).any():
        yield Problem(
            "The decoder's mask hides real tokens.",
            "Leave decoder_attention_mask out. Answers that are padded on the right need none.",
            Places(found, "decoder_attention_mask"),
        )


@rule("over-length", Stage.BATCH, "warning", "error", needs=Needs.COLLATED_BATCH)
def over_length(subject: Subject) -> Iterator[Problem]:
    """A sequence is longer than the model's context.

    With absolute positions the run will crash, on a GPU with a device-side assert that names no cause.
    """
    batch, architecture, context = subject.batch, subject.spec.architecture, subject.spec.context_length
    if not context or architecture.kind == "encoder-decoder":
        return
    found = np.zeros_like(batch.pads)
    for row, columns in batch.sequences:
        found[row, columns[context:]] = True
    if found.any():
        yield Problem(
            f"A sequence is longer than the model's context of {context:,} tokens.",
            f"Cut or split the texts to {context:,} tokens, unless you are extending the context.",
            Places(found, "input_ids"),
            "error" if architecture.has_absolute_positions else "warning",
        )


@rule("right-pad-generation", Stage.BATCH, "error", needs=Needs.COLLATED_BATCH)
def right_pad_generation(subject: Subject) -> Iterator[Problem]:
    """A decoder's prompts are padded on the right.

    `generate` continues from the last column, which for each shorter prompt is a pad.
    """
    pads = subject.batch.pads
    if subject.task == "generate" and subject.spec.architecture.kind == "decoder" and pads[:, -1].any():
        yield Problem(
            "generate() will continue a prompt from a pad.",
            'Pad on the left, as padwise.Collator(model, task="generate") does.',
            Places(pads & ~subject.batch.left_pads & pads[:, -1:], "input_ids"),
        )


@rule("left-pad-needs-positions", Stage.BATCH, "error", needs=Needs.COLLATED_BATCH)
def left_pad_needs_positions(subject: Subject) -> Iterator[Problem]:
    """Rows are padded on the left, and their first real tokens do not get the model's first position.

    This matters only with absolute positions. `generate` computes positions from the mask. A forward pass computes them
    from the mask only after `padwise.unpad`.
    """
    batch, architecture, offset = subject.batch, subject.spec.architecture, subject.spec.position_offset
    is_generating = architecture.kind == "decoder" and subject.task == "generate" and architecture.takes_positions
    found = batch.firsts & batch.left_pads[:, :1]
    if found.any():
        _require_known_positions(subject)
    if batch.positions is not None:
        found &= (batch.positions != offset) & architecture.has_absolute_positions
    elif is_generating or subject.examined.execution.is_unpadded or not architecture.counts_columns:
        return
    if found.any():
        yield Problem(
            "Left padding shifts a row's positions, which changes the results.",
            f"Pad on the right, or pass position_ids that start at {offset} on each first real token."
            if architecture.takes_positions
            else "Pad on the right.",
            Places(found, "input_ids"),
        )


@rule("positions-jump", Stage.BATCH, "error", "warning")
def positions_jump(subject: Subject) -> Iterator[Problem]:
    """A sequence's `position_ids` do not rise by one from each token to the next.

    The model takes the tokens to be further apart than they are, and where no mask is passed, transformers starts a new
    sequence at each jump. With absolute positions, it is a warning if they do not start at the model's first position.
    """
    batch = subject.batch
    if (positions := batch.positions) is None:
        return
    real, found = ~batch.pads, np.zeros_like(batch.pads)
    found[real] = np.diff(positions[real], prepend=0) != 1
    remedy = "Leave position_ids out, or build them with padwise.Collator."
    if (found := found & ~batch.firsts).any():
        yield Problem("The positions jump inside a sequence.", remedy, Places(found, "position_ids"))
        return
    _require_known_positions(subject)
    offset = subject.spec.position_offset
    is_alone = (batch.firsts.sum(1, keepdims=True) == 1) & ~batch.left_pads[:, :1]  # or another rule speaks
    found = batch.firsts & is_alone & (positions != offset)
    if subject.spec.architecture.has_absolute_positions and found.any():
        message = f"A sequence's positions do not start at {offset}, as this model's do."
        yield Problem(message, remedy, Places(found, "position_ids"), "warning")


@rule("packing-leaks", Stage.BATCH, "error", "warning", "note", explains=ECHOES_OF_A_MISREAD_ROW)
def packing_leaks(subject: Subject) -> Iterator[Problem]:
    """Sequences share a row, and the model will not give each the result that it gets alone.

    The sequences stay apart after `padwise.unpad`, and under flash-attention with no mask. Otherwise transformers
    separates them only in some models, and only with positions that restart, no attention mask and no cache. Pass the
    loaded model, as its name does not say which attention it runs. Where padwise can run the model, it changes a row's
    first sequence and sees whether the others move, and that measurement decides.

    A row counts as packed if its positions restart, or if `cu_seq_lens_q`, `seq_idx` or a mask such as [1, 1, 2, 2]
    says that it holds several sequences. Without these signs, padwise finds joined chats or documents by their special
    tokens. Joining documents is common practice, so it is only a warning, and a note for windows that are cut from a
    stream of them.
    """
    _require_plain_mask(subject)
    yield from _marked_boundaries(subject)
    remedy = "Pack with `padwise pack` or padwise.Collator, which keep the boundaries."
    if not subject.spec.architecture.may_pack:
        remedy = _DO_NOT_PACK
    chats = "Chats are joined in one row with nothing to part them, so each sees those before it."
    documents = "Texts are joined in one row with nothing to part them, so each sees those before it."
    wordings = {
        Cause.JOINED_CHATS: Wording("error", chats, remedy),
        Cause.JOINED_DOCUMENTS: Wording("warning", documents, remedy),
        Cause.WINDOW_OF_DOCUMENTS: Wording(
            "note",
            "The rows are windows on a stream of documents, so a document may see the end of the one before it.",
            "Nothing, unless they should stay apart.",
        ),
    }
    yield from problems(subject, wordings)


def _require_known_positions(subject: Subject) -> None:
    if subject.spec.architecture.position_offset is None:
        raise Skip("it is unknown how the model counts positions")


def _marked_boundaries(subject: Subject) -> Iterator[Problem]:
    batch, offset = subject.batch, subject.spec.position_offset
    joined = batch.firsts & (batch.firsts.cumsum(1) > 1)
    if not joined.any():
        return
    needs_first_position = offset or subject.spec.architecture.has_absolute_positions
    examined = subject.examined
    is_foreseen = examined.execution.has_known_class and batch.is_for_transformers
    cause = _leak(subject) if is_foreseen and Leak.OTHER_SEQUENCES not in examined.ruled_out else None
    if not cause and Leak.OTHER_SEQUENCES in examined.dependence.of_tokens:
        cause = "one's results change when only another's tokens are changed"
    if cause:
        yield Problem(
            f"Packed sequences will see each other: {cause}.",
            "Call padwise.unpad(model), and check the batch against that loaded model."
            if subject.spec.architecture.may_pack and is_foreseen
            else _DO_NOT_PACK
            if is_foreseen
            else "Mask the attention between a row's sequences, and restart any state at each.",
            Places(joined, "input_ids"),
        )
    elif (
        batch.positions is not None
        and needs_first_position
        and (found := batch.firsts & (batch.positions != offset)).any()
    ):
        yield Problem(
            f"Packed sequences start at position {batch.positions[found][0]}, and this model's start at {offset}.",
            "Build the positions with padwise.Collator.",
            Places(found, "position_ids"),
        )


def _leak(subject: Subject) -> str | None:
    batch, execution, architecture = subject.batch, subject.examined.execution, subject.spec.architecture
    if batch.is_from_file:
        return None
    if batch.task == "classify":
        return "a classifier pools each row as one"
    if execution.is_unpadded and not batch.has_own_mask:
        return None
    if batch.has_own_mask:
        parted = sequence_starts(batch.attended, None, None, batch.numberings[:1])
        return "its attention_mask does not part them" if (batch.firsts & batch.starts & ~parted).any() else None
    if batch.mask is not None:
        return "with an attention_mask, transformers ignores their boundaries"
    if batch.positions is None:
        return "there are no position_ids that restart"
    if "flash" in execution.attention:
        return None
    if not architecture.separates_by_position or not execution.reads_packed_positions:
        return "this model does not separate them by their positions"
    uses_cache = getattr(subject.checkpoint.config, "use_cache", True) if batch.use_cache is None else batch.use_cache
    if architecture.kind == "decoder" and uses_cache and not execution.is_checkpointing:
        return "without use_cache=False, the model makes a cache and ignores their boundaries"
    return None
