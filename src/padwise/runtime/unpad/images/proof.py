"""The self-test for images. It is made of the first sequence with images that the model gets.

Only a processor can make a model's image arrays, and a loaded model need not have one.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedModel

from padwise.batch_keys import TOKEN_TYPES
from padwise.batching.alone import Gap, on_device
from padwise.batching.image_arrays import Arrays, ImageArrays
from padwise.batching.lengths import steps_within
from padwise.checkpoint.loaded.stand_in import without_dropout
from padwise.checkpoint.loading import quiet_transformers
from padwise.errors import ModelError
from padwise.runtime.unpad.boundaries import Boundaries, has, on_host
from padwise.runtime.unpad.current import running
from padwise.runtime.unpad.images.encoder import ImageEncoder

_Tokens = dict[str, NDArray[np.int64]]  # one sequence's ids and token types
_AFTER_IMAGE = 3  # tokens of the sample that are kept after its last placeholder, since they may close the image
_PADS = 5


class ImageProof:
    """Four sequences and their results alone: text, an image with two endings, and another image with one of those."""

    def __init__(
        self,
        backbone: PreTrainedModel,
        encoder: ImageEncoder,
        own: Callable[..., Any],
        inputs: Mapping[str, Any],
        boundaries: Boundaries,
        text_ids: Sequence[int],
    ) -> None:
        self._device, self._pad_id = inputs["input_ids"].device, text_ids[0]
        kind = self._device.type
        self._precision = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else backbone.dtype
        start = _first_with_images(inputs, boundaries, backbone.config.image_token_id)
        if (images := ImageArrays.of(encoder.arrays_in(inputs))) is None:
            raise ModelError("its arrays do not show where one image ends and the next begins")
        parts = encoder.take_images(
            iter(images.parts()), int((start["input_ids"] == backbone.config.image_token_id).sum())
        )
        mirrored: list[Arrays] = [{**part, images.pixels: part[images.pixels].flip(-1)} for part in parts]
        encoder.count_features(images.joined([parts[0], mirrored[0]], torch.cat))  # The encoder learns how to split.

        def followed_by(ids: Sequence[int], before: _Tokens) -> _Tokens:
            return {
                name: np.append(each, ids if name == "input_ids" else [0] * len(ids)) for name, each in before.items()
            }

        one, other, nothing = text_ids[1:6], text_ids[6:13], {name: each[:0] for name, each in start.items()}
        self._sequences = [followed_by(one, start), followed_by(other, nothing)]
        self._sequences += [followed_by(other, start), followed_by(one, start)]
        self._arrays = images.joined([*parts, *parts, *mirrored], torch.cat)
        alone = []
        for sequence, own_parts in zip(self._sequences, (parts, parts[:0], parts, mirrored), strict=True):
            tokens = on_device({name: each[None] for name, each in sequence.items()}, self._device)
            arrays = images.joined(own_parts, torch.cat) if own_parts else {}
            with running(None):
                alone.append(own(**tokens, **arrays, use_cache=False, return_dict=True).last_hidden_state[0])
        self._alone = torch.cat(alone)

    def require_equal(self, forward: Callable[[dict[str, Any]], torch.Tensor]) -> None:
        """Raise `ModelError` unless `forward` is right on a row with pads on its left, and a packed row."""
        lengths = np.array([len(each["input_ids"]) for each in self._sequences])
        width = int(lengths[1:].sum()) + _PADS
        real = np.stack([np.arange(width) >= width - lengths[0], np.arange(width) < width - _PADS])
        values = {name: np.concatenate([each[name] for each in self._sequences]) for name in self._sequences[0]}
        batch = {"attention_mask": real.astype(np.int64)}
        for name, each in (values | {"position_ids": steps_within(lengths)}).items():
            batch[name] = np.full(real.shape, self._pad_id if name == "input_ids" else 0)
            batch[name][real] = each
        states = forward(on_device(batch, self._device) | self._arrays)[torch.from_numpy(real)]
        for found, expected in zip(states.split(lengths.tolist()), self._alone.split(lengths.tolist()), strict=True):
            for part in (slice(None), slice(-_AFTER_IMAGE, None)):  # An image's many tokens could hide the text's.
                Gap.between(found[part], expected[part], self._precision).require_rounding("its results differ")


@contextmanager
def testing(model: PreTrainedModel) -> Iterator[None]:
    """Run without dropout or gradients, under the caller's autocast."""
    kind = model.device.type
    # A weight that autocast cached here would have no gradient in the call that follows.
    autocast = torch.autocast(
        kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), cache_enabled=False
    )
    with quiet_transformers(), without_dropout(model), torch.no_grad(), autocast:
        yield


def _first_with_images(inputs: Mapping[str, Any], boundaries: Boundaries, placeholder: int) -> _Tokens:
    """Return the first sequence that has images, up to just after its last."""
    tokens = {name: on_host(inputs[name])[boundaries.real] for name in ("input_ids", *TOKEN_TYPES) if has(inputs, name)}
    if not len(places := np.flatnonzero(tokens["input_ids"] == placeholder)):
        raise ModelError("the batch has images, and no placeholder for them")
    ends = boundaries.lengths.cumsum()
    sequence = np.searchsorted(ends, places[0], "right")
    end = min(places[places < ends[sequence]][-1] + 1 + _AFTER_IMAGE, ends[sequence])
    return {name: each[ends[sequence] - boundaries.lengths[sequence] : end] for name, each in tokens.items()}
