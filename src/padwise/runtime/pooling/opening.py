"""Load the model that a sentence-transformers config runs."""

import inspect

import torch
import transformers
from transformers import PreTrainedModel

from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.spec import TokenSpec
from padwise.runtime.loading import open_model
from padwise.runtime.pooling.sentence_config import SentenceConfig
from padwise.runtime.pooling.unsupported import UnsupportedError, refusing


def open_saved_model(
    checkpoint: Checkpoint, config: SentenceConfig, device: str | None, dtype: str | torch.dtype | None
) -> tuple[PreTrainedModel, TokenSpec]:
    checkpoint.require_backend()
    with refusing(checkpoint.name):
        if config.is_saved and config.use == "embed" and _feeds_its_own_decoder(checkpoint):
            raise UnsupportedError("pooling the states of an encoder-decoder's decoder")
    return open_model(checkpoint, config.use, device, dtype, needs_pooler="pooler_output" in config.output)


def _feeds_its_own_decoder(checkpoint: Checkpoint) -> bool:
    """As BART does. sentence-transformers runs all of such a model, and of the others only the encoder."""
    if not getattr(checkpoint.config, "is_encoder_decoder", False):
        return False
    backbone = transformers.MODEL_MAPPING.get(type(checkpoint.config), None)
    return isinstance(backbone, type) and "shift_tokens_right" in inspect.getsource(vars(backbone)["forward"])
