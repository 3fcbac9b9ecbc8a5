"""Encode texts, batch them by length under a token budget, and give one vector for each, in their own order."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from padwise.batching.alone import Gap, on_device, sample_sequences
from padwise.batching.lengths import require_count
from padwise.batching.pad_effect import widest_padded_batch
from padwise.batching.padding import Layout, Side, choose_pad_id
from padwise.checkpoint.loaded.stand_in import keeping_layers
from padwise.checkpoint.spec import TokenSpec
from padwise.encoding.example import Example
from padwise.encoding.record_encoder import Plan
from padwise.errors import PadwiseWarning, RecordError, require_list, suppress_unless_out_of_memory
from padwise.records.source import in_lists
from padwise.runtime.devices import batch_tokens, engine_settings
from padwise.runtime.kernels.flat_attention import attend_flat
from padwise.runtime.kernels.invariance import batch_invariant
from padwise.runtime.kernels.layers import can_tune, tune
from padwise.runtime.loading import copy_sharing_weights, warn_of_padding
from padwise.runtime.pooling.entities import Entity
from padwise.runtime.pooling.fused import fuse_layer
from padwise.runtime.pooling.input_encoder import InputEncoder, as_record
from padwise.runtime.pooling.readout import Readout
from padwise.runtime.self_test import reason_for, tuned_or_plain
from padwise.runtime.unpad.switch import make_ragged

TEXTS_AT_A_TIME = 2048  # enough to find many of each length, which share their attention calls
CHARACTERS_AT_A_TIME = 2**20  # for the tokenizer
_SLOTS_PER_TOKEN = 4  # The outputs of a flat row come back in rows as wide as the longest


@dataclass(frozen=True)
class PooledOutput:
    """What an encoder made of one text.

    Attributes:
        vector: The embedding, or a classifier's logits; a token classifier's have a row for each token. None if the
            text failed.
        error: Why it failed. None if it did not.
        tokens: How many tokens the model saw.
        unk_tokens: How many of those were UNK.
        cut_tokens: How many more were cut off.
        entities: What a token classifier marked in the text. None for any other model.
    """

    vector: NDArray[np.float32] | None
    error: str | None = None
    tokens: int = 0
    unk_tokens: int = 0
    cut_tokens: int = 0
    entities: list[Entity] | None = None


class Runner:
    def __init__(
        self,
        model: PreTrainedModel,
        encoder: InputEncoder,
        readout: Readout,
        max_batch_tokens: int | None,
        *,
        tuned: bool,
    ) -> None:
        require_count("max_batch_tokens", 1 if max_batch_tokens is None else max_batch_tokens)
        require_count("max_length", 1 if encoder.max_length is None else encoder.max_length)
        self.encoder, self.config = encoder, model.config
        self._readout = readout
        self.max_batch_tokens = self._budget = max_batch_tokens or batch_tokens(model.device)
        spec, self._device = encoder.spec, model.device
        architecture = spec.architecture
        self._pad_id = architecture.config_pad_id if architecture.pools_by_pad else choose_pad_id(spec)
        if self._pad_id is None:  # transformers then refuses any batch of two
            self._budget = 1
        self._side: Side = "left" if architecture.pools_last_column else "right"
        # Any model can keep its bits then, if need be by running one sequence at a time.
        self.is_batch_invariant = tuned and can_tune(model)

        samples = [Example(encoder.frame.around([ids.tolist()])[0]) for ids in sample_sequences(spec, (11, 4, 4))]
        with keeping_layers(model):
            alone = [self._vectors(model, [example], readout)[0] for example in samples]
        self.shape: tuple[int, ...] = alone[0].shape  # of a result

        def results(candidate: PreTrainedModel, examples: list[Example], *, together: bool) -> Tensor:
            batches = [examples] if together else [[each] for each in examples]
            return _joined(
                [each for batch in batches for each in self._vectors(candidate, batch, readout)], self._device
            )

        def proven(candidate: PreTrainedModel, *, together: bool = True) -> PreTrainedModel:
            with keeping_layers(candidate):
                found = results(candidate, samples, together=together)
            Gap.between(found, _joined(alone, self._device), model.dtype).require_rounding("its results differ")
            return candidate

        def keeps_bits(candidate: PreTrainedModel) -> bool:
            # torch multiplies a matrix of very few rows in another way.
            examples = [*samples, Example(samples[0].input_ids[:1])]
            return torch.equal(*(results(candidate, examples, together=each) for each in (True, False)))

        self.fallback: str | None = None  # why the model does not run on flat batches, if it does not
        self._model, self._most_padded = model, float("inf")
        try:
            self._model = tuned_or_plain(
                lambda tuned: proven(_unpadded_copy(model, spec, tuned=tuned)), tuned=self.is_batch_invariant
            )
        except Exception as error:  # the model's own code, given what it did not expect
            self.fallback = reason_for(error)
        if self.is_batch_invariant:
            if self.fallback:
                with suppress_unless_out_of_memory():  # it reads its layers' weights itself
                    self._model = proven(_tuned_copy(model), together=False)
            elif not keeps_bits(self._model):
                self.fallback = "its rounding would otherwise depend on the batch"
            if self.fallback:
                self._budget = 1
                message = f"{readout.name} runs on batches of one text, which is slower: {self.fallback}."
                warnings.warn(message, PadwiseWarning, stacklevel=3)
        elif self.fallback:
            self._most_padded = widest_padded_batch(model, spec, self._side, self._pad_id or 0)
            try:
                proven(model)
            except ValueError:  # ours, or a classifier's that has no pad id
                self._most_padded = 0
            warn_of_padding(readout.name, self.fallback, can_pad=self._most_padded > 0)

    def run(self, texts: Iterable[Any], encoder: InputEncoder) -> list[PooledOutput]:
        """Give each text's output. `encoder` is the runner's own, or one that `for_call` made of it."""
        require_list(texts, "text")
        readout = replace(self._readout, prompt_length=encoder.prompt_length)
        outputs: list[PooledOutput] = []
        texts = iter(texts)
        while some := list(islice(texts, TEXTS_AT_A_TIME)):
            outputs += self._outputs(self._examples(some, encoder), readout)
        return outputs

    def _examples(self, texts: Sequence[Any], encoder: InputEncoder) -> list[Example | str]:
        """Return each text's example, or why it has none."""
        plans: list[Plan | str] = []
        for text in texts:
            try:
                plans.append(encoder.plan(as_record(text)))
            except RecordError as error:
                plans.append(str(error))
        sound = (plan for plan in plans if isinstance(plan, Plan))
        shards = in_lists(sound, lambda plan: sum(len(each.text) for each in plan.texts), CHARACTERS_AT_A_TIME)
        tokens = chain.from_iterable(map(encoder.tokenize, shards))

        def assembled(plan: Plan) -> Example | str:
            try:
                example = encoder.assemble(plan, next(tokens), encoder.max_length)
                encoder.require_embeddings(example.input_ids)
            except RecordError as error:
                return str(error)
            return self._fault(example) or example

        return [plan if isinstance(plan, str) else assembled(plan) for plan in plans]

    def _fault(self, example: Example) -> str | None:
        segments = getattr(self._model.config, "type_vocab_size", 0) if self.encoder.takes_type_ids else 0
        if segments and (wrong := [each for each in example.token_type_ids or () if not 0 <= each < segments]):
            return f"it has the segment id {wrong[0]}, outside 0 to {segments - 1}. Encode it for this model"
        return None if example.input_ids else "it has no tokens. Give it some text"

    def _outputs(self, examples: Sequence[Example | str], readout: Readout) -> Iterator[PooledOutput]:
        def key(example: Example) -> tuple[int, ...]:
            return (len(example.input_ids), *example.input_ids, *(example.token_type_ids or ()))

        distinct = {key(example): example for example in examples if isinstance(example, Example)}
        vectors: dict[tuple[int, ...], NDArray[np.float32]] = {}
        for batch in self._batches(sorted(distinct.values(), key=lambda example: -len(example.input_ids))):
            with keeping_layers(self._model) if self.fallback else nullcontext():
                vectors |= dict(zip(map(key, batch), self._vectors(self._model, batch, readout), strict=True))
        for example in examples:
            if isinstance(example, str):
                yield PooledOutput(None, example)
            elif not np.isfinite(vector := vectors[key(example)]).all():
                yield PooledOutput(None, "the model's output is not a number. Run it in float32, and check its weights")
            else:
                ids, unk_id = example.input_ids, self.encoder.pipeline.unk_id
                yield PooledOutput(
                    vector, None, len(ids), 0 if unk_id is None else ids.count(unk_id), example.truncated
                )

    def _batches(self, longest_first: Sequence[Example]) -> Iterator[list[Example]]:
        batch: list[Example] = []
        slots = 0
        for example in longest_first:
            length, width = len(example.input_ids), len((batch or [example])[0].input_ids)
            slots += width if self.fallback else length
            is_full = slots > self._budget or len(batch) * width >= _SLOTS_PER_TOKEN * self._budget
            if batch and (is_full or (length != width and width > self._most_padded)):
                yield batch
                batch, slots = [], length
            batch.append(example)
        if batch:
            yield batch

    @torch.inference_mode()
    def _vectors(self, model: PreTrainedModel, batch: Sequence[Example], readout: Readout) -> list[NDArray[np.float32]]:
        layout = Layout.of([len(example.input_ids) for example in batch], self._side)
        arrays = {
            "input_ids": layout.pad([each.input_ids for each in batch], self._pad_id or 0),
            "attention_mask": layout.mask(),
        }
        if self.encoder.takes_type_ids:
            arrays["token_type_ids"] = layout.pad(
                [each.token_type_ids or [0] * len(each.input_ids) for each in batch], 0
            )
        with engine_settings(), batch_invariant() if self.is_batch_invariant else nullcontext():
            return readout(model, on_device(arrays, self._device), keeps_bits=self.is_batch_invariant)


