"""Rules on whether a trainer's settings suit its model and its data."""

from collections.abc import Iterator, Sequence

import numpy as np

from padwise.audit.finding import Location
from padwise.audit.measure.training import FrozenRows
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Subject
from padwise.batch_keys import IGNORE_INDEX
from padwise.checkpoint.lora_setting import lora_setting
from padwise.checkpoint.settings import config_setting
from padwise.checkpoint.stops import configured_stop_ids
from padwise.checkpoint.weights.tensors import Table
from padwise.checkpoint.weights.untrained import untrained_rows
from padwise.wording import count, listed, share

_MANY_CUT = 0.1


def _in_dataset(rows: Sequence[int]) -> list[Location]:
    return [Location(None, None, row + 1, None, f"train_dataset[{row}]") for row in rows]


def _ids_in_batches(subject: Subject) -> set[int]:
    return {each for batch in subject.training.batches for each in np.unique(batch.ids[~batch.pads]).tolist()}


@rule("over-length", Stage.TRAINING, "warning", "note")
def over_length(subject: Subject) -> Iterator[Problem]:
    """The trainer's length limit cuts or drops rows, or lets them pass the model's context.

    A cut row loses its ending. This is a warning if more than a tenth of the rows are cut, or if a row loses its whole
    answer. Otherwise it is a note. padwise looks at evenly spaced rows. If the trainer has no `max_length`,
    rows count as cut when several have the greatest length and no ending, while shorter rows do end, unless they
    are windows on a stream.
    """
    settings, ends = subject.training.settings, subject.training.batches[0].roles.ends
    longest = max((length for _, length, _, _ in settings.sequences), default=0)
    limit, remedy = settings.max_length or longest, "Raise max_length, or split or drop these rows yourself."
    if settings.dropped:
        total = settings.rows + settings.dropped
        message = (
            f"The trainer dropped {settings.dropped:,} of {count(total, 'row')} that do not fit in {limit:,} tokens."
        )
        yield Problem(message, remedy, [Location(None, "max_length")])
    context = subject.spec.context_length
    if context and min(limit, longest) > context and subject.spec.architecture.kind != "encoder-decoder":
        message = f"Rows of {min(limit, longest):,} tokens pass the model's context of {context:,}."
        yield Problem(message, f"Use a length of at most {context:,}, unless you are extending the context.")
    if subject.spec.architecture.kind != "decoder" or not subject.spec.architecture.generates:
        return
    cut = [
        (row, has_answer)
        for row, length, has_answer, tail in settings.sequences
        if length > limit or (length == limit and ends.isdisjoint(tail))
    ]
    has_whole_rows = any(not ends.isdisjoint(tail) for _, length, _, tail in settings.sequences if length < limit)
    if cut and (settings.max_length or (len(cut) > 1 and has_whole_rows and not subject.training.are_windows)):
        rows, lost = list(dict(cut)), len({row for row, has_answer in cut if not has_answer})
        seen = len({row for row, *_ in settings.sequences})
        yield Problem(
            f"The cut at {limit:,} tokens takes the ending from {share(len(rows), seen)} of {count(seen, 'row')}"
            + (f", and the whole answer from {lost:,}" if lost else "")
            + ". Cut rows teach the model not to stop.",
            remedy,
            _in_dataset(rows),
            "warning" if lost or len(cut) > _MANY_CUT * len(settings.sequences) else "note",
        )


@rule("chosen-equals-rejected", Stage.TRAINING, "warning")
def chosen_equals_rejected(subject: Subject) -> Iterator[Problem]:
    """The two sides of a preference pair have the same tokens, once the trainer has tokenized and cut them.

    Such a pair has no gradient. Either the template or the cut has removed the part in which the sides differ. In a
    loop of your own, a dry run finds such a pair by its gradients, which cancel.
    """
    if rows := subject.training.settings.same_sides:
        yield Problem(
            f"Chosen and rejected are the same tokens in {count(len(rows), 'row')}. They teach nothing.",
            "Raise max_length, or remove these rows. `padwise check MODEL DATA` shows why they are the same.",
            _in_dataset(rows),
        )
    elif opposed := subject.training.opposed_rows:
        yield Problem(
            f"The loss pulls identical ids in opposite directions, in {count(len(opposed), 'pair')} of rows. They "
            "teach nothing. That happens to a chosen and a rejected answer when truncation has cut both off.",
            "Raise the length limit, cut the prompt in place of the answers, or remove these pairs.",
            [Location(None, "input_ids", row + 1, None, f"input_ids[{row}] of batch {at + 1}") for at, row in opposed],
        )


