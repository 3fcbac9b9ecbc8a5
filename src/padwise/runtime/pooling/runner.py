"""Encode texts, batch them by length under a token budget, and give one vector for each, in their own order."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from padwise.batching.lengths import require_count
from padwise.batching.padding import Layout, choose_pad_id
from padwise.batching.samples import require_close, sample_sequences
from padwise.checkpoint.spec import TokenSpec
from padwise.encoding.example import Example
from padwise.encoding.record_encoder import Plan, RecordEncoder
from padwise.errors import PadwiseError, PadwiseWarning, RecordError
from padwise.records.columns import Fields
from padwise.records.record import Exchange, Record, Text, Tokenized, without_other_answers
from padwise.records.shapes import to_record
from padwise.records.source import in_lists
from padwise.runtime.kernels.flat_attention import attend_flat
from padwise.runtime.kernels.layers import can_tune, share_threads, tune
from padwise.runtime.loading import copy_sharing_weights, warn_of_padding
from padwise.runtime.self_test import reason_for, tuned_or_plain
from padwise.runtime.unpad.switch import make_ragged

# From a model and a padded batch to a vector for each row.
Head = Callable[[Any, Mapping[str, Tensor]], Tensor]

TEXTS_AT_A_TIME = 2048  # enough to find many of each length, which share their attention calls
CHARACTERS_AT_A_TIME = 2**20  # for the tokenizer


@dataclass(frozen=True)
class PooledOutput:
    """What an encoder made of one text.

    Attributes:
        vector: The embedding, or a classifier's logits. None if the text failed.
        error: Why it failed. None if it did not.
        tokens: How many tokens the model saw.
        unk_tokens: How many of those were UNK.
        cut_tokens: How many more were cut off.
    """

    vector: NDArray[np.float32] | None
    error: str | None = None
    tokens: int = 0
    unk_tokens: int = 0
    cut_tokens: int = 0


class Runner:
    def __init__(
        self,
        name: str,
        model: PreTrainedModel,
        encoder: RecordEncoder,
        head: Head,
        max_length: int | None,
        max_batch_tokens: int,
        *,
        tuned: bool,
    ) -> None:
        require_count("max_batch_tokens", max_batch_tokens)
        require_count("max_length", 1 if max_length is None else max_length)
        self._encoder, self._head, self._budget, self.max_length = encoder, head, max_batch_tokens, max_length
        spec, self._device = encoder.spec, model.device
        architecture = spec.architecture
        if max_length and max_length > (spec.context_length or max_length) and architecture.has_absolute_positions:
            positions = model.config.max_position_embeddings - spec.position_offset
            if max_length > positions:
                raise PadwiseError(f"{name} has {positions:,} positions. Lower max_length from {max_length:,}.")
        self._pad_id = architecture.config_pad_id if architecture.pools_by_pad else choose_pad_id(spec)
        if self._pad_id is None:  # transformers then refuses any batch of two
            self._budget = 1
        self._is_tuned = tuned and can_tune(model)

        samples = [Example(encoder.frame.around([ids.tolist()])[0]) for ids in sample_sequences(spec, (11, 4, 4))]
        alone = torch.cat([self._vectors(model, [example], head) for example in samples])
        self.width: int = alone.shape[1]

        def proven(candidate: PreTrainedModel) -> PreTrainedModel:
            require_close(self._vectors(candidate, samples, head), alone, "its results differ", precision=model.dtype)
            return candidate

        self.fallback: str | None = None  # why the model runs on padded batches, if it does
        self._model, self._can_pad = model, True
        try:
            self._model = tuned_or_plain(
                lambda tuned: proven(_unpadded_copy(model, spec, tuned=tuned)), tuned=self._is_tuned
            )
        except Exception as error:  # the model's own code, given what it did not expect
            self.fallback = reason_for(error)
            try:
                proven(model)
            except ValueError:  # ours, or a classifier's that has no pad id
                self._can_pad = False
            warn_of_padding(name, self.fallback, can_pad=self._can_pad)

    def run(
        self, texts: Iterable[Any], prepare: Callable[[Text], Text] | None = None, head: Head | None = None
    ) -> list[PooledOutput]:
        if isinstance(texts, str | Mapping):
            raise PadwiseError("texts is a list. Put a single text in one: [text].")
        outputs: list[PooledOutput] = []
        texts = iter(texts)
        while some := list(islice(texts, TEXTS_AT_A_TIME)):
            outputs += self._outputs(self._examples(some, prepare), head or self._head)
        return outputs

    def _examples(self, texts: Sequence[Any], prepare: Callable[[Text], Text] | None) -> list[Example | str]:
        """Each text's example, or why it has none."""
        plans: list[Plan | str] = []
        for text in texts:
            try:
                record = _as_record(text)
                plans.append(
                    self._encoder.plan(
                        prepare(record) if prepare and isinstance(record, Text) else record, training=False
                    )
                )
            except RecordError as error:
                plans.append(str(error))
        sound = (plan for plan in plans if isinstance(plan, Plan))
        shards = in_lists(sound, lambda plan: sum(len(each.text) for each in plan.texts), CHARACTERS_AT_A_TIME)
        tokens = chain.from_iterable(map(self._encoder.tokenize, shards))
        examples = [
            p if isinstance(p, str) else self._encoder.assemble(p, next(tokens), self.max_length) for p in plans
        ]
        return [each if isinstance(each, str) else self._fault(each) or each for each in examples]

    def _fault(self, example: Example) -> str | None:
        segments = getattr(self._model.config, "type_vocab_size", 0) if self._encoder.takes_type_ids else 0
        if segments and (wrong := [each for each in example.token_type_ids or () if not 0 <= each < segments]):
            return f"it has the segment id {wrong[0]}, outside 0 to {segments - 1}. Encode it for this model"
        return None if example.input_ids else "it has no tokens. Give it some text"

    def _outputs(self, examples: Sequence[Example | str], head: Head) -> Iterator[PooledOutput]:
        def key(example: Example) -> tuple[int, ...]:
            return (len(example.input_ids), *example.input_ids, *(example.token_type_ids or ()))

        distinct = {key(example): example for example in examples if isinstance(example, Example)}
        vectors: dict[tuple[int, ...], NDArray[np.float32]] = {}
        for batch in self._batches(sorted(distinct.values(), key=lambda example: -len(example.input_ids))):
            vectors |= dict(
                zip(map(key, batch), self._vectors(self._model, batch, head).float().cpu().numpy(), strict=True)
            )
        for example in examples:
            if isinstance(example, str):
                yield PooledOutput(None, example)
            elif not np.isfinite(vector := vectors[key(example)]).all():
                yield PooledOutput(None, "the model's output is not a number. Run it in float32, and check its weights")
            else:
                ids, unk_id = example.input_ids, self._encoder.pipeline.unk_id
                yield PooledOutput(
                    vector, None, len(ids), 0 if unk_id is None else ids.count(unk_id), example.truncated
                )

    def _batches(self, longest_first: Sequence[Example]) -> Iterator[list[Example]]:
        batch: list[Example] = []
        slots = 0
        for example in longest_first:
            length, width = len(example.input_ids), len((batch or [example])[0].input_ids)
            slots += width if self.fallback else length
            if batch and (slots > self._budget or (length != width and not self._can_pad)):
                yield batch
                batch, slots = [], length
            batch.append(example)
        if batch:
            yield batch

    @torch.inference_mode()
    def _vectors(self, model: PreTrainedModel, batch: Sequence[Example], head: Head) -> Tensor:
        if self._is_tuned:
            share_threads()
        side = "left" if self._encoder.spec.architecture.pools_last_column else "right"
        layout = Layout.of([len(example.input_ids) for example in batch], side)
        arrays = {
            "input_ids": layout.pad([each.input_ids for each in batch], self._pad_id or 0),
            "attention_mask": layout.mask(),
        }
        if self._encoder.takes_type_ids:
            arrays["token_type_ids"] = layout.pad(
                [each.token_type_ids or [0] * len(each.input_ids) for each in batch], 0
            )
        return head(model, {name: torch.from_numpy(array).to(self._device) for name, array in arrays.items()})


