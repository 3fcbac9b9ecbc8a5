"""How wide an engine's padded batches may be, for a model that cannot run without pads."""

import torch
from transformers import PreTrainedModel

from padwise.batching.pad_effect import safe_width
from padwise.batching.padding import Side
from padwise.batching.samples import sample_sequences
from padwise.checkpoint.architecture import rope_limit
from padwise.checkpoint.spec import TokenSpec
from padwise.errors import suppress_unless_out_of_memory
from padwise.runtime.loading import keeping_layers

# Past these many columns a model attends differently, and it counts pads among them.
_COLUMN_LIMITS = ("attention_chunk_size", "floor_scale", "keep_window_size", "index_topk", "indexer_budget")


def widest_padded_batch(model: PreTrainedModel, spec: TokenSpec, side: Side, pad_id: int) -> float:
    """Return the most columns in which pads change no result, beyond what a self-test's few tokens can show."""
    if _swaps_layers(model, spec):
        return 0
    limits = [getattr(model.config.get_text_config(), key, None) for key in _COLUMN_LIMITS]
    limits += [rope_limit(model.config), safe_width(model, spec, side, pad_id)]
    return min((each for each in limits if isinstance(each, int)), default=float("inf"))


def _swaps_layers(model: PreTrainedModel, spec: TokenSpec) -> bool:
    """Say whether a short input runs on other layers than a long one, as in BigBird. No short test then counts."""
    (ids,), layers = sample_sequences(spec, (4,)), list(model.modules())
    reader = model.get_encoder() if model.config.is_encoder_decoder else model
    with keeping_layers(model):
        with suppress_unless_out_of_memory(), torch.no_grad():
            reader(input_ids=torch.from_numpy(ids[None]).to(model.device))
        return list(model.modules()) != layers
