"""`Example`: one sequence, ready to be batched."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

_KEYS = ("input_ids", "token_type_ids", "labels", "label")


@dataclass(frozen=True, eq=False)
class Example(Mapping[str, Any]):
    """One unpadded sequence. As a mapping it has the fields that are not None, except `truncated`.

    Attributes:
        input_ids: The ids, special tokens included.
        token_type_ids: Segment ids, for a model that takes them.
        labels: The id at each trained position, and -100 elsewhere. For an encoder-decoder, the ids of the answer.
        label: A classifier's target.
        truncated: How many tokens were cut.
    """

    input_ids: list[int]
    token_type_ids: list[int] | None = None
    labels: list[int] | None = None
    label: Any = None
    truncated: int = 0

    def __getitem__(self, key: str) -> Any:
        if key not in _KEYS or getattr(self, key) is None:
            raise KeyError(key)
        return getattr(self, key)

    def __iter__(self) -> Iterator[str]:
        return (key for key in _KEYS if getattr(self, key) is not None)

    def __len__(self) -> int:
        return sum(1 for _ in self)