def _unpadded_copy(model: PreTrainedModel, spec: TokenSpec, *, tuned: bool) -> PreTrainedModel:
    """Raises `ModelError` if the model cannot keep the sequences of a flat row apart."""
    twin = copy_sharing_weights(model)
    unpadding = make_ragged(twin, spec)
    if tuned:
        tune(twin)
        unpadding.planner.flattens_full_batches = True
        unpadding.attention_options["padwise_kernel"] = attend_flat
    return twin


def _as_record(text: Any) -> Text | Tokenized:
    is_pair = isinstance(text, list | tuple) and len(text) == 2 and all(isinstance(each, str) for each in text)
    record = Text(*text) if is_pair else text if isinstance(text, Record) else to_record(text, Fields())
    if isinstance(record := without_other_answers(record), Exchange):
        return Text(record.prompt, record.answer)
    if not isinstance(record, Text | Tokenized):
        raise RecordError("it is neither a text nor a pair of texts. Name its column with --text-field")
    return record


def warn_of_losses(outputs: Sequence[PooledOutput], max_length: int | None) -> None:
    if cut := [index for index, output in enumerate(outputs) if output.cut_tokens]:
        message = (
            f"{len(cut):,} of {len(outputs):,} texts were cut to {max_length:,} tokens, the first at index {cut[0]}."
        )
        warnings.warn(message, PadwiseWarning, stacklevel=3)
    if failed := [index for index, output in enumerate(outputs) if output.error]:
        message = f"{len(failed):,} of {len(outputs):,} texts failed. At index {failed[0]}, {outputs[failed[0]].error}."
        warnings.warn(message, PadwiseWarning, stacklevel=3)
