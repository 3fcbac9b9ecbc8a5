"""`Example`: one sequence, ready to be batched."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

_KEYS = ("input_ids", "token_type_ids", "labels", "label")


@dataclass(frozen=True, eq=False)
class Example(Mapping[str, Any]):
    """One unpadded sequence. As a mapping it has its first four fields, unless they are None, and its extras.

    Attributes:
        input_ids: The ids, special tokens included.
        token_type_ids: Segment ids, for a model that takes them.
        labels: The id at each trained position, and -100 elsewhere. For an encoder-decoder, the ids of the answer.
        label: A classifier's target.
        truncated: How many tokens were cut.
        extras: Any other keys, such as `completion_mask`.
    """

    input_ids: list[int]
    token_type_ids: list[int] | None = None
    labels: list[int] | None = None
    label: Any = None
    truncated: int = 0
    extras: Mapping[str, Any] = field(default_factory=dict)

    def __getitem__(self, key: str) -> Any:
        if key in _KEYS and getattr(self, key) is not None:
            return getattr(self, key)
        return self.extras[key]

    def __iter__(self) -> Iterator[str]:
        return iter({key: None for key in _KEYS if getattr(self, key) is not None} | dict.fromkeys(self.extras))

    def __len__(self) -> int:
        return sum(1 for _ in self)
