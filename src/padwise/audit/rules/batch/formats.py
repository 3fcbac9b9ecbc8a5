"""Rules on how a batch's sequences differ from what the template or the tokenizer would make of their text."""

from collections.abc import Iterator

from padwise.audit.measure.reference.difference import Cause
from padwise.audit.rules.batch.differences import Wording, problems
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Needs, Subject

_ENCODE = "Encode with SafeTokenizer, or let the tokenizer and its chat template write all special tokens."
_USE_TEMPLATE = "Give the rows as messages, so that the chat template formats them."
_MASK = "Take the labels from SafeTokenizer, which finds each reply by the template's own markers."


@rule("special-tokens-differ", Stage.BATCH, "warning", "error", "note")
def special_tokens_differ(subject: Subject) -> Iterator[Problem]:
    """A special token or a turn's header is missing, extra or misplaced.

    Each sequence is compared with the nearest sequence that the chat template can write. A sequence that is not a chat
    is compared with the tokenizer's frame, such as [CLS] text [SEP]. The model will be served in that form, so any
    other form teaches it something that it will not see again.
    """
    wordings = {
        Cause.MISSING: Wording("warning", "{0} is missing where {reference} writes it.", _ENCODE),
        Cause.EXTRA: Wording("warning", "{0} stands where {reference} does not write it.", _ENCODE),
        Cause.REPLACED: Wording("warning", "{0} stands where {reference} writes {1}.", _ENCODE),
        Cause.STRAY_TEXT: Wording("warning", "Text stands where {reference} writes none.", _ENCODE),
        Cause.FOREIGN_TOKEN: Wording(
            "warning",
            "The special token {0} stands inside a text, and {reference} never writes it.",
            "Encode with SafeTokenizer, under which text that spells a special token stays text.",
        ),
        Cause.ODD_PAIR: Wording("warning", "A few rows have one separator more or less than the others.", _ENCODE),
        Cause.WRONG_SEGMENT: Wording(
            "warning",
            "token_type_ids do not number the texts as the tokenizer does.",
            "Pass the two texts to the tokenizer as a pair, and keep its token_type_ids.",
            "token_type_ids",
        ),
        Cause.NO_SEGMENTS: Wording(
            "warning",
            "A row is a pair of texts, and there are no token_type_ids, so the model takes both for the first.",
            "Keep the tokenizer's token_type_ids, and pass them to the model.",
        ),
        Cause.SECOND_OPENING: Wording(
            "error",
            "The chat opens a second time before its first reply, with a system turn or BOS. It will not be served so.",
            "Apply the chat template once, to the whole chat. It opens each part that it is given as a new chat.",
        ),
        Cause.OPENS_AGAIN: Wording(
            "error",
            "The sequence opens again after a sample, with BOS or a second system prompt. It will not be served so.",
            "Tokenize what follows a sample with add_special_tokens=False, and do not render it as a chat of its own. "
            "rollout.add_messages(messages) appends it as the template would.",
        ),
        Cause.RESULTS_APART: Wording(
            "warning",
            "The results of parallel tool calls stand in turns of their own, and the chat template puts them in one.",
            "Give each result as a message with the role 'tool', and render them together.",
        ),
        Cause.EXTRA_EOS: Wording(
            "note",
            "EOS follows the chat's last turn end, and the template does not write it there.",
            "Leave it out, unless it is meant.",
        ),
        Cause.OTHER_DEFAULT_SYSTEM: Wording(
            "note",
            "The script writes the system prompt {0!r} into every chat by hand. The chat template has another default, "
            "which the model gets when a client sends none.",
            "Make that text the template's default. If every client will send it, give the template the messages.",
        ),
        Cause.NO_SYSTEM_TURN: Wording(
            "note",
            "A chat has no system turn, and the template writes one of its own into each chat that has none.",
            "Serve the model without that turn too, or let the template format the training data.",
        ),
    }
    yield from problems(subject, wordings)


