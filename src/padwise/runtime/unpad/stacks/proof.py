"""The self-tests of an encoder-decoder: prove that a sequence in a padded batch gets the result that it gets alone."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from padwise.batch_keys import IGNORE_INDEX
from padwise.batching.alone import Gap, on_device, sample_sequences
from padwise.batching.pad_limits import Place
from padwise.batching.padding import Layout, Side, choose_pad_id
from padwise.checkpoint.spec import TokenSpec
from padwise.errors import ModelError, suppress_unless_out_of_memory
from padwise.runtime.unpad.stack import MEMORY, MEMORY_MASK, takes

_LENGTHS, _MEMORY_LENGTHS = (5, 9, 9, 3), (4, 2, 7, 7)
_WATCHED = 1  # the sequence whose gradient is followed


class StackProof:
    """It is made before the stack is changed, since it takes its references then."""

    def __init__(self, stack: PreTrainedModel, spec: TokenSpec, *, is_decoder: bool) -> None:
        self._stack, self._pad_id = stack, choose_pad_id(spec)
        self._sequences, self._memory = sample_sequences(spec, _LENGTHS), None
        if is_decoder:
            width = (
                getattr(stack.config, "cross_attention_hidden_size", None) or stack.get_input_embeddings().embedding_dim
            )
            values = torch.randn(len(_LENGTHS), max(_MEMORY_LENGTHS), width, generator=torch.Generator().manual_seed(0))
            self._memory = values.to(stack.device, stack.dtype).requires_grad_()
        # A decoder of speech takes no mask for its memory, whose rows are all as long.
        self._has_memory_mask = takes(stack, MEMORY_MASK)
        self._memory_lengths = _MEMORY_LENGTHS if self._has_memory_mask else [max(_MEMORY_LENGTHS)] * len(_LENGTHS)
        with torch.no_grad():
            self._alone = torch.cat([self._run_alone(index) for index in range(len(_LENGTHS))])

    @torch.no_grad()
    def harmful_pads(self) -> list[Place]:
        """Return the sides on which pads change the results of the stack's own path."""
        sides: list[Side] = ["left", "right"]
        places: list[Place] = [side for side in sides if not self._gap(*self._run_padded(side)).is_rounding]
        return [*places, "between"] if places else []

    def require_separation(self) -> None:
        embedded: list[Tensor] = []

        def watch(_: Any, __: Any, output: Tensor) -> Tensor:
            embedded.append(output.detach().requires_grad_())
            return embedded[-1].clone()

        with self._stack.get_input_embeddings().register_forward_hook(watch):
            states, real = self._run_padded("left")
        self._gap(states, real).require_rounding("its results differ")
        if len(embedded) > 1:  # The sequences ran one by one.
            return
        # A gradient shows a leak exactly, in any precision. A final layer norm would make a plain sum constant.
        weights = torch.linspace(-1, 1, states.shape[-1], device=states.device)
        sources = [*embedded, *([] if self._memory is None else [self._memory])]
        for gradient in torch.autograd.grad((states[_WATCHED] * weights).mean(), sources):
            if gradient[:_WATCHED].any() or gradient[_WATCHED + 1 :].any():
                raise ModelError("a layer mixes the tokens of neighbouring sequences")

    def _gap(self, states: Tensor, real: Tensor) -> Gap:
        return Gap.between(states[real], self._alone, self._stack.dtype)

    def _run_alone(self, index: int) -> Tensor:
        memory = {} if self._memory is None else {MEMORY: self._memory[index, None, : self._memory_lengths[index]]}
        return self._run(input_ids=self._tensor(self._sequences[index][None]), **memory)[0]

    def _run_padded(self, side: Side) -> tuple[Tensor, Tensor]:
        layout = Layout.of(_LENGTHS, side)
        inputs = {"input_ids": self._tensor(layout.pad(self._sequences, self._pad_id))}
        inputs["attention_mask"] = self._tensor(layout.mask())
        if self._memory is not None:
            inputs[MEMORY] = self._memory
        if self._memory is not None and self._has_memory_mask:
            inputs[MEMORY_MASK] = self._tensor(Layout.of(_MEMORY_LENGTHS, "right").mask())
        return self._run(**inputs), inputs["attention_mask"] != 0

    def _run(self, **inputs: Tensor) -> Tensor:
        options = {} if self._memory is None else {"use_cache": False}
        states: Tensor = self._stack(**inputs, **options, return_dict=True)[0]
        return states

    def _tensor(self, values: Any) -> Tensor:
        return torch.from_numpy(np.asarray(values)).to(self._stack.device)


@torch.no_grad()
def hides_pad_ids(model: PreTrainedModel, spec: TokenSpec) -> bool:
    """Say whether the model, given labels with a gap and no mask, makes its decoder a mask that hides that gap."""
    if not (model.can_generate() and takes(model.get_encoder(), "input_ids")):
        return False
    ids = torch.from_numpy(sample_sequences(spec, [3])[0][None]).to(model.device)
    labels, masks = ids.index_fill(1, ids.new_ones(1), IGNORE_INDEX), []

    def watch(_: Any, __: Any, inputs: dict[str, Any]) -> None:
        masks.append(inputs.get("attention_mask"))

    # A model that lacks a start token fails here, as it will on a user's labels.
    with model.get_decoder().register_forward_pre_hook(watch, with_kwargs=True), suppress_unless_out_of_memory():
        model(input_ids=ids, labels=labels)
    return any(torch.is_tensor(each) and each.ndim == 2 and not each.all() for each in masks)


@torch.no_grad()
def require_equal_classes(model: PreTrainedModel, spec: TokenSpec) -> None:
    """Raise `ModelError` if a classifier's head reads another token in a padded row than alone."""
    ending = [
        each for each in [getattr(model.config, "eos_token_id", None)] if isinstance(each, int)
    ]  # which BART's reads
    sequences = [np.array([*each[~np.isin(each, ending)], *ending]) for each in sample_sequences(spec, _LENGTHS)]
    layout = Layout.of(list(map(len, sequences)), "right")
    batch = {"input_ids": layout.pad(sequences, choose_pad_id(spec)), "attention_mask": layout.mask()}
    alone = torch.cat([model(**on_device({"input_ids": each[None]}, model.device)).logits for each in sequences])
    gap = Gap.between(model(**on_device(batch, model.device)).logits, alone, model.dtype)
    gap.require_rounding("its head reads another token in a padded row, and its results differ")
