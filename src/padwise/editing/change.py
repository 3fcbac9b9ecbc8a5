"""What an edit did, and how one is refused."""

from dataclasses import dataclass
from typing import Any

from padwise.errors import ModelError


@dataclass(frozen=True)
class FileChange:
    file: str
    key: str
    before: Any  # None if the key is new
    after: Any


class CannotEdit(ModelError):
    """This model's files do not allow an edit. Another edit may reach the same end."""