@rule("packing-leaks", Stage.TRAINING, "error")
def packing_leaks(subject: Subject) -> Iterator[Problem]:
    """The data set's rows are packed, and their boundaries do not reach the model.

    Most collators ignore `seq_lengths` and `seq_idx`, and Trainer removes columns that the model does not name.
    """
    batch = subject.training.batches[0]
    mask, seq_idx = batch.numberings
    is_in_mask = batch.has_own_mask or (mask is not None and mask.max() > 1)
    is_given = is_in_mask or any(each is not None for each in (batch.positions, batch.cu_seqlens, seq_idx))
    if subject.training.settings.is_packed and not is_given:
        yield Problem(
            "The data set's rows are packed, and the collator dropped their boundaries, so each sequence would see "
            "those before it in its row.",
            "Give SFTTrainer padding_free=True, or batch with padwise.Collator.",
        )


@rule("adapter-freezes-token", Stage.TRAINING, "warning")
def adapter_freezes_token(subject: Subject) -> Iterator[Problem]:
    """The data uses a token that the model never learned, and the adapter leaves its embedding row frozen.

    LoRA leaves the embeddings and the head as they are. A token counts as never learned if the model's own files lack
    it, or if its row looks untrained by the tests of `untrained-token`.
    """
    if subject.training.is_adapter and (found := _frozen_tokens(subject)):
        yield Problem(found[1], f"Train with LoraConfig(..., {lora_setting(subject.checkpoint, found[0])}).")


@rule("frozen-token", Stage.TRAINING, "warning")
def frozen_token(subject: Subject) -> Iterator[Problem]:
    """The data uses a token that the model never learned, and its embedding row gets no gradient.

    A row stays as it is if it is the embedding's `padding_idx`, if the embeddings are frozen, or if the optimizer was
    made before they were resized. With an adapter, the rule is `adapter-freezes-token`.
    """
    if not subject.training.is_adapter and (found := _frozen_tokens(subject)):
        if found[0] == [subject.spec.architecture.config_pad_id]:
            remedy = "That row is the embedding's padding_idx. Give config.pad_token_id another token before loading."
        else:
            remedy = "Unfreeze these rows, and make the optimizer after resizing the embeddings."
        yield Problem(found[1], remedy)


def _frozen_tokens(subject: Subject) -> tuple[list[int], str] | None:
    """Find the tokens that need to learn and cannot, with a message on them."""
    training, checkpoint = subject.training, subject.checkpoint
    read = _ids_in_batches(subject) | set(training.settings.token_ids)
    labelled = [batch.labels[batch.labels != IGNORE_INDEX] for batch in training.trained if batch.labels is not None]
    written = {each for labels in labelled for each in np.unique(labels).tolist()}
    unread = training.batches[0].roles.media | training.batches[0].only_pads
    needed = {
        name: _never_learned(subject, frozen, (read if name == "input" else written) - unread)
        for name, frozen in training.frozen.items()
    }
    if not (ids := sorted({each for found in needed.values() for each in found})):
        return None
    tables = {"input": "the embeddings", "output": "the output head"}
    return ids, (
        f"The data uses {listed(f'{checkpoint.text_of(each)} ({each})' for each in ids)}, which the model never "
        f"learned, and {'their rows get' if ids[1:] else 'its row gets'} no gradient in "
        f"{listed(tables[name] for name, found in needed.items() if found)}."
    )


def _never_learned(subject: Subject, frozen: FrozenRows, used: set[int]) -> set[int]:
    typical = len(frozen.rows) - len(frozen.ids)
    asked = {typical + index: token_id for index, token_id in enumerate(frozen.ids) if token_id in used}
    std = config_setting(subject.checkpoint, "initializer_range")
    table = Table("sample", frozen.rows.shape, frozen.rows.__getitem__)
    found = {asked[index] for index in untrained_rows(table, asked, typical, std and std.value)}
    if asked and (origin := subject.training.origin) and origin.backend is not None:
        found |= {each for each in asked.values() if origin.text_of(each) is None}
    return found


@rule("turn-end-not-stop", Stage.TRAINING, "warning", is_mendable_later=True)
def turn_end_not_stop(subject: Subject) -> Iterator[Problem]:
    """An adapter is trained to end with a token that its base does not stop on.

    The model in memory may stop there. But an adapter is saved with no generation config, so it runs with its base's
    stop ids.
    """
    training = subject.training
    endings = set()
    for batch in training.trained if training.is_adapter else ():
        if batch.task != "causal" or batch.labels is None:
            continue
        for row, columns in batch.sequences:
            last = [each for each in batch.labels[row, columns[-3:]].tolist() if each in subject.spec.stop_ids]
            endings |= {tuple(last)} if last else set()
    stops = configured_stop_ids(training.origin) if endings and training.origin else None
    if stops is not None and (ids := sorted(each[0] for each in endings if set(each).isdisjoint(stops))):
        yield Problem(
            f"The adapter learns to end with {listed(map(subject.checkpoint.text_of, ids))}, and its base stops on "
            f"{listed(stops) or 'no id'}. An adapter is saved without stop ids, so the model will run on when loaded.",
            f"Pass eos_token_id={[*stops, *ids]} when you generate, or merge the adapter and save the whole model.",
        )


