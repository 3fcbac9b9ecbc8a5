"""Apply a generation config's rarer keys, such as `min_length`, with transformers' own logits processors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import transformers as hf
from torch import Tensor

from padwise.runtime.generation.request import SamplingParams

PROCESSOR_KEYS = (
    *("sequence_bias", "encoder_repetition_penalty", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"),
    *("bad_words_ids", "min_length", "min_new_tokens", "forced_bos_token_id", "forced_eos_token_id"),
    *("remove_invalid_values", "exponential_decay_length_penalty", "suppress_tokens", "begin_suppress_tokens"),
    *("top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"),
)


class LogitsProcessors:
    """One request's processors. They apply its sampling settings too, since those stand between the others.

    Args:
        settings: Values for some of `PROCESSOR_KEYS`.
        sampling: The request's own settings.
        prompt: Its ids.
        most_tokens: How many tokens it may get.
        decoder_start: The id from which an encoder-decoder's answer starts. None for a decoder.
        device: Where the logits lie.
    """

    def __init__(
        self,
        settings: Mapping[str, Any],
        sampling: SamplingParams,
        prompt: list[int],
        most_tokens: int,
        decoder_start: int | None,
        device: str,
    ) -> None:
        self._start = prompt if decoder_start is None else [decoder_start]
        start, stops, source = len(self._start), list(sampling.stop_ids), torch.tensor([prompt], device=device)
        first_choice = start + (start == 1 and "forced_bos_token_id" in settings)
        forced = settings.get("forced_eos_token_id")
        self.forces_end = not set(stops).isdisjoint(forced if isinstance(forced, list) else [forced])
        # Each is None where it does nothing, and they stand in the order in which transformers applies them.
        makers: dict[str, Callable[[Any], Any]] = {
            "sequence_bias": hf.SequenceBiasLogitsProcessor,
            "encoder_repetition_penalty": lambda x: hf.EncoderRepetitionPenaltyLogitsProcessor(float(x), source),
            "repetition_penalty": lambda x: hf.RepetitionPenaltyLogitsProcessor(float(x)) if x != 1 else None,
            "no_repeat_ngram_size": hf.NoRepeatNGramLogitsProcessor,
            "encoder_no_repeat_ngram_size": lambda x: hf.EncoderNoRepeatNGramLogitsProcessor(x, source),
            "bad_words_ids": lambda x: hf.NoBadWordsLogitsProcessor(x, stops or None),
            "min_length": lambda x: hf.MinLengthLogitsProcessor(x, stops, device) if stops else None,
            "forced_bos_token_id": hf.ForcedBOSTokenLogitsProcessor,
            "forced_eos_token_id": lambda x: (
                hf.ForcedEOSTokenLogitsProcessor(start + most_tokens, x, device) if self.forces_end else None
            ),
            "remove_invalid_values": lambda _: hf.InfNanRemoveLogitsProcessor(),
            "exponential_decay_length_penalty": lambda x: (
                hf.ExponentialDecayLengthPenalty(x, stops, start) if stops else None
            ),
            "suppress_tokens": lambda x: hf.SuppressTokensLogitsProcessor(x, device),
            "begin_suppress_tokens": lambda x: hf.SuppressTokensAtBeginLogitsProcessor(x, first_choice, device),
        }
        if sampling.temperature:
            makers |= {
                "temperature": lambda x: hf.TemperatureLogitsWarper(float(x)),
                "top_h": hf.TopHLogitsWarper,
                "top_k": lambda x: hf.TopKLogitsWarper(int(x)) if x else None,
                "top_p": lambda x: hf.TopPLogitsWarper(x) if x < 1 else None,
                "min_p": lambda x: hf.MinPLogitsWarper(x) if x else None,
                "typical_p": hf.TypicalLogitsWarper,
                "epsilon_cutoff": hf.EpsilonLogitsWarper,
                "eta_cutoff": lambda x: hf.EtaLogitsWarper(x, device=device),
            }
        values = {**vars(sampling), **settings}
        if "min_new_tokens" in values:
            values["min_length"] = start + values["min_new_tokens"]
        self._processors = [each for name, make in makers.items() if name in values and (each := make(values[name]))]

    def apply(self, generated: Sequence[int], logits: Tensor) -> Tensor:
        """Give the row of logits from which the next token is to be chosen, with no further setting."""
        ids, scores = torch.tensor([[*self._start, *generated]], device=logits.device), logits[None].float()
        for processor in self._processors:
            scores = processor(ids, scores)
        return scores[0]
