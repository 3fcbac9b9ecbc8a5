"""The text of a sequence just before it is tokenized."""

import secrets
from dataclasses import dataclass

Span = tuple[int, int]

# Stands in for text on its way through a template. Digits survive trimming, changes of case and `tojson`, and
# content cannot forge a number that it has never seen. No result depends on its value.
SECRET = f"9{secrets.randbelow(8**24):024o}"


@dataclass(frozen=True)
class AnnotatedText:
    text: str
    spelled: tuple[Span, ...] = ()  # content that spells a control token, and must stay text
    fragments: tuple[Span, ...] = ()  # content that could complete one with what stands next to it
    trained: tuple[Span, ...] | None = None
    is_chat: bool = False
    content: tuple[str, ...] = ()  # the user's own text within it
    left_out: tuple[str, ...] = ()  # what the template did not render
