"""Measure whether masked pads change a loaded model's results.

They do through a convolution or a recurrence, through windows and chunks that count columns, and through attention that
keeps its top k keys: among keys with equal scores, `torch.topk` chooses by the width of the batch.
"""

from bisect import bisect_left
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from padwise.batching.alone import Alone, Batch, on_device, sample_sequences
from padwise.batching.blank_weights import self_testing
from padwise.batching.pad_limits import PadLimits, Place
from padwise.batching.padding import Side
from padwise.batching.spans import SHORT_SPAN, short_spans, span_sizes
from padwise.checkpoint.loaded.stand_in import CopyingBeforeWrites, stand_in
from padwise.checkpoint.spec import TokenSpec
from padwise.errors import ModelError, suppress_unless_out_of_memory
from padwise.transformers_compat import is_sharded, plain_attention

_WIDTH, _SHORT, _FEW_PADS = 27, 3, 5  # One sample is short, and the other has few pads.
_TIE_LENGTH = 61
# Past these many columns a model attends differently, and it counts pads among them.
_COLUMN_LIMITS = ("attention_chunk_size", "floor_scale")


def measure_pad_limits(model: PreTrainedModel, spec: TokenSpec, places: Collection[Place], pad_id: int) -> PadLimits:
    """Return the limits of batches with pads at these places. A model that cannot be run has those of its config."""
    architecture = spec.architecture
    limits = PadLimits.of(model.config, architecture.name)
    if is_sharded(model):
        return limits
    # The model's own code may refuse the samples, which says nothing of its pads.
    with (
        suppress_unless_out_of_memory(),
        self_testing(model),
        plain_attention(model),
        torch.no_grad(),
        CopyingBeforeWrites(),
    ):
        # Longer batches run on layers that no short sample reaches.
        if swapped_up_to := _longest_on_other_layers(model, spec):
            limits = replace(limits, safe_widths=dict.fromkeys(places, swapped_up_to))
        if architecture.kind == "encoder-decoder":
            return limits
        probe = _PadTest(stand_in(model), spec, pad_id, min(_WIDTH, limits.rope_limit or _WIDTH))
        limits = replace(limits, safe_widths={**limits.safe_widths, **probe.safe_widths(places)})
        return replace(limits, top_k_budget=probe.top_k_budget())
    return limits


def widest_padded_batch(model: PreTrainedModel, spec: TokenSpec, side: Side, pad_id: int) -> float:
    """Return the most columns in which pads on this side change no result, by the config and by a self-test."""
    stated, measured = PadLimits.of(model.config, None), measure_pad_limits(model, spec, [side], pad_id)
    widths = [getattr(model.config.get_text_config(), key, None) for key in _COLUMN_LIMITS]
    widths += [stated.rope_limit, stated.top_k_budget, measured.top_k_budget, measured.safe_widths.get(side)]
    return min((each for each in widths if isinstance(each, int)), default=float("inf"))


class _StopAtFirstProduct(TorchFunctionMode):
    """A mode that ends a call once it has shown which layers it would run on."""

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if func is nn.functional.linear:
            raise ModelError("the call has reached its layers")
        return func(*args, **kwargs or {})


def _longest_on_other_layers(model: PreTrainedModel, spec: TokenSpec) -> int:
    """Return the length up to which the model swaps in other layers, as BigBird does full attention. Mostly 0."""

    def keeps_layers(length: int) -> bool:
        twin = stand_in(model)
        twin = twin.get_encoder() if spec.architecture.kind == "encoder-decoder" else twin.base_model
        layers, (ids,) = list(twin.modules()), sample_sequences(spec, [length])
        with suppress_unless_out_of_memory(), _StopAtFirstProduct():
            twin.forward(input_ids=torch.from_numpy(ids[None]).to(model.device))
        return list(twin.modules()) == layers

    return 0 if keeps_layers(1) else bisect_left(range(1, (spec.context_length or _WIDTH) + 1), True, key=keeps_layers)


