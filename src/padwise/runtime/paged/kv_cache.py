"""The paged cache of keys and values. Each kind lays its blocks out for the attention that reads them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from padwise.runtime.kernels.matmul import aligned_zeros
from padwise.runtime.paged.step import Step

Layer = TypeVar("Layer")


class LayerShape(NamedTuple):
    heads: int  # of keys and values
    key_size: int
    value_size: int
    dtype: torch.dtype


@dataclass(frozen=True)
class AttentionOptions:
    window: int  # how many tokens a query sees, itself included; 0 for all
    scale: float
    softcap: float = 0.0
    sinks: Tensor | None = None


class KVCache(ABC, Generic[Layer]):
    """Layers count in the order in which they attend, since a model may run one module at several depths.

    A layer's shape is learned when it first attends. On a CPU, memory is taken only as blocks are written.
    """

    block_size: int
    step: Step

    def __init__(self, device: torch.device) -> None:
        self.device, self.num_blocks, self.bytes_per_block = device, 0, 0
        self._shapes: list[LayerShape] = []
        self._layers: list[Layer] = []
        self._depth = 0

    @property
    def capacity(self) -> int:
        return self.num_blocks * self.block_size

    def allocate(self, blocks: int) -> None:
        shapes, self._shapes, self._layers = self._shapes, [], []
        self.num_blocks, self.bytes_per_block = blocks, 0
        for shape in shapes:
            self._add_layer(shape)

    def begin(self, step: Step) -> None:
        self.step, self._depth = step, 0

    def next_layer(self, shape: LayerShape) -> Layer:
        if self._depth == len(self._layers):
            self._add_layer(shape)
        if shape != self._shapes[self._depth]:
            raise ValueError("its layers attend in another order at each step")
        self._depth += 1
        return self._layers[self._depth - 1]

    @abstractmethod
    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """Write the step's keys and values, then attend. All are [tokens, heads, head size]."""

    @abstractmethod
    def _new_layer(self, shape: LayerShape) -> Layer: ...

    def _add_layer(self, shape: LayerShape) -> None:
        self._layers.append(self._new_layer(shape))
        self._shapes.append(shape)

    def _zeros(self, block: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        self.bytes_per_block += int(np.prod(block)) * dtype.itemsize
        return lazy_zeros((self.num_blocks, *block), dtype, self.device)


def lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Make a tensor of zeros, which on a CPU takes memory only as it is written."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    memory: Any = aligned_zeros((*shape[:-1], shape[-1] * dtype.itemsize), np.uint8)
    return torch.from_numpy(memory).view(dtype)


def shape_of(key: Tensor, value: Tensor) -> LayerShape:
    return LayerShape(key.shape[1], key.shape[2], value.shape[2], key.dtype)
