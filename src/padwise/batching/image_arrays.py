"""A processor's arrays for some images: which part of each array is which image's, and how to join such arrays.

The layout is read from the shapes. Processors use four:

    stacked   [images or tiles, ...], as in LLaVA and Gemma
    patches   [patches, ...], beside a table of each image's grid, as in Qwen-VL
    strip     [1, channels, patch size, patches * patch size], beside such a table, as in MiniCPM-V
    by row    [rows, tiles, channels, height, width], filled up with tiles of zeros, as in SmolVLM

An array here is numpy's or torch's.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from padwise.errors import PadwiseError

Arrays = Mapping[str, Any]
Sizes = NDArray[np.int64]


@dataclass(frozen=True)
class ImageArrays:
    """Arrays whose layout is known. An image that a processor has cut into tiles counts as one image for each tile."""

    arrays: Arrays
    pixels: str  # the name of the largest
    axes: Mapping[str, int]  # along which each array lists the images
    sizes: Mapping[str, Sizes]  # how much of that axis each image takes
    patches: Sizes | None = None  # of each image, if a table gives them

    @staticmethod
    def of(arrays: Arrays) -> "ImageArrays | None":
        """Read the arrays' layout, or return None if it is none of the four."""
        if not arrays or not all(getattr(each, "ndim", 0) and prod(each.shape) for each in arrays.values()):
            return None
        if is_by_row(arrays):
            is_tile = (arrays[_largest(arrays)] != 0).any(-1).any(-1).any(-1)
            arrays = {name: each[is_tile][:, None] for name, each in arrays.items()}
        name = _largest(arrays)
        shape, axis, patches = arrays[name].shape, 0, None
        sizes = np.ones(shape[0], np.int64)
        for table in map(_integers, filter(_is_table, arrays.values())):
            totals = table.reshape(len(table), -1).prod(1)
            if table.ndim == 2 and len(shape) == 4 and (shape[0], shape[3]) == (1, totals.sum() * shape[2]):
                axis, patches, sizes = 3, totals, totals * shape[2]
                break
            if len(table) != shape[0] == totals.sum():  # each image's grid, or each row's number of images
                patches, sizes = totals if table.ndim == 2 else None, totals
                break
        axes, of_each = dict.fromkeys(arrays, 0) | {name: axis}, {}
        for key, each in arrays.items():
            length = each.shape[axes[key]]
            if not length or length not in (len(sizes), sizes.sum()):
                return None
            of_each[key] = sizes if length == sizes.sum() else np.ones_like(sizes)
        return ImageArrays(arrays, name, axes, of_each, patches)

    def __len__(self) -> int:
        return len(self.sizes[self.pixels])

    def parts(self) -> list[dict[str, Any]]:
        """Return each image's own arrays, as views."""
        parts: list[dict[str, Any]] = [{} for _ in range(len(self))]
        for name, array in self.arrays.items():
            ends = self.sizes[name].cumsum()
            for part, start, end in zip(parts, (ends - self.sizes[name]).tolist(), ends.tolist(), strict=True):
                part[name] = array[(slice(None),) * self.axes[name] + (slice(start, end),)]
        return parts

    def joined(self, parts: Sequence[Arrays], concatenate: Callable[[list[Any], int], Any]) -> dict[str, Any]:
        """Join some of the `parts`, in any order, into arrays that the model takes."""
        return {name: concatenate([part[name] for part in parts], axis) for name, axis in self.axes.items()}

    def shares_of(self, total: int) -> Sizes | None:
        """Say how many of an encoder's `total` results are each image's, or return None if that cannot be told."""
        if len(self) in (1, total):
            return np.full(len(self), total // len(self))
        if (exact := next((each for each in self.sizes.values() if each.sum() == total), None)) is not None:
            return exact
        if self.patches is None or (self.patches * total % self.patches.sum()).any():
            return None
        shares: Sizes = self.patches * total // self.patches.sum()
        return shares


def is_by_row(arrays: Arrays) -> bool:
    """Say whether the arrays list tiles for each row, and not for each image, whose sizes would stand beside them."""
    pixels = arrays[_largest(arrays)]
    return pixels.ndim == 5 and all(
        each.shape[:2] == pixels.shape[:2] and not _is_table(each) for each in arrays.values()
    )


def join_examples(examples: Sequence[Arrays]) -> dict[str, NDArray[Any]]:
    """Join the numpy arrays of several examples as their processor would have. An example without images has none."""
    first = next(filter(None, examples), None)
    if first is None:
        return {}
    for index, each in enumerate(examples):
        if each and {name: array.ndim for name, array in each.items()} != {n: a.ndim for n, a in first.items()}:
            raise PadwiseError(
                f"Example {index} has the image arrays {', '.join(each)}, which are not like an earlier example's "
                f"{', '.join(first)}. Encode all examples with one model's processor."
            )
    if is_by_row(first):
        blank = {name: array[:, :0] for name, array in first.items()}
        return {name: _padded_join([(each or blank)[name] for each in examples], 0) for name in first}
    axes = layout.axes if (layout := ImageArrays.of(first)) else {}
    return {name: _padded_join([each[name] for each in examples if each], axes.get(name, 0)) for name in first}


def _padded_join(arrays: Sequence[NDArray[Any]], axis: int) -> NDArray[Any]:
    """Concatenate along `axis`, and fill the other axes up with zeros."""
    shapes = np.array([each.shape for each in arrays])
    lacking = shapes.max(0) - shapes
    lacking[:, axis] = 0
    filled = [
        np.pad(each, [(0, n) for n in lack]) if lack.any() else each for each, lack in zip(arrays, lacking, strict=True)
    ]
    return np.concatenate(filled, axis)


def _largest(arrays: Arrays) -> str:
    return max(arrays, key=lambda name: prod(arrays[name].shape))


def _is_table(array: Any) -> bool:
    """Say whether an array holds a number, or a few, for each image or row."""
    return "int" in str(array.dtype) and (array.ndim == 1 or (array.ndim == 2 and array.shape[1] <= 3))


def _integers(array: Any) -> Sizes:
    return np.array(array.tolist(), np.int64)
