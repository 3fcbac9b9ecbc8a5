"""Find the ids that a model looks up, and its logits, among the operations that it runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..calls import is_integers

_FEWEST_ROWS = 8  # of a table of tokens. One of token types has fewer
_SPARE_ROWS = 1.1  # A head may be this much wider than the table, to fit the hardware.
_PRODUCTS = ("linear", "matmul", "__matmul__", "einsum")
_SAME_TOKEN = 0.9  # a cosine, which a scale or some noise leaves above this


class Lookup(NamedTuple):
    ids: Tensor
    table: Tensor
    vectors: Tensor
    pad_id: int | None = None


class WatchingLookups(TorchFunctionMode):
    """In here, each lookup of tokens is noted, and so are the logits: a score for each row of a lookup's table.

    `change` may replace what is looked up. `on_logits` is called once each token has its logits, and may raise to end
    the call there.
    """

    def __init__(
        self, change: Callable[[Lookup], Tensor] | None = None, on_logits: Callable[[], None] | None = None
    ) -> None:
        super().__init__()
        self.lookups: list[Lookup] = []
        self.logits: list[Tensor] = []  # A model may compute them for a few columns at a time.
        self.has_head = False  # It scored the vocabulary, though perhaps only for some tokens that it picked out.
        self._change, self._on_logits = change, on_logits
        self._scored: Lookup | None = None
        self._missing = 1  # tokens without logits

    @property
    def main(self) -> Lookup | None:
        """The lookup that the logits belong to, or else the first in the largest table."""
        return self._scored or max(self.lookups, key=lambda each: len(each.table), default=None)

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not isinstance(result, Tensor) or not result.is_floating_point():
            return result
        if lookup := _as_lookup(func, args, kwargs or {}, result):
            self.lookups.append(lookup)
            return self._change(lookup) if self._change else result
        if self._missing > 0 and getattr(func, "__name__", "") in _PRODUCTS:
            self._note_product(args, result)
        return result

    def _note_product(self, args: tuple[Any, ...], result: Tensor) -> None:
        largest = max((len(each.table) for each in self.lookups), default=0)
        tokens = [self._scored] if self._scored else [each for each in self.lookups if 4 * len(each.table) > largest]
        heads = [each for each in tokens if _has_scores(result, each) and _is_head(args, each)]
        self.has_head |= bool(heads)
        if scored := next((each for each in reversed(heads) if are_logits(result, each)), None):
            self._scored = scored
            self.logits.append(result)
            self._missing = scored.ids.numel() - sum(each.shape[:-1].numel() for each in self.logits)
            if self._on_logits and self._missing <= 0:
                self._on_logits()


def joined(parts: Sequence[Tensor], ids: Tensor) -> Tensor:
    """Put logits or their gradients together, with a vector for each id. Those that were left out are zeros.

    A model that leaves one column out has no target for the last. One that leaves more out wants the last columns.
    """
    whole = torch.cat(list(parts), int(parts[0].ndim == 3)) if parts[1:] else parts[0]
    if whole.shape[:-1].numel() == ids.numel():
        is_turned = whole.shape[:2] == ids.shape[::-1] != ids.shape
        return whole.transpose(0, 1) if is_turned else whole.reshape(*ids.shape, -1)
    whole = whole.reshape(len(ids), -1, whole.shape[-1])
    missing = ids.shape[1] - whole.shape[1]
    return torch.nn.functional.pad(whole, (0, 0, 0, 1) if missing == 1 < whole.shape[1] else (0, 0, missing, 0))


def _as_lookup(func: Any, args: tuple[Any, ...], kwargs: Any, result: Tensor) -> Lookup | None:
    if func is torch.nn.functional.embedding and len(args) > 1:
        lookup = Lookup(args[0], args[1], result, kwargs.get("padding_idx"))
    elif func is Tensor.__getitem__ and isinstance(args[0], torch.nn.Parameter) and is_integers(args[1]):
        lookup = Lookup(args[1], args[0], result)
    else:
        return None
    return lookup if is_of_tokens(lookup) else None


def is_of_tokens(lookup: Lookup) -> bool:
    """Tell a lookup of tokens from one of positions or of token types."""
    ids = lookup.ids
    if lookup.table.ndim != 2 or len(lookup.table) < _FEWEST_ROWS or ids.ndim not in (1, 2) or not ids.numel():
        return False
    return not any(size > 1 and (ids.diff(dim=axis) == 1).all() for axis, size in enumerate(ids.shape))


def are_logits(tensor: Tensor, lookup: Lookup) -> bool:
    """Say whether a tensor has the shape of logits: for every token, flattened or not, or for each row's last ones."""
    if not _has_scores(tensor, lookup):
        return False
    shape, ids = tensor.shape[:-1], lookup.ids
    return shape.numel() == ids.numel() or (ids.ndim == 2 and shape[0] == len(ids) and shape.numel() < ids.numel())


def _has_scores(tensor: Tensor, lookup: Lookup) -> bool:
    return tensor.ndim > 1 and len(lookup.table) / _SPARE_ROWS <= tensor.shape[-1] <= len(lookup.table) * _SPARE_ROWS


def _is_head(args: tuple[Any, ...], lookup: Lookup) -> bool:
    """Tell a head from a layer that is about as wide as a small vocabulary, which an exact width does best."""
    widths = {size for each in args if isinstance(each, Tensor) and each.ndim == 2 for size in each.shape}
    rows, width = lookup.table.shape
    return (rows in widths and rows % width != 0) or (bool(widths) and rows > 8 * width)


def ids_behind(embeddings: Tensor, lookups: Sequence[Lookup]) -> tuple[Tensor, Tensor] | None:
    """Find the ids whose vectors make up `inputs_embeds`, and flag the vectors that are no token's, as a soft prompt's.

    Return None if none of them was looked up.
    """
    lookups = [each for each in lookups if each.vectors.shape[-1] == embeddings.shape[-1]]
    if embeddings.ndim != 3 or not lookups:
        return None
    given = _directions(embeddings)
    for each in reversed(lookups):
        if each.vectors.shape == embeddings.shape:
            is_same = (given * _directions(each.vectors).to(given)).sum(-1) > _SAME_TOKEN / 2
            if is_same.all():
                return each.ids, ~is_same
    ids = torch.cat([each.ids.flatten().to(given.device) for each in lookups])
    known = torch.cat([_directions(each.vectors).flatten(0, -2).to(given) for each in lookups])
    distinct = list({token: at for at, token in enumerate(ids.tolist())}.values())
    best = [(row @ known[distinct].T).max(-1) for row in given]
    is_soft = torch.stack([each.values for each in best]) < _SAME_TOKEN
    return None if is_soft.all() else (ids[distinct][torch.stack([each.indices for each in best])], is_soft)


def _directions(vectors: Tensor) -> Tensor:
    """Scale vectors to length 1. A pad's vector of zeros gets a direction of its own."""
    return torch.nn.functional.normalize(vectors.detach().float() + 1e-9, dim=-1)
