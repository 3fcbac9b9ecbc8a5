"""Shorten a model's windows, chunks and budgets, so that a self-test's few tokens reach past them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

SHORT_SPAN = 4
# Settings that count tokens: windows, chunks, top-k budgets, and the steps of a scale that grows with the position.
_SPAN = re.compile(
    r"(window(_size|_len)?|attention_chunk_size|local_attention|index_topk|topk_blocks|block_size|budget|floor(_scale)?)$"
)


def span_sizes(model: nn.Module) -> list[int]:
    """Return the distinct sizes of the spans that `short_spans` would shorten, smallest first."""
    return sorted({size for _, _, size in _spans(model)})


@contextmanager
def short_spans(model: nn.Module, up_to: float = float("inf")) -> Iterator[None]:
    """Set each span of at most `up_to` tokens to `SHORT_SPAN`, for the length of the block."""
    spans = [(settings, name, size) for settings, name, size in _spans(model) if size <= up_to]
    try:
        for settings, name, _ in spans:
            settings[name] = SHORT_SPAN
        yield
    finally:
        for settings, name, size in spans:
            settings[name] = size


def _spans(model: nn.Module) -> list[tuple[dict[str, Any], str, int]]:
    holders = [each for module in model.modules() for each in (module, vars(module).get("config")) if each is not None]
    return [
        (vars(holder), name, size)
        for holder in {id(each): each for each in holders}.values()
        for name, size in vars(holder).items()
        if type(size) is int and size > SHORT_SPAN and _SPAN.search(name)
    ]
