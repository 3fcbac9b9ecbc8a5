"""Find the tokens that a model and its base both have, and that a runtime treats differently in the two.

A GGUF file gives each token a type, and a folder gives its added tokens a `special` flag. Either decides whether the
token is found whole in a prompt, and what is printed for it in a reply.
"""

import re
from dataclasses import dataclass

from gguf import TokenType

from padwise.checkpoint.chat.matching import is_marker
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.gguf.spellings import FIM_ROLES
from padwise.checkpoint.gguf.vocabulary import Vocabulary

# Markers that no model writes. llama.cpp's converter types them by their spelling, whatever the source says.
_IDLE = re.compile(r"unused|reserved|placeholder|dummy|^<(pad|mask|2mass)>$|@BOS@", re.IGNORECASE)
_BYTE = re.compile("<0x[0-9A-F]{2}>")


@dataclass(frozen=True)
class Retyped:
    """The texts of the tokens whose treatment has changed, each by its id."""

    split: dict[int, str]  # the base finds them whole in a text, and the model does not
    hidden: dict[int, str]  # the base prints them, and the model does not
    shown: dict[int, str]  # the model prints them, and the base does not
    misspelt: dict[int, str]  # the model prints the vocabulary's spelling, such as <0x0A>, in place of their text


def retyped_tokens(model: Checkpoint, base: Checkpoint, before: dict[str, int], after: dict[str, int]) -> Retyped:
    """Compare the treatment of each token that has the same id in the two vocabularies."""
    fixed = _typed_by_llama_cpp(model) | _typed_by_llama_cpp(base)
    tokens = {i: text for text, i in before.items() if after.get(text) == i and i not in fixed}
    was_whole, is_whole = ({token.id for token in each.added_tokens.values()} for each in (base, model))
    was_hidden, is_hidden, spelt = _unprinted(base), _unprinted(model), _spelt_out(model) - _spelt_out(base)

    def in_use(ids: set[int]) -> dict[int, str]:
        """Name these ids, but for the markers that are idle, or that the base never finds in a text."""
        texts = ((i, tokens[i]) for i in sorted(ids) if i in tokens)
        return {i: text for i, text in texts if not is_marker(text) or (i in was_whole and not _IDLE.search(text))}

    decode = base.require_backend().decode
    return Retyped(
        split=in_use(was_whole - is_whole),
        hidden=in_use(is_hidden - was_hidden),
        shown=in_use(was_hidden - is_hidden),
        misspelt={i: text for i, text in in_use(spelt - was_whole).items() if decode([i]) != text},
    )


def _typed_by_llama_cpp(checkpoint: Checkpoint) -> set[int]:
    """Return the ids whose type in the file is overridden, or which serve only to fill in the middle of a text."""
    if checkpoint.gguf is None:
        return set()
    vocabulary = Vocabulary(checkpoint.gguf)
    return {*vocabulary.overridden_types, *(i for role, i in vocabulary.role_ids.items() if role in FIM_ROLES)}


def _unprinted(checkpoint: Checkpoint) -> set[int]:
    """Return the ids that are left out of a reply's text."""
    if checkpoint.gguf is None:
        return {token.id for token in checkpoint.added_tokens.values() if token.special}
    vocabulary = Vocabulary(checkpoint.gguf)
    return {i for i in range(len(checkpoint.gguf.tokens)) if not vocabulary.is_printed(i)}


def _spelt_out(checkpoint: Checkpoint) -> set[int]:
    """Return the ids for which llama.cpp prints the spelling that the file has, and decodes nothing."""
    if (gguf := checkpoint.gguf) is None:
        return set()
    return {
        i
        for i, (text, kind) in enumerate(zip(gguf.tokens, gguf.types, strict=False))
        if kind == TokenType.USER_DEFINED or (kind == TokenType.NORMAL and _BYTE.fullmatch(text))
    }


def type_like_base(base: Checkpoint, text: str) -> int:
    """Return the GGUF type under which a token is treated as it is in the base."""
    if (token := base.added_tokens.get(text)) is not None:
        return int(TokenType.CONTROL if token.special else TokenType.USER_DEFINED)
    return int(TokenType.BYTE if _BYTE.fullmatch(text) else TokenType.NORMAL)
