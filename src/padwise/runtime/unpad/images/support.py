"""`ImageSupport`: whether one model's batches with images can run as flat rows, as its self-test finds."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from padwise.batching.alone import sample_sequences
from padwise.checkpoint.spec import TokenSpec
from padwise.errors import PadwiseError, PadwiseWarning
from padwise.runtime.self_test import reason_for
from padwise.runtime.unpad.boundaries import Boundaries, has, has_cache, on_host, read_boundaries
from padwise.runtime.unpad.images.call import ImageCall
from padwise.runtime.unpad.images.encoder import ENCODE, ImageEncoder
from padwise.runtime.unpad.images.proof import ImageProof, testing
from padwise.runtime.unpad.planner import Planner
from padwise.transformers_compat import is_sharded

_TRIES = 3  # batches from which no self-test can be made. The fault may be the batch's, and not the model's.
_UNTESTED = "it was sharded before its self-test. Give it one batch with an image before it is sharded"


class ImageSupport:
    def __init__(self, planner: Planner, backbones: Sequence[PreTrainedModel], spec: TokenSpec) -> None:
        self._planner, self.backbone = planner, backbones[0]
        self._encoder = ImageEncoder(self.backbone, backbones[-1])
        special = [each for name, each in vars(self.backbone.config).items() if "_token_" in name]
        self._text_ids = [each for each in sample_sequences(spec, [64])[0].tolist() if each not in special]
        self._tries_left, self._problem = _TRIES, _UNTESTED

    @staticmethod
    def of(planner: Planner, backbones: Sequence[PreTrainedModel], spec: TokenSpec) -> "ImageSupport | None":
        """Return None unless the outermost backbone encodes images, and puts them in place of placeholders."""
        outer = backbones[0]
        takes_images = hasattr(outer, ENCODE) and isinstance(getattr(outer.config, "image_token_id", None), int)
        return ImageSupport(planner, backbones, spec) if takes_images and len(backbones) > 1 else None

    def takes(self, inputs: Mapping[str, Any]) -> bool:
        """Say whether the call has ids and images, and no other media."""
        media = self._planner.media_in(inputs)
        return bool(media) and has(inputs, "input_ids") and set(media) <= set(self._encoder.arguments)

    def plan(self, own: Callable[..., Any], inputs: Mapping[str, Any]) -> ImageCall | None:
        """Plan a call of the backbone that it `takes`, or return None for the model's own path."""
        planner, boundaries = self._planner, read_boundaries(inputs)
        if boundaries is None or not boundaries.real.any() or has_cache(inputs):
            return None
        if boundaries.is_packed:
            planner.require_one_adapter(len(boundaries.real))
        elif not planner.can_drop_pads(inputs, boundaries):
            return None
        if (on_host(inputs["input_ids"])[~boundaries.real] == self.backbone.config.image_token_id).any():
            return None  # A masked image still takes its features.
        # More passes on one rank than on another would pair the wrong layers' collectives.
        if self._tries_left and not is_sharded(planner.model):
            self._test(own, inputs, boundaries)
        if not self._problem:
            return ImageCall(planner, self.backbone, self._encoder, inputs, boundaries)
        failure = f"{type(planner.model).__name__} cannot keep sequences with images apart: {self._problem}."
        if boundaries.is_packed:
            raise PadwiseError(f"{failure} Give each sequence a row of its own, in a padded batch.")
        warnings.warn(f"{failure} Batches with images keep their pads.", PadwiseWarning, stacklevel=1)
        return None

    def _test(self, own: Callable[..., Any], inputs: Mapping[str, Any], boundaries: Boundaries) -> None:
        def forward(batch: dict[str, Any]) -> Tensor:
            of_batch = read_boundaries(batch)
            assert of_batch is not None
            output, row = ImageCall(self._planner, self.backbone, self._encoder, batch, of_batch).run(own)
            states: Tensor = row.tokens.put_back(output.last_hidden_state[0])
            return states

        proof = None
        try:
            with testing(self._planner.model):
                proof = ImageProof(self.backbone, self._encoder, own, inputs, boundaries, self._text_ids)
                proof.require_equal(forward)
        except Exception as error:  # our finding, or the model's own code
            self._problem = reason_for(error)
        else:
            self._problem = ""
        self._tries_left = 0 if proof else self._tries_left - 1
