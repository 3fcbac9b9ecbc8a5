"""What the processor and the model derive from a batch's ids: its placeholders' number, token types and positions."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from padwise.audit.measure.batch.parsed_batch import ParsedBatch, among
from padwise.audit.measure.model.images import BlankImage, blank_image
from padwise.batch_keys import IGNORE_INDEX, MEDIA_SHAPES, TOKEN_TYPES
from padwise.batching.image_arrays import ImageArrays
from padwise.batching.padding import Layout
from padwise.checkpoint.architecture import has_image_positions, modeling_source
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.loading import quiet_transformers
from padwise.checkpoint.settings import image_id
from padwise.checkpoint.spec import TokenSpec
from padwise.errors import PadwiseError, first_line
from padwise.records.unpacking import Flags

_MASKS_BY_TYPE = re.compile("block_sequence_ids|token_type_ids_mask_function")
_OTHER_SIZE = (448, 112)


@dataclass(frozen=True)
class ImageDifferences:
    """How a batch with images differs from what is derived. A text in place of a result says why there is none."""

    placeholders: int | str | None = None  # how many its images need
    unlike_grids: Flags | None = None  # runs of placeholders that are not as long as their images' features
    missing_types: tuple[str, ...] = ()
    wrong_types: Mapping[str, Flags] = field(default_factory=dict)
    wrong_positions: Flags | str | None = None


class ImageReference:
    def __init__(self, checkpoint: Checkpoint, spec: TokenSpec) -> None:
        self._checkpoint, self._spec, self._id = checkpoint, spec, image_id(checkpoint)
        self._has_axes = has_image_positions(checkpoint.config)

    def compare(self, batch: ParsedBatch, taken: list[str] | None, *, is_unpadded: bool) -> ImageDifferences:
        """`taken` are the token types that the script's model names, which differ between versions of transformers."""
        is_image = batch.ids == self._id
        if batch.is_from_file:
            return ImageDifferences()
        if not batch.has_media or not is_image.any():
            return ImageDifferences(wrong_types=self._untyped_answers(batch))
        names = self._type_names if taken is None else taken
        counts = self._counts_by_grid(batch)
        has_positions = batch.positions is not None or batch.axes is not None
        is_replaced = is_unpadded and batch.axes is None  # by `unpad`, with the model's own
        needs_types = self._masks_by_type or (self._has_axes and (is_replaced or not has_positions))
        wrong = {name: self._wrong_types(batch, name) for name in names if name in batch.others}
        return ImageDifferences(
            self._count_by_processor(batch) if counts is None else int(counts.sum()),
            None if counts is None else _unlike(is_image, counts),
            tuple(names) if needs_types and not wrong else (),
            {name: flags for name, flags in wrong.items() if flags.any() and (needs_types or self._has_axes)},
            self._wrong_positions(batch) if self._has_axes and has_positions and not is_replaced else None,
        )

    @cached_property
    def _blank(self) -> BlankImage | str:
        return blank_image(self._checkpoint, self._spec) or "the model has no processor"

    @cached_property
    def _source(self) -> str:
        return modeling_source(self._checkpoint.config) if self._checkpoint.config else ""

    @property
    def _type_names(self) -> list[str]:
        return [name for name in TOKEN_TYPES if re.search(rf"\b{name}: ", self._source)][-1:]

    @property
    def _masks_by_type(self) -> bool:
        """Whether an image's tokens attend to each other in both directions, which only the token types tell it."""
        text = self._checkpoint.config.get_text_config() if self._checkpoint.config else None
        return bool(_MASKS_BY_TYPE.search(self._source)) and getattr(text, "use_bidirectional_attention", 0) is not None

    def _counts_by_grid(self, batch: ParsedBatch) -> NDArray[np.int64] | None:
        vision = getattr(self._checkpoint.config, "vision_config", None)
        grid, merged = batch.others.get("image_grid_thw"), getattr(vision, "spatial_merge_size", None)
        return None if grid is None or not merged else np.prod(grid, 1) // merged**2

    def _count_by_processor(self, batch: ParsedBatch) -> int | str:
        if isinstance(blank := self._blank, str):
            return blank
        try:
            if (sizes := batch.others.get("image_sizes")) is not None and "batch_num_images" not in batch.others:
                expansions = (blank.expand.of_blank((width, height)) for height, width in sizes.tolist())
                return sum(blank.ids_of(each).count(self._id or 0) for each in expansions)
            shares = set()
            for each in (blank.expand.blank, blank.expand.of_blank(_OTHER_SIZE)):
                images = ImageArrays.of(each.arrays)
                shares.add(blank.ids_of(each).count(self._id or 0) / len(images) if images else None)
        except PadwiseError as error:
            return first_line(error)
        if len(shares) > 1 or (share := shares.pop()) is None or batch.image_count is None:
            return "only the model can say how many features these images have. Pass run=True"
        return round(share * batch.image_count)

    def _wrong_types(self, batch: ParsedBatch, name: str) -> Flags:
        """Flag the placeholders and the plain text that have another type than the processor gives them."""
        types, real = batch.others[name], ~batch.pads
        if types.shape != batch.ids.shape:
            return real
        plain, of_image, is_text, types_the_answer = (
            0,
            1,
            ~among(batch.ids, batch.roles.special | batch.roles.media),
            False,
        )
        if not isinstance(blank := self._blank, str) and name in blank.expand.blank.token_types:
            (plain, (core, *_)), ids = blank.expand.blank.token_types[name], np.array(blank.ids)
            of_image = int(core[ids == self._id][0]) if self._id in ids else 1
            is_text &= ~np.isin(batch.ids, ids[core != plain])
            types_the_answer = blank.expand.blank.types_the_answer
        if types_the_answer:  # A token of the prompt's type is seen by all the others.
            is_trained = np.zeros_like(real) if batch.labels is None else batch.labels != IGNORE_INDEX
            return np.asarray(real & is_trained & (types == plain))
        return np.asarray(real & np.where(batch.ids == self._id, types != of_image, is_text & (types != plain)))

    def _untyped_answers(self, batch: ParsedBatch) -> dict[str, Flags]:
        """A model that reads its prompt both ways needs token types for text too, or it sees its own answer."""
        name = "token_type_ids"
        if batch.labels is None or not batch.is_trained or name not in self._type_names:
            return {}
        if isinstance(blank := self._blank, str) or not blank.expand.blank.types_the_answer:
            return {}
        flags = self._wrong_types(batch, name) if name in batch.others else batch.labels != IGNORE_INDEX
        return {name: flags} if flags.any() else {}

    def _wrong_positions(self, batch: ParsedBatch) -> Flags | str | None:
        """Flag the tokens whose positions, counted from their sequence's first, are not the model's own."""
        real, is_image = ~batch.pads, batch.ids == self._id
        if batch.axes is None:  # One number for each token cannot say where in its image a token is.
            return np.asarray(is_image & np.roll(is_image, 1, 1))
        if "video_grid_thw" in batch.others or find_spec("torch") is None:
            return "positions on three axes are compared only for images, and with torch"
        layout = Layout.of([len(columns) for _, columns in batch.sequences], "right")
        ids = layout.pad([batch.ids[real]], 0)
        arrays = {name: batch.others[name] for name in MEDIA_SHAPES if name in batch.others}
        arrays |= {"input_ids": ids, "attention_mask": layout.mask(), "mm_token_type_ids": (ids == self._id) * 1}
        try:
            derived = self._derive_positions(arrays)[:, layout.mask() == 1]
        except Exception as error:  # the model's own code, on placeholders that do not fit
            return f"the model cannot work out the positions ({first_line(error)})"
        shifts = batch.axes[-len(derived) :, real] - derived
        firsts = np.repeat(shifts[0, layout.lengths.cumsum() - layout.lengths], layout.lengths)
        wrong = np.zeros_like(real)
        wrong[real] = (shifts != firsts).any(0)
        return wrong

    def _derive_positions(self, arrays: Mapping[str, NDArray[Any]]) -> NDArray[np.int64]:
        import torch

        named = inspect.signature(self._get_rope_index).parameters
        derived = self._get_rope_index(**{name: torch.tensor(each) for name, each in arrays.items() if name in named})
        return np.asarray(derived[0], np.int64)

    @cached_property
    def _get_rope_index(self) -> Any:
        """The model's own method. It reads no weight, so a model with none will do."""
        import torch
        from transformers import AutoModelForImageTextToText

        if (model := self._checkpoint.core_model) is None:
            with quiet_transformers(), torch.device("meta"):
                model = AutoModelForImageTextToText.from_config(self._checkpoint.config)
        return next(each.get_rope_index for each in model.modules() if hasattr(each, "get_rope_index"))


def _unlike(is_image: Flags, counts: NDArray[np.int64]) -> Flags | None:
    """Flag the start of each run of placeholders that is not as long as its image's features are many."""
    edges = np.diff(np.pad(is_image, ((0, 0), (1, 1))).astype(int))
    starts, ends = np.argwhere(edges == 1), np.argwhere(edges == -1)
    if len(starts) != len(counts):
        return None
    flags = np.zeros_like(is_image)
    flags[tuple(starts[(ends - starts)[:, 1] != counts].T)] = True
    return flags