class _PadTest:
    def __init__(self, model: PreTrainedModel, spec: TokenSpec, pad_id: int, width: int) -> None:
        self._model, self._spec, self._pad_id, self._width = model, spec, pad_id, width
        self._spans = span_sizes(model)
        # A model in 8 bits may round its activations by the whole batch's range, with or without pads.
        self._precision = torch.bfloat16 if getattr(model, "is_quantized", False) else model.dtype

    def safe_widths(self, places: Collection[Place]) -> dict[Place, int]:
        """For each place at which pads matter, return 0 or the size of the shortest span past which they do."""
        widths = dict.fromkeys(self._where_pads_matter(places, min([self._width, *self._spans])), 0)
        for size in self._spans:
            # A span may also give a weight its shape, and the model then fails.
            with suppress_unless_out_of_memory(), short_spans(self._model, size):
                widths |= dict.fromkeys(self._where_pads_matter(set(places) - set(widths), self._width), size)
        return widths

    def top_k_budget(self) -> int | None:
        """Return the length past which attention chooses among keys that tie, or None if it never does."""
        for size in self._spans:
            with suppress_unless_out_of_memory(), short_spans(self._model, size):
                if min(self._tied_choices(), default=size) <= SHORT_SPAN:
                    return size
        return min(self._tied_choices(), default=None)

    def _where_pads_matter(self, places: Collection[Place], width: int) -> list[Place]:
        if not places:
            return []
        sequences = sample_sequences(self._spec, (_SHORT, max(width - _FEW_PADS, _SHORT + 1)))
        alone = Alone(self._outputs, sequences, self._precision)
        found = []
        for place in places:
            real = np.stack([_real_columns(place, len(ids), width) for ids in sequences])
            batch = {"input_ids": np.full(real.shape, self._pad_id), "attention_mask": real.astype(np.int64)}
            batch["input_ids"][real] = np.concatenate(sequences)
            if self._spec.architecture.takes_positions:
                batch["position_ids"] = np.maximum(real.cumsum(1) - 1, 0) + self._spec.position_offset
            if not alone.gap(batch).is_rounding:
                found.append(place)
        return found

    def _tied_choices(self) -> list[int]:
        """Return the k of each top-k over a sequence's keys in which scores tie."""
        length = min(_TIE_LENGTH, self._spec.context_length or _TIE_LENGTH)
        (ids,) = sample_sequences(self._spec, [length])
        ids[1::4] = ids[0]  # A score may depend on nothing but the key's id.
        with _TopKWatch() as whole:
            self._outputs({"input_ids": ids[None]})
        if not whole.tied:
            return []
        with _TopKWatch() as half:  # A router's top-k has as many candidates at any length.
            self._outputs({"input_ids": ids[None, : length // 2]})
        return [k for k, candidates in whole.tied if (k, candidates) not in half.calls]

    def _outputs(self, batch: Batch) -> Tensor:
        model = self._model
        forward = model.forward if model.can_generate() else model.base_model.forward
        return torch.as_tensor(forward(**on_device(batch, model.device))[0])


def _real_columns(place: Place, length: int, width: int) -> NDArray[np.bool_]:
    before = {"left": 0, "between": length // 2, "right": length}[place]
    return np.repeat([True, False, True], [before, width - length, length - before])


class _TopKWatch(TorchFunctionMode):
    """A record of the k and the number of candidates of each top-k, and which of them had to choose among ties."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: set[tuple[int, int]] = set()
        self.tied: set[tuple[int, int]] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in (torch.topk, Tensor.topk):
            self._record(*args, **kwargs or {})
        return func(*args, **kwargs or {})

    def _record(self, input: Tensor, k: int, dim: int = -1, *_: Any, **__: Any) -> None:
        call = int(k), input.shape[dim]
        self.calls.add(call)
        if input.is_floating_point():
            scores = input.movedim(dim, -1).sort().values
            is_open = scores.abs() < torch.finfo(scores.dtype).max / 2  # neither masked nor forced
            # One score of 0 shows a ReLU, which leaves many keys at 0 in a sequence of real length.
            ties = is_open & ((scores == 0) | (scores == scores.roll(1, -1)))
            if (ties.any(-1) & (is_open.sum(-1) > k)).any():
                self.tied.add(call)