def _unpadded_copy(model: PreTrainedModel, spec: TokenSpec, *, tuned: bool) -> PreTrainedModel:
    """Copy the model for flat rows. Raises `ModelError` if it cannot keep their sequences apart."""
    twin = copy_sharing_weights(model)
    unpadding = make_ragged(twin, spec)
    if tuned:
        tune(twin, whole=partial(fuse_layer, heads=getattr(model.config, "num_attention_heads", 1)))
        unpadding.planner.flattens_full_batches = True
        unpadding.attention_options["padwise_kernel"] = attend_flat
    return twin


def _tuned_copy(model: PreTrainedModel) -> PreTrainedModel:
    tune(twin := copy_sharing_weights(model))
    return twin


def _joined(results: Sequence[NDArray[np.float32]], device: torch.device) -> Tensor:
    """Join results on the device that computed them, whose rounding decides the tolerance."""
    return torch.from_numpy(np.concatenate([each.ravel() for each in results])).to(device)


def warn_of_losses(outputs: Sequence[PooledOutput], max_length: int | None) -> None:
    if cut := [index for index, output in enumerate(outputs) if output.cut_tokens]:
        message = (
            f"{len(cut):,} of {len(outputs):,} texts were cut to {max_length:,} tokens, the first at index {cut[0]}."
        )
        warnings.warn(message, PadwiseWarning, stacklevel=3)
    if failed := [index for index, output in enumerate(outputs) if output.error]:
        message = f"{len(failed):,} of {len(outputs):,} texts failed. At index {failed[0]}, {outputs[failed[0]].error}."
        warnings.warn(message, PadwiseWarning, stacklevel=3)
