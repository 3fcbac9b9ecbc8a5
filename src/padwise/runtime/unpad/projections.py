"""Where a mixer must run each sequence whole, its linear layers still compute a shared prefix once."""

import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn


class SharedProjections:
    """The branches of a prefix tree run in order, so each takes the start of its results from the one before it."""

    def __init__(self) -> None:
        self._thread, self._length, self._shared = threading.get_ident(), 0, 0
        self._earlier: dict[nn.Module, deque[Tensor]] = {}
        self._results: dict[nn.Module, deque[Tensor]] = defaultdict(deque)  # of each layer's calls for this branch
        self._is_cut: dict[nn.Module, bool] = {}

    @contextmanager
    def hooked_into(self, mixer: nn.Module) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer in mixer.children():
                if isinstance(getattr(layer, "base_layer", layer), nn.Linear):  # with any adapter
                    hooks.enter_context(layer.register_forward_pre_hook(self._cut))
                    hooks.enter_context(layer.register_forward_hook(self._complete))
            yield

    def begin(self, length: int, own_length: int) -> None:
        self._length, self._shared = length, length - own_length
        self._earlier, self._results = self._results, defaultdict(deque)

    def _cut(self, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if threading.get_ident() != self._thread:
            return None
        is_for_each_token = len(args) == 1 and args[0].shape[:-1] == (1, self._length)
        self._is_cut[layer] = bool(is_for_each_token and self._shared and self._earlier.get(layer))
        return (args[0][:, self._shared :],) if self._is_cut[layer] else None

    def _complete(self, layer: nn.Module, _: Any, output: Tensor) -> Tensor | None:
        if threading.get_ident() != self._thread:
            return None
        if self._is_cut[layer]:
            output = torch.cat([self._earlier[layer].popleft()[:, : self._shared], output], 1)
        if output.shape[:-1] == (1, self._length):
            self._results[layer].append(output)
        return output
