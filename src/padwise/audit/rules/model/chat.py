"""Rules on whether the chat template renders, and on the BOS that it writes."""

from collections.abc import Iterator

from padwise.audit.finding import Location
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Needs, Subject
from padwise.checkpoint.files import TEMPLATE_FILE, TOKENIZER_CONFIG


def template_location(subject: Subject) -> Location:
    source = subject.checkpoint.template.source if subject.checkpoint.template else None
    return Location(source, "chat_template" if source == TOKENIZER_CONFIG else None)


@rule("template-fails", Stage.FILES, "error", needs=Needs.TEMPLATE_IN_USE)
def template_fails(subject: Subject) -> Iterator[Problem]:
    """The chat template cannot render a user and assistant exchange.

    The template has a syntax error, raises an exception, leaves the messages out or never ends. Templates run in
    Jinja's sandbox. They are stopped after 5 seconds, or when they build a text of more than 64 Mi characters.
    """
    subject.require_readable(TEMPLATE_FILE)
    if isinstance(error := subject.checkpoint.chat, Exception):
        yield Problem(
            f"On one user message and one reply, {error}. No chat can be encoded.",
            "Mend the template, or give another with --chat-template.",
            [template_location(subject)],
        )


@rule("template-adds-bos", Stage.FILES, "note", needs=Needs.TEMPLATE_IN_USE)
def template_adds_bos(subject: Subject) -> Iterator[Problem]:
    """The template and the tokenizer both add BOS.

    This is legitimate, and `apply_chat_template` gives a single BOS. But code that renders a chat to text and then
    tokenizes it gets two, which the model never saw in training. Two in the data or in a batch are the error
    `double-bos`.
    """
    if (chat := subject.chat) and (opening := subject.frame.opening) and chat.sample.lstrip().startswith(opening):
        yield Problem(
            f"The template and the tokenizer both add {opening}. Rendering a chat and then tokenizing it gives two.",
            "Tokenize rendered chats with add_special_tokens=False, or use SafeTokenizer.encode_chat.",
            [template_location(subject)],
        )
