"""How the user asked for data to be read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from padwise.errors import PadwiseError
from padwise.locations.choice import FileChoice
from padwise.options import FileOptions, select
from padwise.records.columns import Fields


@dataclass(frozen=True)
class ReadOptions(FileChoice):
    fields: Fields = field(default_factory=Fields)
    encoding: str | None = None
    keeps_empty_rows: bool = False  # for results that must line up with their rows
    refuses_unread_prompts: bool = False  # a row is bad if a part of its prompt is in a column that is not read
    kept: tuple[str, ...] = ()  # columns whose values go with each row, also one that cannot be read

    @staticmethod
    def of(options: Mapping[str, Any]) -> "ReadOptions":
        return ReadOptions(**select(options, FileOptions), fields=Fields.of(options))

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            b"x".decode(self.encoding or "utf-8", "ignore")
        except LookupError as error:
            message = f"{self.encoding!r} is no known encoding. Common ones: utf-8, cp1252, shift_jis, gbk."
            raise PadwiseError(message) from error
