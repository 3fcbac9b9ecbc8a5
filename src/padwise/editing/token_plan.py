"""Decide what `add_tokens` will do, before anything is changed."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from padwise.audit.measure.model.untrained import surely, untrained_outputs, untrained_tokens
from padwise.checkpoint.checkpoint import ROLES, Checkpoint
from padwise.checkpoint.spec import TokenSpec, build_spec
from padwise.editing.new_rows import Start
from padwise.editing.new_tokens import next_ids, require_free_role, require_valid_tokens
from padwise.encoding.frame import Frame
from padwise.errors import PadwiseError, PadwiseWarning, require_one_of


@dataclass(frozen=True)
class TokenPlan:
    ids: Mapping[str, int]  # of every token whose row starts anew
    new: Mapping[str, int]  # of those that the tokenizer lacks
    roles: Mapping[str, str]  # role -> token
    starts: Mapping[int, Start]


def plan_tokens(
    checkpoint: Checkpoint, tokens: Sequence[str], roles: Sequence[str], likes: Sequence[str], *, reinit: bool
) -> TokenPlan:
    checkpoint.require_backend()
    spec = build_spec(checkpoint)
    require_valid_tokens(tokens)
    if not tokens and not reinit:
        raise PadwiseError("No token was given. Name one, such as '<|tool|>'.")
    if (reinit or likes) and checkpoint.embeddings is None:
        raise PadwiseError(f"{checkpoint.name}: has no safetensors, so no row can be set. Give the whole model.")
    if len(roles) > len(tokens) or len(likes) not in (0, 1, len(tokens)) or (likes and not tokens):
        raise PadwiseError(
            "Roles and --like texts pair with the tokens in order. Give one for each; or one text for all."
        )
    starts = _restarts(checkpoint, spec, tokens) if reinit else {}
    known = {checkpoint.text_of(token_id) or "": token_id for token_id in starts}
    new = next_ids(checkpoint, [token for token in tokens if token not in known])
    ids = {token: (new | known)[token] for token in tokens or known}
    _vet_roles(checkpoint, spec, roles)

    for token, text in zip(tokens, [*likes] * len(tokens) if len(likes) == 1 else likes, strict=False):
        found = checkpoint.require_tokenizer().encode(text, add_special_tokens=False, verbose=False)
        if not (like := [each for each in found if each < (spec.embedding_rows or 0)]):
            raise PadwiseError(f"--like {text!r} gives no token that has a row. Give a word or a phrase.")
        starts[ids[token]] = starts.get(ids[token], Start())._replace(like=like)
    if likes and checkpoint.embeddings and checkpoint.embeddings.own_head is None:
        _warn("The output head is tied to the input rows, so with --like a new token competes with its text's tokens.")
    return TokenPlan(ids, new, dict(zip(roles, tokens, strict=False)), starts)


def _vet_roles(checkpoint: Checkpoint, spec: TokenSpec, roles: Sequence[str]) -> None:
    if len(set(roles)) < len(roles):
        raise PadwiseError("One role is given to two tokens. Give it to one.")
    for role in roles:
        require_one_of("A role", role, ROLES)
        require_free_role(spec, role)
        if (old := spec.roles[role]) and old.id in Frame.of(checkpoint.require_backend().post_processor).ids:
            _warn(f"The tokenizer still puts {old.token}, the old {role}, around each text, as the model learned it.")
        if checkpoint.template and f"{role}_token" in checkpoint.template.text:
            _warn(f"The chat template writes the {role} token, so every chat changes. Train the model before it chats.")


def _restarts(checkpoint: Checkpoint, spec: TokenSpec, tokens: Sequence[str]) -> dict[int, Start]:
    """Plan a restart for each of the tokens that exists. Given no tokens, take the template's untrained markers."""
    assert checkpoint.embeddings is not None
    asked, rows = tokens or [marker.token for marker in spec.markers], len(checkpoint.embeddings.input)
    present = {token: token_id for token in asked if (token_id := checkpoint.id_of(token)) is not None}
    inputs = untrained_tokens(checkpoint, present.values())
    heads = untrained_outputs(checkpoint, present.values()) if checkpoint.embeddings.own_head else inputs
    if not tokens:  # a doubtful row may be trained, and is restarted only by name
        inputs, heads = ({each: signs[each] for each in surely(signs)} for signs in (inputs, heads))
    starts = {}
    for token, token_id in present.items():
        if token_id >= rows:
            starts[token_id] = Start()
        elif token_id in inputs or token_id in heads:
            starts[token_id] = Start(keeps_input=token_id not in inputs, keeps_head=token_id not in heads)
        elif tokens:
            raise PadwiseError(f"The row of {token} looks trained, and a restart would erase that. Leave it out.")
    if not tokens and not starts:
        raise PadwiseError("No marker of the chat template is untrained. Name the tokens to restart.")
    return starts


def _warn(message: str) -> None:
    warnings.warn(message, PadwiseWarning, stacklevel=5)
