"""`PagedModel`: a decoder that computes chunks of many sequences as one flat row, and its self-test."""

import gc
import inspect
import sys
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from padwise.batching.alone import Gap, sample_sequences
from padwise.checkpoint.spec import TokenSpec
from padwise.errors import (
    ModelError,
    PadwiseError,
    PadwiseWarning,
    first_line,
    raise_if_out_of_memory,
    suppress_unless_out_of_memory,
)
from padwise.runtime.kernels.invariance import batch_invariant
from padwise.runtime.kernels.layers import can_tune, tune
from padwise.runtime.kernels.panel_pool import PanelPool
from padwise.runtime.loading import context_of, copy_sharing_weights, dismantle
from padwise.runtime.paged import attention
from padwise.runtime.paged.block_manager import BlockManager
from padwise.runtime.paged.flash_cache import FlashCache
from padwise.runtime.paged.fused import fuse_attention, fuse_layer
from padwise.runtime.paged.fused_decoder import FusedDecoder, fuse_decoder
from padwise.runtime.paged.kernel_cache import KernelCache
from padwise.runtime.paged.kv_cache import KVCache
from padwise.runtime.paged.scheduler import Scheduler
from padwise.runtime.paged.sequence import Chunk, Sequence
from padwise.runtime.paged.state_slots import StateSlots
from padwise.runtime.paged.step import Step
from padwise.runtime.paged.torch_cache import TorchCache
from padwise.runtime.self_test import tuned_or_plain
from padwise.runtime.unpad.mixers import find_stateful_mixers
from padwise.runtime.unpad.ragged import NO_INTERFACE, underlying_attention
from padwise.runtime.unpad.switch import make_ragged
from padwise.runtime.unpad.wrapping import backbones_of
from padwise.transformers_compat import applies_softcap, attention_name, set_attention

_CPU_CACHE_GB = 4.0
_GPU_CACHE_SHARE = 0.7  # of the free memory; the rest is for a step's own tensors
_PIECE = 256  # of a hybrid model's prompt, where the bits must not depend on the size of a step
_LARGEST_PIECE = 1024  # elsewhere. Prompts share only whole pieces
_SAMPLES, _DECODED, _SAMPLE_PIECE = (13, 6, 4), 3, 4  # the self-test's lengths, of which the last few are decoded
_SHORT_SAMPLES = (5, 5)  # for the test of new weights. The last token of each is decoded


def paged_model(name: str, model: PreTrainedModel, spec: TokenSpec, *, tuned: bool) -> "PagedModel":
    """Build the quickest paged model that passes its self-test, and warn of whatever it falls short in."""
    paged = tuned_or_plain(lambda tuned: PagedModel(model, spec, tuned=tuned), tuned=tuned)
    if paged.flash_failure:
        message = f"torch's paged attention fails a test ({paged.flash_failure}), so attention runs slower."
        warnings.warn(message, PadwiseWarning, stacklevel=3)
    if tuned and can_tune(model) and not paged.is_batch_invariant:
        message = f"{name} has a layer whose rounding depends on the batch, so the last bits of its results do too."
        warnings.warn(message, PadwiseWarning, stacklevel=3)
    return paged