@rule("labels-overwritten", Stage.TRAINING, "warning", "error")
def labels_overwritten(subject: Subject) -> Iterator[Problem]:
    """The data set's labels or the trainer's settings mask the prompts, and the batches train them.

    `DataCollatorForLanguageModeling` makes its own labels from the ids, and discards the row's labels. It is an error
    if `assistant_only_loss` or `completion_only_loss` is on, and its mask was lost on the way, as in packing.
    """
    starts = [
        batch.labels[row, columns[1:3]]
        for batch in subject.training.trained
        if batch.task == "causal" and batch.labels is not None
        for row, columns in batch.sequences
    ]
    masked_by = subject.training.settings.masked_by
    if not masked_by or not starts or not all((each != IGNORE_INDEX).any() for each in starts):
        return
    if masked_by != "labels":
        yield Problem(
            f"{masked_by} is on, and the batches train every token, the prompts too.",
            "See that the trainer builds the labels itself, and that no later step or collator replaces them.",
            [Location(None, masked_by)],
            "error",
        )
    else:
        yield Problem(
            "The data set's labels mask the prompts, and the collator has replaced them with labels for every token.",
            "Batch with DataCollatorForSeq2Seq or padwise.Collator, which keep a row's labels.",
        )


@rule("nothing-learned", Stage.TRAINING, "error", "warning", "note")
def nothing_learned(subject: Subject) -> Iterator[Problem]:
    """The loss had no gradient in any batch that was run.

    It is an error if every sampled token is masked, as when all samples reach the length limit and cut ones are left
    out. Otherwise it is a warning: equal rewards or a margin that is met give no gradient either, and may change.
    After a single batch it is a note.
    """
    batches = subject.training.trained
    if not batches or any(batch.observed.has_gradient for batch in batches):
        return
    wholes = [batch.whole for batch in batches if batch.whole and batch.whole.labels is not None]
    if wholes and not any((each.attended & (each.labels != IGNORE_INDEX)).any() for each in wholes):
        yield Problem(
            "Every sample is masked, so the loss has no gradient and nothing is learned.",
            "Let the samples end: raise their length limit, and check the stop ids. Or train on cut samples too.",
        )
    elif wholes or all(batch.labels is None or (batch.labels != IGNORE_INDEX).any() for batch in batches):
        yield Problem(
            "The loss had no gradient in any batch, so nothing was learned from them.",
            "See that the loss depends on the model, and that a group's rewards differ.",
            severity="warning" if batches[1:] else "note",
        )


@rule("wrong-tokenizer", Stage.TRAINING, "error", "warning")
def wrong_tokenizer(subject: Subject) -> Iterator[Problem]:
    """The batches were not made by the tokenizer that the model was trained with.

    While its ids are in range, nothing fails. Each token gets another token's embedding, and the model reads
    noise. If the number of embedding rows was changed, padwise assumes that the new vocabulary is deliberate. A
    model that was built from a config passes. It is a warning if padwise cannot tell where the weights came from.
    """
    own, checkpoint = subject.training.origin, subject.checkpoint
    is_loaded = subject.training.has_weights_of_origin
    if own is None or own.backend is None or checkpoint.backend is None or is_loaded is False:
        return
    sizes = [config_setting(each, "vocab_size") for each in (own, checkpoint)]
    used = _ids_in_batches(subject)
    texts = {each: (checkpoint.text_of(each), own.text_of(each)) for each in sorted(used) if each >= 0}
    differing = [each for each, (given, known) in texts.items() if given and known and given != known]
    if len({size and size.value for size in sizes}) == 1 and 2 * len(differing) > len(texts):
        given, known = texts[token_id := differing[len(differing) // 2]]
        yield Problem(
            f"The tokenizer is not the model's: {len(differing):,} of the {len(texts):,} ids in the batches stand for "
            f"other tokens in its own. {token_id} is {given!r} here, and {known!r} to the model.",
            f"Load the tokenizer from {subject.training.origin_name}, unless the embeddings are trained anew.",
            severity=None if is_loaded else "warning",
        )
