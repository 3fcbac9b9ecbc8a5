"""The text of a sequence just before it is tokenized."""

import secrets
from typing import NamedTuple

from padwise.errors import TemplateError

Span = tuple[int, int]

# Stands in for text on its way through a template. Digits survive trimming, changes of case and `tojson`, and
# content cannot forge a number that it has never seen. No result depends on its value.
SECRET = f"9{secrets.randbelow(8**24):024o}"
GARBLES_CALLS = "writes tool calls that do not parse back"


class AnnotatedText(NamedTuple):
    text: str
    spelled: tuple[Span, ...] = ()  # control tokens that content spells or helps to make, which must stay text
    trained: tuple[Span, ...] | None = None
    is_chat: bool = False
    content: tuple[str, ...] = ()  # the user's own text within it
    left_out: tuple[str, ...] = ()  # what the template did not render
    altered: tuple[str, ...] = ()  # what it rendered only in part
    has_garbled_call: bool = False  # its arguments do not parse back
    parts: tuple[tuple[Span, str], ...] = ()  # where "reasoning" and each "call" stand
    has_altered_reply: bool = False  # some of what it rendered in part is trained
    skipped_turns: int = 0  # of a split chat: they start past the length limit, and got no example
    image_count: int = 0  # of the messages that it holds, which are the chat's first

    @property
    def has_faults(self) -> bool:
        return bool(self.left_out or self.altered or self.has_garbled_call)

    @property
    def faults(self) -> list[str]:
        """What the template did wrong, each as the end of a sentence about it."""
        garbled = [GARBLES_CALLS] if self.has_garbled_call else []
        return [f"leaves out {what}" for what in self.dropped] + garbled

    def require_whole(self, other_remedy: str = "") -> None:
        """Raise `TemplateError` if the template dropped a piece of the chat or part of a reply, or garbled a call.

        It may take part of a prompt away, such as a switch in the system message, because it does so for a server too.
        """
        if self.left_out or self.has_altered_reply or self.has_garbled_call:
            remedy = f"Use a template that keeps it, or take it out of the chat{other_remedy}"
            raise TemplateError(f"the chat template {', and '.join(self.faults)}. {remedy}")

    @property
    def dropped(self) -> tuple[str, ...]:
        return (*self.left_out, *[f"part of {what}" for what in self.altered])