class PagedModel:
    def __init__(self, model: PreTrainedModel, spec: TokenSpec, *, tuned: bool) -> None:
        """Build on a copy of the model. Raises `ModelError` unless that gives the logits that a sequence gets alone."""
        # Attention and the mixers with a state must be all that mixes tokens. This test of that is exact.
        make_ragged(copy_sharing_weights(model), spec, only=find_stateful_mixers)
        self._spec, self._offset, self.device = spec, spec.position_offset, model.device
        self._arguments = inspect.signature(model.forward).parameters
        self.continues_prompts = True  # a hybrid model can take several tokens after it has a state
        self._num_slots, self._panels = 0, PanelPool()
        self.is_tuned = tuned and can_tune(model)
        self._adopt(copy_sharing_weights(model))
        self._samples = sample_sequences(spec, _SAMPLES)
        with torch.inference_mode():
            rows = (torch.from_numpy(ids[None]).to(self.device) for ids in self._samples)
            expected = torch.cat([model(input_ids=row, use_cache=False).logits[0] for row in rows])
        self.cache: KVCache[Any]
        self.flash_failure: str | None = None
        self._decoder: FusedDecoder | None = None
        self._prove_quickest_cache(expected, model.dtype)
        if self.is_tuned:
            self._try_decoder(fuse_decoder(self._model, context_of(model.config, spec)))
        self.is_batch_invariant = self.is_tuned and self._keeps_bits()

    def _adopt(self, model: PreTrainedModel) -> None:
        """Change a copy of the model so that it runs over the cache, and on the kernels that pass their tests."""
        is_capped = applies_softcap(underlying_attention(attention_name(model.config)))
        set_attention(model, attention.NAMES[is_capped])
        mixers = find_stateful_mixers(backbones_of(model)[-1])
        self._states = StateSlots(model.config, mixers, self.device) if mixers else None
        if self.is_tuned:
            with self._panels.lending():
                tune(model, whole=fuse_attention, of_parts=fuse_layer)
        self._model = model

    def take_up(self, copy_model: Callable[[], PreTrainedModel]) -> None:
        """Run on a new copy of the model, which has other weights. What the cache and the states held is void.

        Nothing that was derived from the old weights stays, and each kernel is tested again. Of the self-test, only a
        short form is repeated. If that raises, this object is of no more use.
        """
        decodes_together = self._states is None or self._states.decodes_together
        self._panels.reclaim()
        self._decoder = self._states = None
        remains = dismantle(self._model)
        del self._model  # before the new copy is made, since either may hold weights in another precision
        if remains:
            gc.collect()

        model, samples = copy_model(), sample_sequences(self._spec, _SHORT_SAMPLES)
        with torch.inference_mode():
            ids, dtype = torch.from_numpy(np.stack(samples)).to(self.device), model.dtype
            expected = model(input_ids=ids, use_cache=False).logits.flatten(0, 1)
        self._adopt(model)
        self.allocate_states(max(self._num_slots, len(samples)))
        if self._states:
            self._states.decodes_together = decodes_together
        blocks, needed = self.cache.num_blocks, 2 * len(samples)
        if blocks < needed:
            self.cache.allocate(needed)
        self._test_briefly(samples, expected, dtype)
        if blocks < needed:
            self.cache.allocate(blocks)

    def _test_briefly(self, samples: list[NDArray[np.int64]], expected: Tensor, dtype: torch.dtype) -> None:
        """Test what the old weights may have hidden, as a gate that was shut does. Keep a fused decoder that passes."""
        together = self._run(samples, 1, len(samples), 16)
        Gap.between(together, expected, dtype).require_rounding("its logits differ")
        if not self.is_tuned:
            return

        def keeps_bits() -> bool:
            alone = self._run(samples[-1:], int(self.is_hybrid), 1, 16)
            return torch.equal(alone, together[-len(alone) :])

        self._decoder = fuse_decoder(self._model, context_of(self._model.config, self._spec))
        with suppress_unless_out_of_memory():  # its rotary embedding takes other arguments
            if self._decoder and keeps_bits():
                return
        self._decoder = None
        if self.is_batch_invariant and not keeps_bits():
            raise ModelError("its rounding now depends on the batch")

    @property
    def is_hybrid(self) -> bool:
        return self._states is not None

    def piece(self, max_tokens: int) -> int | None:
        """Return how many tokens of a prompt a hybrid model takes at a time, or None for any other model."""
        if not self.is_hybrid:
            return None
        if not self.continues_prompts:
            return sys.maxsize
        if self.is_tuned:
            return _PIECE
        size = min(max_tokens, _LARGEST_PIECE)
        return size - size % self.cache.block_size or size  # Only a piece that ends with a block can be shared.

    def allocate_states(self, sequences: int) -> None:
        self._num_slots = sequences
        if self._states:
            self._states.allocate(sequences)

    def allocate(self, sequences: int, tokens: int, cache_gb: float | None) -> None:
        """Make the states, and the cache for so many tokens or as many as the memory allows."""
        self.allocate_states(sequences)
        if cache_gb is not None or self.device.type != "cuda":
            budget = (cache_gb or _CPU_CACHE_GB) * 2**30
        else:
            budget = _GPU_CACHE_SHARE * torch.cuda.mem_get_info(self.device)[0]
        size = self.cache.bytes_per_block
        blocks = min(int(budget // (size or 1)), -(-tokens // self.cache.block_size))
        if not blocks:
            raise PadwiseError(f"One block of the cache takes {size / 2**30:.2g} GB. Raise cache_gb.")
        self.cache.allocate(blocks)

    @torch.inference_mode()
    def logits(self, chunks: list[Chunk], wanted: list[tuple[Chunk, int]]) -> Tensor:
        """Compute the chunks into the cache, and give the logits at these positions of theirs."""
        step = Step(chunks, self.cache.block_size)
        self.cache.begin(step)
        if self._states:
            self._states.begin(step)
        offset_of = dict(zip(chunks, step.offsets.tolist(), strict=False))
        columns = [offset_of[chunk] + position - chunk.start for chunk, position in wanted]
        ids = [token for chunk in chunks for token in chunk.sequence.tokens[chunk.start : chunk.end]]
        forward = self._decoder.logits if self._decoder else self._forward
        with attention.attending_in(self.cache):
            return forward(ids, step.positions + self._offset, columns)

    def _forward(self, ids: list[int], positions: NDArray[np.int64], columns: list[int]) -> Tensor:
        inputs = torch.from_numpy(np.stack([ids, positions])[:, None]).to(self.device)
        kept = torch.tensor(columns or [0], device=self.device)
        optional = {"position_ids": inputs[1], "logits_to_keep": kept}
        with batch_invariant() if self.is_tuned else nullcontext():
            logits: Tensor = self._model(
                input_ids=inputs[0],
                attention_mask=torch.ones_like(inputs[0]),  # or transformers would look for packed sequences
                use_cache=False,
                **{name: value for name, value in optional.items() if name in self._arguments},
            ).logits[0]
        return (logits if "logits_to_keep" in self._arguments else logits[kept])[: len(columns)]

    def _try_decoder(self, decoder: FusedDecoder | None) -> None:
        """Keep the fused decoder only if every bit agrees. The model's code may do more, such as scale its logits."""
        if decoder is None:
            return
        expected, self._decoder = self._run_samples(len(_SAMPLES), 16), decoder
        with suppress_unless_out_of_memory():  # its rotary embedding takes other arguments
            if torch.equal(self._run_samples(len(_SAMPLES), 16), expected):
                return
        self._decoder = None

    def _prove_quickest_cache(self, expected: Tensor, dtype: torch.dtype) -> None:
        if self.is_tuned or not FlashCache.fits(self.device, dtype):
            self._prove(KernelCache if self.is_tuned else TorchCache, expected, dtype)
            return
        try:
            self._prove(FlashCache, expected, dtype)
        except Exception as error:  # torch's, or ours
            raise_if_out_of_memory(error)
            self._prove(TorchCache, expected, dtype)
            self.flash_failure = first_line(error)

    def _prove(self, kind: type[KVCache[Any]], expected: Tensor, dtype: torch.dtype) -> None:
        self.cache = kind(self.device)
        self.allocate(len(_SAMPLES), 3 * len(_SAMPLES) * kind.block_size, None)
        self.continues_prompts = True
        try:
            with self._states.testing_reading() if self._states else nullcontext():
                found = self._run_samples(len(_SAMPLES), 7)
            Gap.between(found, expected, dtype).require_rounding("its logits differ")
        except Exception as error:  # ours, or a mixer's that takes only one token after it has a state
            raise_if_out_of_memory(error)
            if not self.is_hybrid:
                raise
            self.continues_prompts = False
            Gap.between(self._run_samples(len(_SAMPLES), 7), expected, dtype).require_rounding("its logits differ")
        if not self.cache.bytes_per_block and not self.is_hybrid:
            raise ModelError(NO_INTERFACE)

    def _keeps_bits(self) -> bool:
        alone = self._run_samples(1, max(_SAMPLES))
        if torch.equal(self._run_samples(len(_SAMPLES), 16), alone):
            return True
        if self._states is None:
            return False
        self._states.decodes_together = False
        keeps_bits = torch.equal(self._run_samples(len(_SAMPLES), 16), alone)
        self._states.decodes_together = not keeps_bits
        return keeps_bits

    def _run_samples(self, max_sequences: int, max_tokens: int) -> Tensor:
        return self._run(self._samples, _DECODED, max_sequences, max_tokens)

    def _run(self, rows: list[NDArray[np.int64]], decoded: int, max_sequences: int, max_tokens: int) -> Tensor:
        """Return the logits at the rows' tokens. They are prefilled in chunks, and the last fed in as if chosen."""
        blocks = BlockManager(self.cache.num_blocks, self.cache.block_size)
        piece = self.piece(_SAMPLE_PIECE)
        scheduler = Scheduler(blocks, max_sequences, max_tokens, _SAMPLE_PIECE if piece == _PIECE else piece)
        samples = {Sequence(ids[: len(ids) - decoded].tolist(), scores_prompt=True): ids for ids in rows}
        found: dict[Sequence, list[Tensor]] = {sequence: [] for sequence in samples}
        for sequence in samples:
            scheduler.add(sequence)
        while chunks := scheduler.schedule():
            wanted = [(chunk, position) for chunk in chunks for position in range(chunk.start, chunk.end)]
            for (chunk, _), row in zip(wanted, self.logits(chunks, wanted), strict=True):
                found[chunk.sequence].append(row)
            for sequence in [chunk.sequence for chunk in chunks if chunk.is_last]:
                if len(sequence.tokens) == len(samples[sequence]):
                    scheduler.remove(sequence)
                else:
                    sequence.tokens.append(int(samples[sequence][len(sequence.tokens)]))
        return torch.stack([row for logits in found.values() for row in logits])
