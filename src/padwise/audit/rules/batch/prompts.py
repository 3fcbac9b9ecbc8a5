"""Rules on a batch that a model is to go on from, and on the settings with which `generate` does that."""

from collections.abc import Iterator

import numpy as np

from padwise.audit.measure.batch.parsed_batch import among
from padwise.audit.measure.batch.places import Places, shown_token
from padwise.audit.measure.reference.difference import Cause
from padwise.audit.rules.batch.differences import Wording, problems
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Subject
from padwise.checkpoint.stops import tokenizer_eos, unstopped_endings
from padwise.wording import count, listed


def _at_prompt_ends(subject: Subject) -> Places:
    return Places(subject.batch.lasts, "input_ids")


@rule("prompt-not-ready", Stage.BATCH, "error", "warning")
def prompt_not_ready(subject: Subject) -> Iterator[Problem]:
    """A prompt does not end where the model's answer starts.

    A chat needs the generation prompt, which opens the assistant's turn. Without it, or after an EOS, the model writes
    another turn or another document. The same holds for a reranker or a judge whose score is the next token's logit.
    """
    wordings = {
        Cause.NO_GENERATION_PROMPT: Wording(
            "error",
            "A prompt ends with a closed turn. It lacks the generation prompt, which opens the model's reply.",
            "Render prompts with add_generation_prompt=True, and add no EOS to them.",
        ),
        Cause.CUT_PROMPT: Wording(
            "error",
            "A prompt stops short of the generation prompt, as when a length limit has cut the template's suffix off. "
            "The model goes on with the text before that.",
            "Shorten the messages before they are rendered, or put the template's ending back after the cut.",
        ),
        Cause.ENDED_PROMPT: Wording(
            "error",
            "A prompt ends with {0}, so the model starts a new text, and does not go on with this one.",
            "Tokenize prompts with add_eos_token=False, or take their last token off.",
        ),
        Cause.PROMPT_ENDS_IN_SPACE: Wording(
            "warning",
            "A prompt's last token is a lone space. The tokenizer joins a space to the next word, so the model has "
            "hardly seen a word follow one.",
            "Take the space off the prompt.",
        ),
    }
    yield from problems(subject, wordings)


@rule("wrong-stop-ids", Stage.BATCH, "error", "warning")
def wrong_stop_ids(subject: Subject) -> Iterator[Problem]:
    """A call of `generate` cannot stop where the model ends its answer, or stops at an ordinary word.

    The keyword `eos_token_id` replaces all of the model's stop ids, so `tokenizer.eos_token_id` may leave the turn end
    out. With `stop_strings` or stopping criteria of your own, padwise assumes that those end the answer.
    """
    if (settings := subject.batch.observed.generation) is None:
        return
    checkpoint, roles = subject.checkpoint, subject.batch.roles
    stops = tuple(each for each in settings.stop_ids if each is not None)
    if not subject.spec.architecture.is_causal_lm or not subject.examined.holds_chats:
        wanted = [] if roles.ends.intersection(stops) else list(tokenizer_eos(checkpoint))
    else:
        endings = (checkpoint.id_of(ending.last) for ending in unstopped_endings(checkpoint, stops))
        wanted = [each for each in endings if each is not None]
    if wanted and not settings.stop_strings and not settings.has_own_criteria:
        is_own_choice = any(each not in roles.special | roles.unknown for each in stops)  # such as a newline
        yield Problem(
            f"The model ends its answer with {listed(f'{checkpoint.text_of(each)} ({each})' for each in wanted)}, and "
            f"generate() stops on {listed(stops) or 'no id'}. It will run on past that ending.",
            f"Pass eos_token_id={[*stops, *wanted]}.",
            _at_prompt_ends(subject),
            "warning" if is_own_choice else None,
        )
    elif (ends := roles.ends.intersection(stops)) and ends <= set(settings.banned_ids):
        yield Problem(
            f"generate() is forbidden to write {listed(sorted(ends))}, with which the model ends its answer.",
            "Take that id out of suppress_tokens and bad_words_ids.",
            _at_prompt_ends(subject),
        )
    if words := [
        each for each in stops if each not in roles.special and (checkpoint.text_of(each) or "").strip("Ġ▁").isalnum()
    ]:
        yield Problem(
            f"generate() stops on the ordinary token {shown_token(checkpoint, words[0])} ({words[0]}), wherever it "
            "comes.",
            "Stop on the ids of this tokenizer's special tokens. For a text, pass stop_strings.",
            _at_prompt_ends(subject),
            "warning",
        )


