"""The cache of a padded batch that ran without its pads."""

from collections.abc import Callable
from typing import Any

from transformers import Cache

_ASKED_OF_ANY_OUTPUT = ("dtype", "to")  # by code that looks for tensors


class DeferredCache(Cache):  # type: ignore[misc]
    """Most models return a cache unasked, and few callers read it. For one who does, the padded batch is run then."""

    def __init__(self, compute: Callable[[], Cache]) -> None:
        self._compute = compute

    def __getattribute__(self, name: str) -> Any:
        is_use = name in ("__reduce_ex__", "__deepcopy__") or not (name.startswith("_") or name in _ASKED_OF_ANY_OUTPUT)
        if not is_use:
            return super().__getattribute__(name)
        cache = self._compute()
        self.__dict__, self.__class__ = vars(cache), type(cache)
        return getattr(self, name)
