"""Continuous batching: a step is one flat row of every running sequence's next tokens, with no pad."""

import inspect
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from padwise.batching.samples import require_close, sample_sequences
from padwise.checkpoint.spec import TokenSpec
from padwise.errors import ModelError, PadwiseError
from padwise.runtime.generation import kv_cache
from padwise.runtime.generation.block_manager import BlockManager
from padwise.runtime.generation.kv_cache import BLOCK_SIZE, KVCache, StepMetadata
from padwise.runtime.generation.scheduler import Chunk, Scheduler, Sequence
from padwise.runtime.kernels.layers import can_tune, share_threads, tune
from padwise.runtime.loading import copy_sharing_weights
from padwise.runtime.unpad.ragged import underlying_attention
from padwise.runtime.unpad.switch import make_ragged
from padwise.transformers_compat import applies_softcap, attention_name, set_attention

# Takes sequences and their logits, and appends a token to each or removes it from the engine.
Choose = Callable[[list[Sequence], Tensor], None]

_CPU_CACHE_GB = 4.0
_GPU_CACHE_SHARE = 0.7  # of the free memory; the rest is for a step's own tensors


class PagedEngine:
    def __init__(self, model: PreTrainedModel, spec: TokenSpec, *, tuned: bool) -> None:
        """Raises `ModelError` unless the model proves to give the logits that it gives one sequence at a time."""
        if spec.architecture.kind == "encoder-decoder":
            raise ModelError("it is an encoder-decoder")
        if not spec.architecture.takes_positions:
            raise ModelError("it takes no position_ids, by which a new sequence could start")
        # The cache holds only keys and values, so attention must be all that mixes tokens. This test of that is exact.
        make_ragged(copy_sharing_weights(model), spec, attention_only=True)
        self._model, self._offset, self._device = copy_sharing_weights(model), spec.position_offset, model.device
        set_attention(self._model, kv_cache.NAME)
        self._applies_softcap = applies_softcap(underlying_attention(attention_name(model.config)))
        self._keeps_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._is_tuned = tuned and can_tune(model)
        if self._is_tuned:
            tune(self._model)
        self._start(blocks=16, max_sequences=2, max_tokens=7)
        self._self_test(model, spec)

    def allot(self, max_sequences: int, max_tokens: int, most_cached: int, cache_gb: float | None) -> None:
        """Make the cache, for `most_cached` tokens or as many as the memory allows."""
        if cache_gb is not None or self._device.type != "cuda":
            budget = (cache_gb or _CPU_CACHE_GB) * 2**30
        else:
            budget = _GPU_CACHE_SHARE * torch.cuda.mem_get_info(self._device)[0]
        blocks = min(int(budget // self._cache.bytes_per_block), -(-most_cached // BLOCK_SIZE))
        if not blocks:
            raise PadwiseError(
                f"One block of the cache takes {self._cache.bytes_per_block / 2**30:.2g} GB. Raise cache_gb."
            )
        self._start(blocks, max_sequences, max_tokens)

    @property
    def capacity(self) -> int:
        """The most tokens that one sequence can have."""
        return self._cache.num_blocks * BLOCK_SIZE

    def add(self, sequence: Sequence, most_tokens: int) -> None:
        self.scheduler.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)

    def step(self, choose: Choose) -> None:
        try:
            chunks = self.scheduler.schedule()
            ready = [chunk.sequence for chunk in chunks if chunk.is_last]
            choose(ready, self._logits(chunks)[: len(ready)])
        except BaseException:  # Ctrl-C too: blocks may be half written
            self.scheduler.restart()
            raise

    def _start(self, blocks: int, max_sequences: int, max_tokens: int) -> None:
        self._cache = KVCache(blocks, use_kernel=self._is_tuned)
        self.scheduler = Scheduler(BlockManager(blocks, BLOCK_SIZE), max_sequences, max_tokens)

    @torch.inference_mode()
    def _logits(self, chunks: list[Chunk]) -> Tensor:
        """Only where a token is to be chosen; if that is nowhere, at one place."""
        if self._is_tuned:
            share_threads()
        step = StepMetadata.of(chunks, self._cache, self._device, self._applies_softcap)
        ids = [token for chunk in chunks for token in chunk.sequence.tokens[chunk.start : chunk.end]]
        lasts = (step.sizes.cumsum() - 1)[[chunk.is_last for chunk in chunks]].tolist() or [0]
        inputs = torch.from_numpy(np.stack([ids, step.positions + self._offset])[:, None]).to(self._device)
        wanted = torch.tensor(lasts, device=self._device)
        logits: Tensor = self._model(
            input_ids=inputs[0],
            position_ids=inputs[1],
            attention_mask=torch.ones_like(inputs[0]),  # or transformers would look for packed sequences
            use_cache=False,
            padwise_step=step,
            **({"logits_to_keep": wanted} if self._keeps_logits else {}),
        ).logits[0]
        return logits if self._keeps_logits else logits[wanted]

    def _self_test(self, model: PreTrainedModel, spec: TokenSpec) -> None:
        """Prefill two sequences in chunks and decode them together, feeding in the tokens of a sample."""
        samples = {Sequence(ids[:-3].tolist()): ids for ids in sample_sequences(spec, (13, 6))}
        found: dict[Sequence, list[Tensor]] = {sequence: [] for sequence in samples}

        def follow_sample(sequences: list[Sequence], logits: Tensor) -> None:
            for sequence, row in zip(sequences, logits, strict=True):
                found[sequence].append(row)
                if len(sequence.tokens) == len(samples[sequence]):
                    self.remove(sequence)
                else:
                    sequence.tokens.append(int(samples[sequence][len(sequence.tokens)]))

        for sequence in samples:
            self.add(sequence, 3)
        while self.scheduler.running or self.scheduler.waiting:
            self.step(follow_sample)
        if not self._cache.bytes_per_block:
            raise ModelError("its attention does not go through transformers' attention interface")
        with torch.inference_mode():
            for sequence, ids in samples.items():
                alone = model(input_ids=torch.from_numpy(ids[None]).to(self._device), use_cache=False).logits[0, -4:]
                require_close(torch.stack(found[sequence]), alone, "its logits differ", precision=model.dtype)
