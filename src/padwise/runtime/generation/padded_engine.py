"""For models that the paged engine cannot run: transformers' `generate`, on padded batches of similar length."""

import gc
import sys
from collections.abc import Callable
from itertools import count, islice
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList

from padwise.batching.alone import Gap, sample_sequences
from padwise.batching.pad_effect import widest_padded_batch
from padwise.batching.padding import Layout, choose_pad_id
from padwise.checkpoint.loaded.stand_in import keeping_layers
from padwise.checkpoint.spec import TokenSpec
from padwise.errors import ModelError, first_line, raise_if_out_of_memory, suppress_unless_out_of_memory
from padwise.runtime.generation.engine import Callbacks
from padwise.runtime.loading import copy_sharing_weights, dismantle
from padwise.runtime.logprobs import looks_ahead
from padwise.runtime.paged.sequence import Sequence

_LOOK_AHEAD = 8  # batches' worth of waiting sequences, among which batch mates are chosen


class PaddedEngine:
    """An engine whose step runs one padded batch to its end."""

    capacity, cache_use = sys.maxsize, 0.0

    def __init__(self, model: PreTrainedModel, spec: TokenSpec, max_sequences: int) -> None:
        self._spec, self._max_sequences = spec, max_sequences
        self._is_decoder = spec.architecture.kind == "decoder"
        self._adopt(model)
        self._most_padded = widest_padded_batch(self._model, spec, "left", choose_pad_id(spec))
        try:
            self.can_pad = self._padding_is_harmless() and self._most_padded > 0
        except Exception as error:  # the model's own
            raise_if_out_of_memory(error)
            problem = f"transformers cannot generate with this model ({first_line(error)})"
            raise ModelError(f"{problem}. Check its config, or try another version of transformers.") from error

    def _adopt(self, model: PreTrainedModel) -> None:
        """Start on a model that is the engine's own, with no sequences."""
        self._live: dict[Sequence, int] = {}  # each with the most tokens that it may get
        self._batch: list[Sequence] = []
        self._suspects: list[Sequence] = []  # of a batch that failed. Each runs alone
        # A model that no batch runs on, since `looks_ahead` may be asked from another thread.
        self._idle_model, self._model = model, copy_sharing_weights(model)
        self._looks_ahead: bool | None = None
        spec, own = self._spec, model.generation_config
        # Tokens are ours to choose. What stays is how the model's output must start.
        self._model.generation_config = GenerationConfig(
            decoder_start_token_id=spec.decoder_start and spec.decoder_start.id,
            bos_token_id=own.bos_token_id,
            forced_bos_token_id=own.forced_bos_token_id,
            pad_token_id=choose_pad_id(spec),
        )

    def take_up(self, copy_model: Callable[[], PreTrainedModel]) -> None:
        remains = dismantle(self._model, self._idle_model)
        self.close()  # before the new copy is made, since either may hold weights in another precision
        if remains:
            gc.collect()
        self._adopt(copy_model())
        if self._most_padded > 0 and self._padding_is_harmless() != self.can_pad:
            raise ModelError("the new weights change what pads do")

    @property
    def num_waiting(self) -> int:
        return len(self._live) - sum(each in self._live for each in self._batch)

    def looks_ahead(self) -> bool:
        """Say whether the model's logits depend on later tokens, so that it cannot score a prompt."""
        if self._looks_ahead is None:
            self._looks_ahead = looks_ahead(self._idle_model, self._spec)
        return self._looks_ahead

    def add(self, sequence: Sequence, most_tokens: int) -> None:
        self._live[sequence] = most_tokens

    def remove(self, sequence: Sequence) -> None:
        del self._live[sequence]

    def step(self, callbacks: Callbacks) -> None:
        self._suspects = [each for each in self._suspects if each in self._live]
        self._batch = self._suspects[:1] or self._next_batch()
        try:
            self._run(self._batch, callbacks)
        except Exception as error:  # the model's own
            if len(self._batch) > 1:
                self._suspects = self._batch
            elif self._batch[0] in self._live:
                callbacks.fail(self._batch[0], error)

    def close(self) -> None:
        for name in ("_model", "_idle_model"):
            vars(self).pop(name, None)

    def _run(self, batch: list[Sequence], callbacks: Callbacks) -> None:
        """Run a batch to its end. Tokens that a sequence got before an interruption are fed in again."""
        for sequence in batch:
            if sequence.unscored:
                with torch.inference_mode(), keeping_layers(self._model):
                    ids = torch.tensor([sequence.tokens], device=self._model.device)
                    callbacks.score(sequence, self._model(input_ids=ids, use_cache=False).logits[0, :-1])
        steps = count()

        def next_tokens(logits: Tensor) -> list[int | None]:
            step = next(steps)
            rows = [
                row
                for row, each in enumerate(batch)
                if each in self._live and len(each.tokens) == each.prompt_length + step
            ]
            if rows:
                callbacks.choose([batch[row] for row in rows], logits[rows])
            return [each.tokens[each.prompt_length + step] if each in self._live else None for each in batch]

        prompts = [each.tokens[: each.prompt_length] for each in batch]
        self._generate(prompts, max(1, *map(self._live.__getitem__, batch)), next_tokens)

    def _next_batch(self) -> list[Sequence]:
        """Choose the oldest sequence, and those nearest to it in length."""
        candidates = list(islice(self._live, _LOOK_AHEAD * self._max_sequences))
        length, batch = candidates[0].prompt_length, candidates[:1]
        for sequence in sorted(candidates[1:], key=lambda each: abs(each.prompt_length - length)):
            together = [*batch, sequence]
            # Finished rows run on with the others, and must not pass the end of a position table.
            end = max(each.prompt_length for each in together) + max(map(self._live.__getitem__, together))
            fits = not self._is_decoder or end <= (self._spec.context_length or end)
            is_even = all(each.prompt_length == length for each in together)
            if fits and (is_even or (self.can_pad and end <= self._most_padded)) and len(batch) < self._max_sequences:
                batch = together
        return batch

    def _generate(self, prompts: list[Any], steps: int, next_tokens: Callable[[Tensor], list[int | None]]) -> None:
        layout = Layout.of(list(map(len, prompts)), "left" if self._is_decoder else "right")
        pad_id, device = choose_pad_id(self._spec), self._model.device
        is_done = torch.zeros(len(prompts), dtype=torch.bool, device=device)

        def force(_: Tensor, logits: Tensor) -> Tensor:
            tokens = next_tokens(logits)
            is_done[:] = torch.tensor([token is None for token in tokens])
            chosen = torch.tensor([[pad_id if token is None else token] for token in tokens], device=device)
            return torch.zeros_like(logits).scatter_(1, chosen, 1)

        with keeping_layers(self._model):
            self._model.generate(
                input_ids=torch.from_numpy(layout.pad(prompts, pad_id)).to(device),
                attention_mask=torch.from_numpy(layout.mask()).to(device),
                max_new_tokens=steps,
                logits_processor=LogitsProcessorList([force]),
                stopping_criteria=StoppingCriteriaList([lambda *_, **__: is_done]),
            )

    def _padding_is_harmless(self) -> bool:
        short, long = sample_sequences(self._spec, (3, 14))

        def logits_of_first(prompts: list[Any]) -> Tensor:
            found: list[Tensor] = []

            def record(logits: Tensor) -> list[int | None]:
                found.append(logits[0].nan_to_num(neginf=0))
                return [int(long[0]) % logits.shape[1]] * len(prompts)  # a model may read more tokens than it writes

            self._generate(prompts, 2, record)
            return torch.stack(found)

        alone = logits_of_first([short])
        with suppress_unless_out_of_memory():  # the model's own error, at a pad
            return Gap.between(logits_of_first([short, long]), alone, self._model.dtype).is_rounding
        return False