@rule("white-space-differs", Stage.BATCH, "warning")
def white_space_differs(subject: Subject) -> Iterator[Problem]:
    """The white space between a chat's markers is not the template's.

    A format that is written by hand easily gains a space, an indent or a carriage return, or loses a newline. Each
    gives other tokens than the model gets when it is served. Extra white space beside a message's text counts only if
    every chat has the same, and not if the template was seen to render the chats.
    """
    message = "Between {0} and {1} stands {2}, and the chat template writes {3}."
    wordings = {
        Cause.WRONG_SPACE: Wording("warning", message, f"{_USE_TEMPLATE} Tokenize its text in one piece."),
        Cause.EXTRA_SPACE: Wording("warning", message, f"{_USE_TEMPLATE} If the messages hold that space, strip them."),
    }
    yield from problems(subject, wordings)


@rule("wrong-format", Stage.BATCH, "warning", "error", "note")
def wrong_format(subject: Subject) -> Iterator[Problem]:
    """The data is not in the format of the model's chat template.

    The template's markers were dropped or tokenized as ordinary text. Or the data uses another model's markers, or
    headings such as "### Response:". Every chat client will still use the template.
    """
    wordings = {
        Cause.MARKERS_AS_TEXT: Wording(
            "error",
            "{0} is tokenized as ordinary text, in pieces, and not as the special token.",
            "Tokenize with this model's tokenizer, after adding its special tokens, and without split_special_tokens.",
        ),
        Cause.MARKERS_DROPPED: Wording(
            "error",
            "A chat has the template's role names and none of its special tokens.",
            "Do not decode it with skip_special_tokens=True before it is tokenized again.",
        ),
        Cause.OTHER_FORMAT: Wording(
            "warning",
            "A chat is laid out with {0!r}, and the model's chat template has another format.",
            f"{_USE_TEMPLATE} To keep this format, save the model with a template that writes it.",
        ),
        Cause.PLAIN_PROMPT: Wording(
            "note", "A prompt and its answer are plain text, without the chat template.", _USE_TEMPLATE
        ),
        Cause.UNTEMPLATED_PROMPT: Wording(
            "warning"
            if subject.batch.observed.use == "generate" and not subject.batch.observed.is_beside_training
            else "note",
            "A chat model is given a prompt as plain text, without its chat template.",
            "Render the prompt with apply_chat_template(messages, add_generation_prompt=True).",
        ),
    }
    yield from problems(subject, wordings)


@rule("wrong-span-trained", Stage.BATCH, "warning", "error", "note", needs=Needs.TRAINED_BATCH)
def wrong_span_trained(subject: Subject) -> Iterator[Problem]:
    """The trained tokens are not the replies.

    You may train every reply, chosen replies or the whole chat, with or without the newline after a turn end. padwise
    compares each row with the nearest of these choices.
    """
    wordings = {
        Cause.ONLY_PROMPT_TRAINED: Wording(
            "error",
            "The loss is on the prompt and not on the reply.",
            "Turn the mask round: the label -100 goes on the prompt.",
            "labels",
        ),
        Cause.ONLY_ENDING_TRAINED: Wording(
            "warning",
            "Only EOS is trained, and no token of an answer before it.",
            "Find where the answer starts in the ids of the whole text. The prompt alone may have a token more, such "
            "as a last space.",
            "labels",
        ),
        Cause.NO_REPLY: Wording(
            "warning",
            "Most chats have no reply or an empty one, so the model is not taught to answer.",
            "See that the answers reach the template, under the role 'assistant'. `padwise show MODEL DATA` prints "
            "what it writes.",
        ),
        Cause.EMPTY_REPLY: Wording(
            "warning",
            "An empty reply is trained, which teaches the model to say nothing.",
            "See that the reply's text or its tool calls reach the template, or remove the row.",
        ),
        Cause.PROMPT_TRAINED: Wording("warning", "Tokens outside the replies are trained with them.", _MASK, "labels"),
        Cause.PARTLY_UNTRAINED: Wording(
            "warning", "Part of a trained reply or text has the label -100.", _MASK, "labels"
        ),
        Cause.LAST_REPLY_UNTRAINED: Wording(
            "warning", "An earlier reply is trained, and the last one is not.", _MASK, "labels"
        ),
        Cause.UNEVEN_START: Wording(
            "warning", "The loss starts at another place in some replies' headers than in others.", _MASK, "labels"
        ),
        Cause.OTHER_START: Wording(
            "note", "The loss starts a little before or after the generation prompt's end.", _MASK, "labels"
        ),
    }
    subject.labels("causal", "seq2seq")
    yield from problems(subject, wordings)
