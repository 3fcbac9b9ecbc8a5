"""Whether a text can be a new special token, and which id it gets."""

import itertools
import warnings
from collections import Counter
from collections.abc import Sequence

from padwise.audit.rules.model.ids import appended_roles
from padwise.audit.rules.subject import Skip, Subject
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.settings import placeholder_ids
from padwise.checkpoint.spec import TokenSpec, build_spec
from padwise.editing.change import CannotEdit
from padwise.errors import PadwiseError, PadwiseWarning


def require_valid_tokens(tokens: Sequence[str]) -> None:
    for token in tokens:
        if not isinstance(token, str) or not token.strip():
            raise PadwiseError(f"The token {token!r} is empty, or is no text. Give one such as '<|tool|>'.")
        if token != token.strip() or not token.isprintable():
            raise PadwiseError(f"The token {token!r} has spaces at an end, or invisible characters. Leave them out.")
        if len(token) == 1:
            raise PadwiseError(f"The token {token} is one character, which text could then not use. Write <|{token}|>.")
        if token.isalnum():
            warnings.warn(
                f"{token} will be matched inside ordinary words too. <|{token}|> is safer.", PadwiseWarning, 4
            )
    for token, times in Counter(tokens).items():
        if times > 1:
            raise PadwiseError(f"The token {token} is given twice. Give it once.")


def next_ids(checkpoint: Checkpoint, tokens: Sequence[str]) -> dict[str, int]:
    """Return the ids that new tokens get. One that transformers has appended by itself, for a role, keeps its id."""
    checkpoint.require_backend()
    try:
        appended = {
            token.token: token.id for token in appended_roles(Subject(checkpoint, build_spec(checkpoint))).values()
        }
    except Skip:
        appended = {}
    free = itertools.count(checkpoint.token_count or 0)
    ids = {token: appended[token] if token in appended else next(free) for token in tokens}
    for token, token_id in ids.items():
        if token not in appended and (present := checkpoint.id_of(token)) is not None:
            raise CannotEdit(
                f"{token} exists, with the id {present}. Leave it out; --reinit restarts an untrained row."
            )
        if token_id in placeholder_ids(checkpoint):
            raise CannotEdit(f"{token} would get the id {token_id}, which the config gives to another use. Mend that.")
    return ids


def require_free_role(spec: TokenSpec, role: str) -> None:
    if role == "pad" and spec.architecture.positions_follow_pad:
        raise CannotEdit("This model counts positions from its pad id, so another pad would ruin it. Keep its own.")
    if role == "eos" and spec.architecture.kind == "encoder-decoder" and not spec.architecture.generates:
        raise CannotEdit("This model classifies the EOS that ends each text, so another would break it. Keep its own.")
