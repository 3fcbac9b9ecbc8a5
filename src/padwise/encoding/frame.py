"""The tokens that a tokenizer puts around a text or a pair, such as [CLS] A [SEP] B [SEP]."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

from tokenizers import Tokenizer, models

_SLOT = 2**31  # an id that no vocabulary has; the first text gets it, and the second the next


@dataclass(frozen=True)
class Frame:
    """Ids and segment ids in order, with one slot for each text. Learned by running the post-processor."""

    ids: tuple[int, ...]
    type_ids: tuple[int, ...]
    texts: tuple[str, ...]  # what the post-processor takes each id to be

    @staticmethod
    def of(post_processor: Any, *, pair: bool = False) -> "Frame":
        probe = Tokenizer(models.WordLevel({"A": _SLOT, "B": _SLOT + 1}, unk_token="A"))
        if post_processor is not None:
            probe.post_processor = post_processor
        encoding = probe.encode("A", "B" if pair else None)
        return Frame(tuple(encoding.ids), tuple(encoding.type_ids), tuple(encoding.tokens))

    @property
    def tokens(self) -> list[tuple[str, int]]:
        """The frame's own tokens, as text and id."""
        return [(text, token_id) for text, token_id in zip(self.texts, self.ids, strict=True) if token_id < _SLOT]

    @cached_property
    def opening(self) -> str:
        return "".join(self.texts[: self._slots[0]])

    @cached_property
    def closing(self) -> str:
        return "".join(self.texts[self._slots[-1] + 1 :])

    @cached_property
    def prefix(self) -> list[int]:
        return list(self.ids[: self._slots[0]])

    @cached_property
    def suffix(self) -> list[int]:
        return list(self.ids[self._slots[-1] + 1 :])

    @property
    def between_texts(self) -> list[tuple[int, ...]]:
        """The frame's ids before each text, and then those after the last."""
        edges = [-1, *self._slots, len(self.ids)]
        return [self.ids[start + 1 : end] for start, end in pairwise(edges)]

    @property
    def text_type_ids(self) -> list[int]:
        return [self.type_ids[slot] for slot in self._slots]

    @cached_property
    def _slots(self) -> list[int]:
        return [index for index, token_id in enumerate(self.ids) if token_id >= _SLOT]

    def without_own_tokens(self, texts: Sequence[list[int]]) -> list[list[int]]:
        """Return the texts without a BOS or EOS that they bring along, and that the frame would double."""
        bare = list(texts)
        if (prefix := self.prefix) and bare[0][: len(prefix)] == prefix:
            bare[0] = bare[0][len(prefix) :]
        if (suffix := self.suffix) and bare[-1][-len(suffix) :] == suffix:
            bare[-1] = bare[-1][: -len(suffix)]
        return bare

    def around(self, texts: Sequence[list[int]]) -> tuple[list[int], list[int]]:
        """Return the framed ids and their segment ids."""
        ids: list[int] = []
        type_ids: list[int] = []
        for token_id, type_id in zip(self.ids, self.type_ids, strict=True):
            part = [token_id] if token_id < _SLOT else texts[token_id - _SLOT]
            ids += part
            type_ids += [type_id] * len(part)
        return ids, type_ids


def cut_to_fit(texts: Sequence[list[int]], room: int) -> list[list[int]]:
    """Cut a text, or the longer of a pair first, as transformers does."""
    if len(texts) == 1:
        return [texts[0][:room]]
    first, second = texts
    shorter = min(len(first), len(second), room // 2)
    if len(first) > len(second):
        return [first[: room - shorter], second[:shorter]]
    return [first[:shorter], second[: room - shorter]]
