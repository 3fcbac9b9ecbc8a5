"""Rules that hold a run's batches against what they were made from, and against each other."""

from collections.abc import Iterator
from contextlib import suppress
from statistics import mean

import numpy as np

from padwise.audit.measure.batch.parsed_batch import ParsedBatch, among
from padwise.audit.measure.batch.places import shown_token
from padwise.audit.measure.evidence import excerpt
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Subject
from padwise.batch_keys import IGNORE_INDEX
from padwise.errors import ModelError
from padwise.wording import count

_CHARACTERS_IN_A_TOKEN = 2  # at the least, over many tokens
_MANY_TEXTS = 10
_PROMPT_ENDING = 3  # tokens
_FIRST, _LAST, _ALL = "the first token", "the last token", "all the tokens"


@rule("differs-from-row", Stage.TRAINING, "warning")
def differs_from_row(subject: Subject) -> Iterator[Problem]:
    """The ids in a trainer's data set are not what the chat template makes of the messages beside them.

    Something was lost, changed or added on the way to the template, such as the tools, a system message or a variable.
    The model will be served with what the template writes. A row that is only cut short passes.
    """
    if found := subject.training.sources.differing:
        yield Problem(
            f"The ids of {count(found.rows, 'row')} hold another text than the chat template makes of their messages.",
            "Pass all that the row holds to the template, or encode it with SafeTokenizer. If the change is meant, "
            "make it in the rows.",
            found,
            drawing=found.drawing,
        )


@rule("prompt-merges-with-answer", Stage.TRAINING, "warning", "error")
def prompt_merges_with_answer(subject: Subject) -> Iterator[Problem]:
    """A prompt's last token merges with its answer's first, so the prompt's ids are no prefix of the whole text's.

    Usually the prompt ends with a space, which the tokenizer joins to the next word. The model is then trained after
    other ids than those that it is prompted with. If the loss starts at the prompt's own length, the answer's first
    token is never trained, and that is an error.
    """
    if merged := subject.training.sources.merged_prompts:
        first, checkpoint = max(merged, key=lambda each: each.is_answer_cut), subject.checkpoint
        ends_in_space = first.prompt[-1].isspace()
        yield Problem(
            f"A prompt's ids are not a prefix of the ids with its answer, in {count(len(merged), 'text')}. "
            f"{excerpt(first.prompt, len(first.prompt))!r} ends with {shown_token(checkpoint, first.alone)}, which "
            f"merges into {shown_token(checkpoint, first.joined)}. "
            + (
                "That token, the answer's first, is not trained."
                if first.is_answer_cut
                else "The model is trained after other ids than it will be prompted with."
            ),
            "Move the white space from the end of the prompt to the start of the answer."
            if ends_in_space
            else "End the prompt where a token ends, or start the answer with a space.",
            severity="error" if first.is_answer_cut else None,
        )


@rule("documents-not-parted", Stage.TRAINING, "warning", "note")
def documents_not_parted(subject: Subject) -> Iterator[Problem]:
    """Many texts are tokenized, joined and cut into windows, and no EOS stands between any two.

    The model learns to run from one document into the next, and never to stop. It is a note if the texts end with a
    line break, since they may be the lines of one document.
    """
    training, texts = subject.training, [each for each in subject.training.sources.texts if each.strip()]
    batches = [each for each in training.data_set or training.trained if each.task == "causal" and not each.is_sampled]
    if not training.are_windows or len(texts) < _MANY_TEXTS or not batches or not batches[0].roles.ends:
        return
    tokens, roles = sum(int((~batch.pads).sum()) for batch in batches), batches[0].roles
    is_parted = any((among(batch.ids, roles.special) & ~batch.pads)[:, 1:].any() for batch in batches)
    if not is_parted and tokens * _CHARACTERS_IN_A_TOKEN > _MANY_TEXTS * mean(map(len, texts)):
        yield Problem(
            f"The texts are joined with no EOS between them: {count(tokens, 'token')} of their windows hold none. The "
            "model learns to run on from one into the next.",
            "Append the tokenizer's EOS to each document before they are joined.",
            severity="note" if 2 * sum(each.endswith("\n") for each in texts) > len(texts) else None,
        )


@rule("prompts-unlike-training", Stage.TRAINING, "warning")
def prompts_unlike_training(subject: Subject) -> Iterator[Problem]:
    """A script trains its replies after one opening, and has `generate` go on from another.

    The prompts all end alike, and those last tokens stand in no sequence that is trained. A space or a newline too
    many is enough, and so is an empty reasoning block that only one side has.
    """
    training = subject.training
    trained = [
        each for each in (*training.trained, *training.data_set) if each.task == "causal" and not each.is_sampled
    ]
    prompts = {
        tuple(batch.ids[row, columns].tolist())
        for batch in training.batches
        if batch.observed.use == "generate" and subject.spec.architecture.is_causal_lm
        for row, columns in batch.sequences
    }
    endings = {prompt[-_PROMPT_ENDING:] for prompt in prompts}
    is_format = len(prompts) > 1 or any(not training.batches[0].roles.special.isdisjoint(each[1:]) for each in prompts)
    if not trained or len(endings) != 1 or not is_format or len(ending := endings.pop()) < _PROMPT_ENDING:
        return
    for batch in (each for each in trained if each.ids.shape[1] > _PROMPT_ENDING):
        is_ending = (np.lib.stride_tricks.sliding_window_view(batch.ids[:, :-1], _PROMPT_ENDING, 1) == ending).all(2)
        if (is_ending & (batch.labels is None or batch.labels[:, _PROMPT_ENDING:] != IGNORE_INDEX)).any():
            return
    yield Problem(
        f"Each prompt for generate() ends with {' '.join(shown_token(subject.checkpoint, each) for each in ending)}, "
        "and no trained reply follows those tokens.",
        "Build the prompts with the same template and the same variables as the training rows.",
    )


@rule("pooling-differs", Stage.TRAINING, "warning")
def pooling_differs(subject: Subject) -> Iterator[Problem]:
    """A script pools an embedding model's tokens otherwise than the model's sentence-transformers files say.

    The model was trained for one pooling, such as its first token or the mean. Any other gives vectors that look right
    and retrieve worse. A script that trains the model may choose another.
    """
    training, declared = subject.training, None
    with suppress(ModelError):
        declared = training.origin and training.origin.sentence_modules.pooling
    if not declared or len(declared.modes) != 1 or training.trained:
        return
    wanted = {"cls": _FIRST, "lasttoken": _LAST}.get(mode := declared.modes[0], _ALL)
    found = {_tokens_pooled(batch) for batch in training.batches if not batch.observed.has_logits} - {None}
    if found and wanted not in found:
        yield Problem(
            f"The script pools {min(map(str, found))} of each text, and {declared.config_file} declares {mode!r} "
            f"pooling, which takes {wanted}.",
            f"Pool {wanted}, or embed with sentence-transformers or padwise.Embedder.",
        )


def _tokens_pooled(batch: ParsedBatch) -> str | None:
    if (reads := batch.observed.reads) is None or (batch.firsts == batch.lasts).all():
        return None
    kinds = {_FIRST: batch.firsts, _LAST: batch.lasts}
    alone = (name for name, flags in kinds.items() if (reads == flags).all())
    return next(alone, _ALL if (reads & ~batch.pads).sum(1).max() > 1 else None)
