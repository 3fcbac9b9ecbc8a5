"""`Example`: one sequence, ready to be batched."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

_KEYS = ("input_ids", "token_type_ids", "labels", "label")


@dataclass(frozen=True, eq=False)
class Example(Mapping[str, Any]):
    """One unpadded sequence. As a mapping it has the fields that are not None, except `truncated`."""

    input_ids: list[int]
    token_type_ids: list[int] | None = None  # only for models that take segment ids
    labels: list[int] | None = None  # -100 where a token is not trained
    label: Any = None  # a classifier's target
    truncated: int = 0  # how many tokens were cut

    def __getitem__(self, key: str) -> Any:
        if key not in _KEYS or getattr(self, key) is None:
            raise KeyError(key)
        return getattr(self, key)

    def __iter__(self) -> Iterator[str]:
        return (key for key in _KEYS if getattr(self, key) is not None)

    def __len__(self) -> int:
        return sum(1 for _ in self)
