"""The self-test: prove on the model itself that a sequence in a flat row gets the result that it gets alone."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from padwise.batching.alone import Alone, Batch, Gap, on_device, sample_sequences
from padwise.batching.blank_weights import self_testing
from padwise.batching.flat import boundary_inputs
from padwise.batching.padding import Layout, choose_pad_id, model_inputs
from padwise.batching.spans import short_spans
from padwise.checkpoint.spec import TokenSpec
from padwise.errors import ModelError, raise_if_out_of_memory, suppress_unless_out_of_memory
from padwise.runtime.unpad.current import running

_Proof = TypeVar("_Proof")

_LENGTHS = (5, 9, 9, 3)
_WATCHED = slice(5, 14)  # the second sequence, which has a neighbour on each side
_COMMON = 6  # how many tokens the third has in common with it


class Proof:
    """The self-test of one model. It is made before the model is changed, since it takes its references then."""

    def __init__(self, model: PreTrainedModel, spec: TokenSpec) -> None:
        self._model, self._backbone = model, model.base_model
        sequences = sample_sequences(spec, _LENGTHS)
        if (mask_id := getattr(model.config, "mask_token_id", -1)) in range(spec.embedding_rows or 0):
            sequences[0][::2] = mask_id  # some embeddings are scaled by the share of these in their row
        sequences[2][:_COMMON] = sequences[1][:_COMMON]
        positions = boundary_inputs(_LENGTHS, (1, -1), spec.position_offset)["position_ids"]
        self._flat = {"input_ids": np.concatenate(sequences)[None], "position_ids": positions}
        self._padded = model_inputs(spec, Layout.of(_LENGTHS, "left"), sequences, choose_pad_id(spec))
        with torch.no_grad():
            self._alone = Alone(lambda batch: self._run(batch)[0], sequences, model.dtype)
            before = self._run(self._padded)
            self._padded_before = before[0][self._padded["attention_mask"] == 1]
            self._pooled_alone = None
            if "pooler_output" in before:
                self._pooled_alone = Alone(lambda batch: self._run(batch).pooler_output, sequences, model.dtype)

    def require_separation(self) -> bool:
        """Raise `ModelError` unless flat and padded batches are right, and return whether the model is causal."""
        middle = _WATCHED.start + _COMMON
        states, reached = self._reach(slice(_WATCHED.start, middle))
        from_later = self._reach(slice(middle, _WATCHED.stop))[1]
        # Where no gradient passes between tokens at all, its absence in one direction proves nothing.
        is_causal = bool(from_later[:middle].any()) and not reached[middle:].any()
        reached |= from_later
        if reached[: _WATCHED.start].any() or reached[_WATCHED.stop :].any():
            raise ModelError(
                "a layer outside attention, such as a recurrence or a convolution, mixes neighbouring tokens"
            )
        Gap.between(states, self._alone.outputs, self._model.dtype).require_rounding("its results differ")
        self._require_padded()
        with torch.no_grad(), running(None):
            padded = self._run(self._padded)[0][self._padded["attention_mask"] == 1]
        Gap.between(padded, self._padded_before, self._model.dtype).require_rounding("its padded results change")
        return is_causal

    def shares_rightly(self) -> bool:
        """Say whether shared prefixes change no result. Sharing must be on."""
        with suppress_unless_out_of_memory():  # our error or the model's. It is right without sharing
            self._require_padded()
            with torch.no_grad():
                states = self._run(self._flat)[0][0]
            Gap.between(states, self._alone.outputs, self._model.dtype).require_rounding("its results differ")
            return True
        return False

    @torch.no_grad()
    def _require_padded(self) -> None:
        """Test a batch with no positions, in which two rows begin alike."""
        batch = {name: self._padded[name] for name in ("input_ids", "attention_mask")}
        self._alone.gap(batch).require_rounding("its results differ")
        if self._pooled_alone:
            self._pooled_alone.gap(batch).require_rounding("its pooled results differ")

    def _run(self, batch: Batch) -> Any:
        return self._backbone(**on_device(batch, self._model.device), use_cache=False, return_dict=True)

    def _reach(self, tokens: slice) -> tuple[Tensor, Tensor]:
        """Return the states, and which tokens get a gradient from these. That is exact in any precision."""
        embedded: list[Tensor] = []

        def watch(_: Any, __: Sequence[Any], output: Tensor) -> Tensor:
            embedded.append(output.detach().requires_grad_())
            return embedded[-1].clone()

        with self._model.get_input_embeddings().register_forward_hook(watch):
            states = self._run(self._flat)[0][0]
        # Not a plain sum, which a final layer norm makes constant.
        weights = torch.linspace(-1, 1, states.shape[-1], device=states.device)
        (gradient,) = torch.autograd.grad((states[tokens] * weights).mean(), embedded[0])
        return states.detach(), (gradient[0].abs() > 0).any(-1)


@contextmanager
def proving(model: PreTrainedModel, take_references: Callable[[], _Proof]) -> Iterator[_Proof]:
    """Yield a proof, with the model ready for a self-test and, if it can, with windows that the samples reach past."""
    with torch.inference_mode(False), self_testing(model), torch.enable_grad(), ExitStack() as shortened:
        shortened.enter_context(short_spans(model))
        try:
            proof = take_references()
        except Exception as error:  # one of those settings also gave a weight its shape
            raise_if_out_of_memory(error)
            shortened.close()
            proof = take_references()
        yield proof