@rule("generation-depends-on-pads", Stage.BATCH, "warning", "error")
def generation_depends_on_pads(subject: Subject) -> Iterator[Problem]:
    """A setting of `generate`, or the way that its output is cut, makes an answer depend on the batch.

    - `max_length` counts the pads, so a short prompt gets only as much room as the longest.
    - `repetition_penalty` counts the pads too. If the pad is a stop id, a padded row is less likely to stop.
    - An answer that has ended is filled up with `pad_token_id`. Decoding keeps that if it is an ordinary token.
    - Each answer starts after the padded width, and not after its own prompt's length.
    """
    batch = subject.batch
    if (settings := batch.observed.generation) is None or len(batch.ids) < 2:
        return
    is_decoder, pads = subject.spec.architecture.is_causal_lm, Places(batch.pads, "input_ids")
    if is_decoder and batch.pads.any() and settings.max_new_tokens is None and not settings.has_default_length:
        room = max((settings.max_length or 0) - batch.ids.shape[1], 0)
        if room < batch.ids.shape[1]:
            message = "max_length counts the pads, so a short prompt has less room for its answer than it has alone."
            yield Problem(message, "Pass max_new_tokens in its place.", pads)
    stops = frozenset(each for each in settings.stop_ids if each is not None)
    is_stop = among(batch.ids, stops)
    only_as_pads = np.zeros_like(is_stop)
    for each in stops:
        only_as_pads |= (batch.ids == each) & batch.pads & ~((batch.ids == each) & ~batch.pads).any(1, keepdims=True)
    if is_decoder and (settings.repetition_penalty or 1) != 1 and only_as_pads.any():
        yield Problem(
            "repetition_penalty counts the pads, which are a stop id, so a padded row is less likely to stop.",
            "Pad with a token that is no stop id, or generate with padwise.Generator.",
            Places(only_as_pads, "input_ids"),
        )
    fillers = batch.roles.special | batch.roles.unknown | stops
    if (pad := settings.pad_id) is not None and pad not in fillers and subject.checkpoint.backend is not None:
        yield Problem(
            f"generate() fills up the answers that have ended with the ordinary token "
            f"{shown_token(subject.checkpoint, pad)} ({pad}), which decoding keeps.",
            "Pass the tokenizer's pad or EOS as pad_token_id.",
            _at_prompt_ends(subject),
        )
    if rows := list(batch.observed.cut_early):
        yield Problem(
            "The script cuts an answer from the output at its prompt's unpadded length, so the answer starts with the "
            "end of its prompt.",
            "Cut every row at input_ids.shape[1].",
            Places(batch.lasts & np.isin(np.arange(len(batch.ids)), rows)[:, None], "input_ids"),
            "error",
        )


@rule("decoding-step-differs", Stage.BATCH, "error")
def decoding_step_differs(subject: Subject) -> Iterator[Problem]:
    """The second step of decoding does not carry on from the first: it loses the mask, or its positions jump.

    The first new token is right, and a padded row goes wrong after it. The cause is a loop that is written by hand, or
    a patch of `generate`, that passes the cache on without the mask or the positions.
    """
    batch = subject.batch
    if len(batch.observed.steps) < 2:
        return
    first, second = batch.observed.steps
    remedy = "At each step, pass the prompts' mask with a 1 for each new token."
    if second.is_mask_short:
        message = "After the first step of decoding, the attention mask is shorter than the cache and the new token."
        yield Problem(message, remedy, _at_prompt_ends(subject))
    elif second.sees is not None and (found := np.array(second.sees) & ~batch.attended).any():
        message = "After the first step of decoding, the attention mask no longer hides the pads, so they are read."
        yield Problem(message, remedy, Places(found, "attention_mask"))
    architecture, width = subject.spec.architecture, batch.ids.shape[1]
    # Given no positions, a model counts the columns, unless it works its positions out from the mask.
    is_known = architecture.counts_columns or not architecture.has_absolute_positions
    is_known = (is_known or None not in (first.positions, second.positions)) and architecture.takes_positions
    if is_known and not first.has_other_positions and not second.has_other_positions:
        steps = np.array(second.positions or width) - np.array(first.positions or width - 1)
        if (found := batch.lasts & np.reshape(steps != 1, (-1, 1)) & ~batch.pads[:, -1:]).any():
            yield Problem(
                "The first new token's position does not follow that of its prompt's last token.",
                "At each step, pass position_ids that count each row's real tokens.",
                Places(found, "input_ids"),
            )


@rule("stale-cache", Stage.BATCH, "error")
def stale_cache(subject: Subject) -> Iterator[Problem]:
    """`generate` is given a cache that was filled from another prompt.

    It takes the cache for the start of the new prompt, and so never reads that start. The same happens in a chat whose
    template rewrites earlier turns.
    """
    if subject.batch.observed.has_foreign_cache:
        yield Problem(
            "The cache holds the tokens of an earlier prompt, and this prompt does not start with those.",
            "Make a new cache for each conversation, or crop it to the start that the two share.",
            _at_prompt_ends(subject),
        )


@rule("answer-has-no-room", Stage.BATCH, "warning", "error")
def answer_has_no_room(subject: Subject) -> Iterator[Problem]:
    """`generate` was given no length, or one that runs past the model's positions, or its answers are cut off.

    With no `max_new_tokens` and no `max_length`, it stops after 20 tokens. A model with absolute positions crashes
    when an answer reaches the end of its context. It is an error if the script cuts an encoder-decoder's output as it
    would a decoder's.
    """
    if (settings := subject.batch.observed.generation) is None:
        return
    architecture, context = subject.spec.architecture, subject.spec.context_length or 0
    has_table = architecture.is_causal_lm and architecture.has_absolute_positions
    if subject.batch.observed.loses_start:
        message = "The script cuts the input's length off each answer, and an encoder-decoder's output holds no input."
        yield Problem(message, "Decode the whole output.", _at_prompt_ends(subject), "error")
    if settings.has_default_length:
        message = "generate() was given no length, so it cuts each answer off at its default of 20 tokens."
        yield Problem(message, "Pass max_new_tokens.", _at_prompt_ends(subject))
    elif has_table and (settings.max_length or 0) > context + 1 > subject.batch.ids.shape[1]:
        yield Problem(
            f"A prompt and its answer may pass the model's {count(context, 'position')}, and the run will then crash.",
            "Shorten the prompts, or lower max_new_tokens.",
            _at_prompt_ends(subject),
        )
