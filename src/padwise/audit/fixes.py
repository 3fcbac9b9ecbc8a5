"""What a rule's fix does, as data. `editing/` carries it out, on a folder or on a GGUF file."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class SetKey:
    file: str
    key: str  # `text_config.` may stand before it
    value: Any


@dataclass(frozen=True)
class SetRole:
    """Give a token that exists a role, in the tokenizer only."""

    role: str
    token: str


@dataclass(frozen=True)
class SetRoleId:
    """Write a role's id into the model's configs."""

    role: str
    token_id: int


@dataclass(frozen=True)
class AddStop:
    token_id: int


@dataclass(frozen=True)
class MatchWhole:
    """Make the tokenizer match an existing token in the raw text, before any other step."""

    token: str


@dataclass(frozen=True)
class Retype:
    token_id: int
    token_type: int


@dataclass(frozen=True)
class GrowRows:
    rows: int


@dataclass(frozen=True)
class AddToken:
    """Add a special token, with its embedding row."""

    token: str
    role: str


@dataclass(frozen=True)
class SetTemplate:
    text: str
    tool_text: str | None = None


@dataclass(frozen=True)
class CopyFiles:
    """Copy in another model's files. Each key is a file's name in the repaired folder."""

    paths: Mapping[str, Path]


Edit = SetKey | SetRole | SetRoleId | AddStop | MatchWhole | Retype | GrowRows | AddToken | SetTemplate | CopyFiles


@dataclass(frozen=True)
class Fix:
    edits: tuple[Edit, ...]
    is_safe: bool  # the ids of ordinary text and the model's logits stay as they were


def safe(*edits: Edit) -> Fix:
    return Fix(edits, is_safe=True)


def unsafe(*edits: Edit) -> Fix:
    return Fix(edits, is_safe=False)
