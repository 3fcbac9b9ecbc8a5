"""Decide what `add_tokens` will do, before anything is changed."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from padwise.editing.new_tokens import next_ids, require_free_role, require_usable
from padwise.encoding.frame import Frame
from padwise.errors import PadwiseError, PadwiseWarning, require_one_of
from padwise.tokens.checkpoint import ROLES, Checkpoint
from padwise.tokens.spec import TokenSpec, build_spec
from padwise.tokens.survey import untrained_tokens


@dataclass(frozen=True)
class TokenPlan:
    ids: Mapping[str, int]  # of every token whose row starts anew
    new: Mapping[str, int]  # of those that the tokenizer lacks
    roles: Mapping[str, str]  # role -> token
    likes: Mapping[int, Sequence[int]]


def plan_tokens(
    checkpoint: Checkpoint, tokens: Sequence[str], roles: Sequence[str], likes: Sequence[str], *, reinit: bool
) -> TokenPlan:
    spec, backend = build_spec(checkpoint), checkpoint.require_backend()
    require_usable(tokens)
    if not tokens and not reinit:
        raise PadwiseError("No token was given. Name one, such as '<|tool|>'.")
    untrained = _untrained(checkpoint, spec, tokens) if reinit else {}
    new = next_ids(checkpoint, [token for token in tokens if token not in untrained])
    ids = {token: (new | untrained)[token] for token in tokens or untrained}

    for option, values in (("--role", roles), ("--like", likes)):
        if len(values) > len(tokens):
            raise PadwiseError(f"{option} is given more often than a token. They pair up in order: give one for each.")
    if len(set(roles)) < len(roles):
        raise PadwiseError("One role is given to two tokens. Give it to one.")
    for role in roles:
        require_one_of("A role", role, ROLES)
        require_free_role(spec, role)
        if (old := spec.roles[role]) and old.id in Frame.of(backend.post_processor).ids:
            _warn(f"The tokenizer still puts {old.token}, the old {role}, around each text, as the model learned it.")

    like_ids = {}
    for token, text in zip(tokens, [*likes] * len(tokens) if len(likes) == 1 else likes, strict=False):
        found = checkpoint.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        like_ids[ids[token]] = [each for each in found if each < (spec.embedding_rows or 0)]
        if not like_ids[ids[token]]:
            raise PadwiseError(f"--like {text!r} gives no token that has a row. Give a word or a phrase.")
    if likes and checkpoint.embeddings and checkpoint.embeddings.own_head is None:
        _warn("The output head is tied to the input rows, so with --like a new token competes with its text's tokens.")
    return TokenPlan(ids, new, dict(zip(roles, tokens, strict=False)), like_ids)


def _untrained(checkpoint: Checkpoint, spec: TokenSpec, tokens: Sequence[str]) -> dict[str, int]:
    """Those of the tokens that exist, or with none given the template's untrained markers."""
    if checkpoint.embeddings is None:
        raise PadwiseError(
            f"{checkpoint.name}: has no safetensors whose rows could be restarted. Give the whole model."
        )
    asked = tokens or [marker.token for marker in spec.markers]
    present = {token: token_id for token in asked if (token_id := checkpoint.id_of(token)) is not None}
    signs = untrained_tokens(checkpoint, present.values())
    untrained = {token: i for token, i in present.items() if i in signs or i >= len(checkpoint.embeddings.input)}
    for token in (token for token in tokens if token in present and token not in untrained):
        raise PadwiseError(
            f"The row of {token} looks trained, and a restart would erase what it learned. Leave it out."
        )
    if not tokens and not untrained:
        raise PadwiseError("No marker of the chat template is untrained. Name the tokens to restart.")
    return untrained


def _warn(message: str) -> None:
    warnings.warn(message, PadwiseWarning, stacklevel=5)
