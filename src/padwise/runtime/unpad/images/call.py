"""One call of a multimodal backbone with images.

The backbone gets a row for each sequence, so that its own code merges the images and works out each sequence's
positions and masks. Its text model, which does nearly all the work, then gets a flat row.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from padwise.batch_keys import TOKEN_TYPES
from padwise.batching.lengths import steps_within
from padwise.batching.prefixes import PrefixTree, prefix_tree
from padwise.errors import ModelError, PadwiseError
from padwise.runtime.unpad.boundaries import BOUNDARY_INPUTS, Boundaries, on_host
from padwise.runtime.unpad.current import running
from padwise.runtime.unpad.flat_row import FlatRow, Selection
from padwise.runtime.unpad.images.encoder import ImageEncoder
from padwise.runtime.unpad.neftune import noise_as_in_the_batch
from padwise.runtime.unpad.planner import Planner
from padwise.runtime.unpad.ragged import DeferredMask
from padwise.runtime.unpad.sequence_rows import SequenceRows
from padwise.transformers_compat import counts_image_positions

Integers = NDArray[np.int64]


class ImageCall:
    def __init__(
        self,
        planner: Planner,
        backbone: PreTrainedModel,
        encoder: ImageEncoder,
        inputs: Mapping[str, Any],
        boundaries: Boundaries,
    ) -> None:
        self._planner, self._backbone, self._encoder, self._real = planner, backbone, encoder, boundaries.real
        self._rows = SequenceRows(boundaries.real, boundaries.lengths, inputs["input_ids"].device)
        self._per_token = ({"input_ids", *TOKEN_TYPES} | planner.arguments) - set(encoder.arguments)
        if self._has_plain_positions(inputs, boundaries):
            inputs = {**inputs, "position_ids": None}
        self._inputs = self._rows.inputs(inputs, self._per_token, planner.pad_id)
        self.feature_numbers: Integers | None = None  # from the encoder: equal where two placeholders get one vector
        self._row: FlatRow | None = None

    @partial(torch.compiler.disable, recursive=False)
    def run(self, own: Callable[..., Any]) -> tuple[Any, FlatRow]:
        """Return the backbone's output for the flat row, and that row."""
        noise = noise_as_in_the_batch(self._backbone, self._rows.shape[1], self._real.shape[1])
        with running(None, self._rows, self), self._encoder.encoding_once(), noise:
            output = own(**self._inputs | {"use_cache": False, "return_dict": True})
        if self._row is None:
            raise ModelError("it does not pass its tokens to its text model")
        return output, self._row

    @partial(torch.compiler.disable, recursive=False)
    def run_text_model(self, own: Callable[..., Any], inputs: Mapping[str, Any]) -> Any:
        flat_inputs = self._flatten(own, inputs)
        with running(self._row):
            return own(**flat_inputs)

    def _has_plain_positions(self, inputs: Mapping[str, Any], boundaries: Boundaries) -> bool:
        """Say whether the call's positions only count each sequence's tokens. The model then works out its own."""
        if boundaries.positions is None or inputs["position_ids"].ndim != 2:
            return False
        given = np.broadcast_to(boundaries.positions, boundaries.real.shape)[boundaries.real]
        firsts = given - steps_within(boundaries.lengths)
        if counts_image_positions(self._backbone, has_media=True, has_cache=False):
            return bool((firsts == np.repeat(given[boundaries.starts[boundaries.real]], boundaries.lengths)).all())
        return bool((firsts == self._planner.position_offset).all())

    @torch.compiler.disable
    def _flatten(self, own: Callable[..., Any], inputs: Mapping[str, Any]) -> dict[str, Any]:
        rows, embeddings = self._rows, inputs.get("inputs_embeds")
        if self._row is not None or embeddings is None or embeddings.shape[:2] != rows.shape:
            raise ModelError("its text model does not get one embedding for each token")
        self._require_a_feature_for_each_placeholder()
        positions = inputs.get("position_ids")
        if positions is None:
            positions = torch.arange(rows.shape[1], device=embeddings.device)[None] + self._planner.position_offset
        positions = positions.expand(*positions.shape[:-2], *rows.shape)
        mask = inputs.get("attention_mask")
        masks = dict(mask) if isinstance(mask, Mapping) else {"": mask} if isinstance(mask, DeferredMask) else {}
        if not all(isinstance(each, DeferredMask) for each in masks.values()) or getattr(mask, "ndim", 2) != 2:
            raise ModelError("it builds its attention masks outside transformers' mask interface")

        tree = self._shared_prefixes(embeddings, positions, list(masks.values()))
        self._row = row = FlatRow(self._real, rows.lengths.tolist(), tree, embeddings.device)
        tokens = row.tokens_among(rows.real)
        dropped = (*BOUNDARY_INPUTS, "attention_mask", "logits_to_keep")
        marks = [each for each in inputs.values() if self._is_per_token(each) and each.dtype == torch.bool]
        flat = {name: value for name, value in inputs.items() if name not in dropped}
        for name in flat.keys() & {*inspect.signature(own).parameters, *TOKEN_TYPES}:  # It does not read other inputs.
            flat[name] = self._taken(name, flat[name], tokens, marks)
        if "position_ids" in self._planner.arguments:
            flat["position_ids"] = tokens.take(positions, positions.ndim - 2)
        ragged = {kind: each.on(row) for kind, each in masks.items()}
        row.was_separated = bool(ragged)  # Only our attention can read these masks.
        ones = torch.ones(1, row.size, dtype=torch.long, device=embeddings.device)
        return flat | {"attention_mask": ragged.get("", ragged) if ragged else ones}

    def _require_a_feature_for_each_placeholder(self) -> None:
        """Not every model counts them, and one that does not would give a row's image to the next."""
        placeholders = int((self._inputs["input_ids"] == self._backbone.config.image_token_id).sum())
        if self.feature_numbers is not None and len(self.feature_numbers) != placeholders:
            raise PadwiseError(
                f"This batch's images give {len(self.feature_numbers):,} features, for {placeholders:,} placeholders. "
                "If rows were cut, leave out the pixels of the images that they lost."
            )

    def _is_per_token(self, value: Any) -> bool:
        return torch.is_tensor(value) and value.shape[:2] == self._rows.shape

    def _taken(self, name: str, value: Any, tokens: Selection, marks: list[Tensor]) -> Any:
        """Take the flat row's part of an input that has a value for each token, or for each that `marks` marks."""
        if type(value) in (list, tuple):
            return type(value)(self._taken(name, each, tokens, marks) for each in value)
        if not torch.is_tensor(value) or not value.ndim:
            return value
        if self._is_per_token(value):
            return tokens.take(value)
        for mark in (each for each in marks if each.ndim == 2 and each.sum() == len(value)):
            numbers = mark.flatten().cumsum(0).view_as(mark) - 1
            return value[tokens.take(numbers)[tokens.take(mark)].to(value.device)]
        raise ModelError(f"its text model takes {name}, which does not say which sequence it belongs to")

    def _shared_prefixes(self, embeddings: Tensor, positions: Tensor, masks: list[DeferredMask]) -> PrefixTree | None:
        rows, planner = self._rows, self._planner
        if not planner.may_share(self._inputs, len(rows.lengths), int(positions.max())):
            return None
        given = [self._inputs[name] for name in self._inputs.keys() & self._per_token - {"position_ids"}]
        given = [each for each in given if self._is_per_token(each)]
        if any(each.ndim > 2 or each.is_floating_point() for each in given):
            return None
        # Tokens with other embeddings share nothing, whatever else is known of them.
        given += [*positions.reshape(-1, *rows.shape), embeddings[..., 0].detach().float().view(torch.int32)]
        tokens = np.column_stack([self._images_of_tokens(), *(on_host(each)[rows.real] for each in given)])
        if (ends := _ends_of_blocks(masks, rows.lengths)) is not None:
            tokens = np.column_stack([tokens, prefix_tree(tokens, rows.lengths).node_of[ends]])
        return planner.shared_prefixes(tokens, rows.lengths)

    def _images_of_tokens(self) -> Integers:
        """Give each token a number, which two placeholders have in common only if they get the same feature vector."""
        is_placeholder = on_host(self._inputs["input_ids"])[self._rows.real] == self._backbone.config.image_token_id
        numbers, count = np.full(len(is_placeholder), -1), int(is_placeholder.sum())
        numbers[is_placeholder] = np.arange(count) if self.feature_numbers is None else self.feature_numbers
        return numbers


def _ends_of_blocks(masks: list[DeferredMask], lengths: Integers) -> Integers | None:
    """For each token, find the last that it depends on, such as the end of its image. None if none looks ahead."""
    if not (masks := [each for each in masks if not each.is_causal]):
        return None
    ends = []
    for sequence, (start, length) in enumerate(zip(lengths.cumsum() - lengths, lengths.tolist(), strict=True)):
        columns = np.arange(length)
        reach = np.maximum.accumulate(np.max([columns, *(each.last_keys(sequence, length) for each in masks)], 0))
        block_ends = np.flatnonzero(reach == columns)
        ends.append(start + block_ends[np.searchsorted(block_ends, columns)])
    return np.concatenate(ends)
