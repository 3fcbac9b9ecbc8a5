"""From logits to the log-probabilities of chosen tokens, on the device that holds the logits."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from padwise.batching.alone import Gap, sample_sequences
from padwise.checkpoint.loaded.stand_in import keeping_layers
from padwise.checkpoint.spec import TokenSpec
from padwise.errors import suppress_unless_out_of_memory

NOT_A_NUMBER = "the model's output is not a number. Run it in float32 or bfloat16, and check its weights"
LOOKS_AHEAD = "the model sees the tokens that it would score, or how many they are. Give a causal language model"
ROWS_AT_A_TIME = 256  # of logits, which a softmax copies twice in float32


class Logprob(NamedTuple):
    own: float
    top: dict[int, float]  # the likeliest ids, the best first


def log_probabilities(logits: Tensor, tokens: Sequence[int], alternatives: int = 0) -> list[Logprob]:
    """Return the log-probability of one token in each row of logits, with that many of the likeliest ids."""
    found: list[Logprob] = []
    for start in range(0, len(tokens), ROWS_AT_A_TIME):
        rows = logits[start : start + ROWS_AT_A_TIME].log_softmax(-1, dtype=torch.float32)
        chosen = torch.tensor(tokens[start : start + ROWS_AT_A_TIME], device=rows.device)
        own = rows.gather(1, chosen[:, None]).flatten().tolist()
        if alternatives:
            values, ids = (each.tolist() for each in rows.topk(min(alternatives, rows.shape[1])))
            found += [Logprob(each, dict(zip(*top, strict=True))) for each, *top in zip(own, ids, values, strict=True)]
        else:
            found += [Logprob(each, {}) for each in own]
    return found


@torch.inference_mode()
def looks_ahead(model: PreTrainedModel, spec: TokenSpec) -> bool:
    """Say whether a decoder's logits depend on later tokens, as XLNet's do, or on their number, as ProphetNet's do.

    Such a model can still generate, but not score.
    """
    start, *endings = (each.tolist() for each in sample_sequences(spec, (2, 6, 9)))
    rows = (torch.tensor([start + ending], device=model.device) for ending in endings)
    # If the model's own code fails, scoring will meet that error too, and report it.
    with suppress_unless_out_of_memory(), keeping_layers(model):
        first, second = (model(input_ids=row, use_cache=False).logits[0, : len(start)] for row in rows)
        return bool(first.isfinite().all()) and not Gap.between(first, second, model.dtype).is_rounding
    return False
