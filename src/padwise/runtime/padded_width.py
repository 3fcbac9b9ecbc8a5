"""How wide an engine's padded batches may be, for a model that cannot run without pads."""

from transformers import PreTrainedModel

from padwise.batching.pad_effect import safe_width
from padwise.batching.padding import Side
from padwise.checkpoint.architecture import rope_limit
from padwise.checkpoint.spec import TokenSpec

# Past these many columns a model attends differently, and it counts pads among them.
_COLUMN_LIMITS = ("attention_chunk_size", "floor_scale", "keep_window_size", "index_topk", "indexer_budget")


def widest_padded_batch(model: PreTrainedModel, spec: TokenSpec, side: Side, pad_id: int) -> float:
    """Return the most columns in which pads change no result, beyond what a self-test's few tokens can show."""
    limits = [getattr(model.config.get_text_config(), key, None) for key in _COLUMN_LIMITS]
    limits += [rope_limit(model.config), safe_width(model, spec, side, pad_id)]
    return min((each for each in limits if isinstance(each, int)), default=float("inf"))
