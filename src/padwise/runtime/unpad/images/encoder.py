"""A model's image encoder, wrapped so that it encodes each distinct image of a call once."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from padwise.batch_keys import NOT_FOR_THE_MODEL, PER_TOKEN
from padwise.batching.image_arrays import Arrays, ImageArrays
from padwise.batching.lengths import steps_within
from padwise.errors import ModelError
from padwise.runtime.unpad.current import current, running
from padwise.runtime.unpad.planner import adds_noise

ENCODE = "get_image_features"  # the method by which a multimodal backbone encodes its images
_FEATURES = "pooler_output"  # the field of its output that takes the placeholders' places
_TOWER_STATES = ("last_hidden_state", "hidden_states", "attentions")  # which no text model reads


class ImageEncoder:
    def __init__(self, backbone: nn.Module, text_model: nn.Module) -> None:
        self._backbone, self._text_model = backbone, text_model
        parameters = inspect.signature(getattr(backbone, ENCODE)).parameters.values()
        self.arguments = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        self._can_split = False  # An output for several images has shown which features are whose.

    def arrays_in(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Pick the arrays that describe images. Some collators leave a table of sizes as a list."""
        given = {name: inputs[name] for name in self.arguments if name in inputs}
        return {name: each for name, value in given.items() if (each := _as_array(name, value)) is not None}

    def count_features(self, arrays: Arrays) -> int:
        return _count(self._encode(getattr(self._backbone, ENCODE), **arrays, return_dict=True).pooler_output)

    def take_images(self, parts: Iterator[Arrays], placeholders: int) -> list[Arrays]:
        """Take as many images from `parts` as fill that many placeholders. Raises `ModelError` if none do exactly."""
        taken = []
        while placeholders > 0 and (part := next(parts, None)) is not None:
            taken.append(part)
            placeholders -= self.count_features(part)
        if placeholders:
            raise ModelError("the features of the batch's images do not match their placeholders")
        return taken

    @contextmanager
    def encoding_once(self) -> Iterator[None]:
        """In the block, the backbone encodes each distinct image once."""
        attributes = vars(self._backbone)
        earlier = attributes.get(ENCODE)
        attributes[ENCODE] = partial(self._encode, getattr(self._backbone, ENCODE))
        try:
            yield
        finally:
            attributes.pop(ENCODE, None)
            attributes.update({ENCODE: earlier} if earlier else {})

    @partial(torch.compiler.disable, recursive=False)
    def _encode(self, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        inputs, call = dict(zip(self.arguments, args, strict=False), **kwargs), current.image_call
        images, sources = self._distinct(inputs)
        with running(None):
            output = own(**inputs | dict(images.arrays if images else {}))
            features = _split(getattr(output, _FEATURES, None), images) if images else None
            if images is None or features is None:
                self._can_split = False
                output = output if images is None or len(images) == len(sources) else own(**inputs)
                if call and (whole := getattr(output, _FEATURES, None)) is not None:
                    call.feature_numbers = np.arange(_count(whole))
                return output
        self._can_split |= len(images) > 1
        if call:
            call.feature_numbers = _feature_numbers(list(map(_count, features)), sources)
        return output if len(images) == len(sources) else _repeated_output(output, images, sources)

    @torch.compiler.disable
    def _distinct(self, inputs: Mapping[str, Any]) -> tuple[ImageArrays | None, list[int]]:
        """Return the images to encode, and for each image of the call, which of those it is."""
        arrays = self.arrays_in(inputs)
        others = inputs.keys() - {*arrays, *PER_TOKEN, *NOT_FOR_THE_MODEL}  # such as boundaries that were worked out
        has_others = any(torch.is_tensor(inputs[name]) and inputs[name].ndim for name in others)
        if has_others or (images := ImageArrays.of(arrays)) is None:
            return None, []
        parts, every = images.parts(), list(range(len(images)))
        if not self._can_split or images.arrays[images.pixels].requires_grad or self._depends_on_batch():
            return images, every
        firsts = _first_copies(parts, images.pixels)
        if firsts == every:
            return images, every
        distinct = sorted(set(firsts))
        once = ImageArrays.of(images.joined([parts[index] for index in distinct], torch.cat))
        return (once, list(map(distinct.index, firsts))) if once and len(once) == len(distinct) else (images, every)

    def _depends_on_batch(self) -> bool:
        """Say whether two copies of an image would get different features, or change those of the others."""
        modules = set(self._backbone.modules()) - set(self._text_model.modules())
        return adds_noise(modules) or any(each.training and "BatchNorm" in type(each).__name__ for each in modules)


def _as_array(name: str, value: Any) -> Any:
    if isinstance(value, list | tuple) and value and "layer" not in name:
        return torch.as_tensor(np.array(value)) if all(np.ndim(each) <= 1 for each in value) else None
    return value if torch.is_tensor(value) and value.ndim else None


def _first_copies(parts: Sequence[Arrays], pixels: str) -> list[int]:
    """For each image, find the first that equals it."""
    sums = torch.stack([part[pixels].flatten()[:: part[pixels].numel() // 64 + 1].float().sum() for part in parts])
    alike: dict[float, list[int]] = defaultdict(list)
    firsts: list[int] = []
    for index, (part, total) in enumerate(zip(parts, sums.tolist(), strict=True)):
        earlier = (each for each in alike[total] if all(torch.equal(part[name], parts[each][name]) for name in part))
        firsts.append(next(earlier, index))
        if firsts[-1] == index:
            alike[total].append(index)
    return firsts


def _split(features: Any, images: ImageArrays) -> list[Any] | None:
    """Split a tensor, or a list of tensors, into a part for each image. Returns None if that cannot be done."""
    if not isinstance(features, Tensor | list | tuple) or (shares := images.shares_of(len(features))) is None:
        return None
    if isinstance(features, Tensor):
        return list(features.split(shares.tolist()))
    return [features[end - share : end] for share, end in zip(shares, shares.cumsum(), strict=True)]


def _count(features: Any) -> int:
    return features.shape[:-1].numel() if isinstance(features, Tensor) else sum(map(_count, features))


def _feature_numbers(counts: Sequence[int], sources: Sequence[int]) -> NDArray[np.int64]:
    """Number the feature vectors of a call, in order. Copies of one vector get the same number."""
    sizes = np.array(counts, np.int64)
    firsts: NDArray[np.int64] = np.repeat((sizes.cumsum() - sizes)[sources], sizes[sources])
    return firsts + steps_within(sizes[sources])


@torch.compiler.disable
def _repeated_output(output: Any, images: ImageArrays, sources: Sequence[int]) -> Any:
    def repeated(features: Any) -> Any:
        if (parts := _split(features, images)) is None:
            return None
        if isinstance(features, Tensor):
            return torch.cat([parts[index] for index in sources])
        return type(features)(each for index in sources for each in parts[index])

    values: dict[str, Any] = dict.fromkeys(output)
    for name in output.keys() - _TOWER_STATES:
        # A list in any other field has features for each of several layers.
        is_by_layer = name != _FEATURES and isinstance(output[name], list | tuple)
        values[name] = list(map(repeated, output[name])) if is_by_layer else repeated(output[name])
    result = type(output)(**values)
    if _FEATURES not in output:  # Some models set them later, as a plain attribute.
        result.pooler_output = repeated(output.pooler_output)
    return result
