"""What makes a text fit to be a new special token."""

from collections import Counter
from collections.abc import Sequence

from padwise.errors import PadwiseError


def require_usable(tokens: Sequence[str]) -> None:
    for token in tokens:
        if not isinstance(token, str) or not token.strip():
            raise PadwiseError(f"The token {token!r} is empty, or is no text. Give one such as '<|tool|>'.")
        if token != token.strip() or not token.isprintable():
            raise PadwiseError(f"The token {token!r} has spaces at an end, or invisible characters. Leave them out.")
    for token, times in Counter(tokens).items():
        if times > 1:
            raise PadwiseError(f"The token {token} is given twice. Give it once.")
