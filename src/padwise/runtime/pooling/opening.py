"""Load the model that a sentence-transformers config runs."""

import inspect
from dataclasses import dataclass
from functools import partial

import transformers

from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.reading import ModelSource
from padwise.runtime.arguments import EngineOptions, read_for_engine
from padwise.runtime.loading import open_model
from padwise.runtime.pooling.input_encoder import InputEncoder
from padwise.runtime.pooling.loaded_modules import is_sentence_model
from padwise.runtime.pooling.readout import Readout
from padwise.runtime.pooling.runner import Runner
from padwise.runtime.pooling.sentence_config import SentenceConfig
from padwise.runtime.pooling.unsupported import UnsupportedError, refusing
from padwise.runtime.unpad.mixers import forward_afresh


@dataclass(frozen=True)
class RunnerOptions:
    """The arguments that `Embedder` and `Classifier` share."""

    max_length: int | None
    max_batch_tokens: int | None
    tuned: bool
    engine: EngineOptions


def read_with_own_tokenizer(model: ModelSource, options: EngineOptions) -> Checkpoint:
    """Read a model. A loaded sentence-transformers model brings its tokenizer, unless the options give another."""
    if options.get("tokenizer") is None and is_sentence_model(model):
        options = {**options, "tokenizer": getattr(model, "tokenizer", None)}
    return read_for_engine(model, options)


def open_runner(checkpoint: Checkpoint, config: SentenceConfig, readout: Readout, options: RunnerOptions) -> Runner:
    checkpoint.require_backend()
    with refusing(checkpoint.name):
        if config.is_saved and config.use == "embed" and _feeds_its_own_decoder(checkpoint):
            raise UnsupportedError("pooling the states of an encoder-decoder's decoder")
    needs_pooler = "pooler_output" in config.output
    model, spec = open_model(checkpoint, config.use, options.engine, needs_pooler=needs_pooler)
    for module in model.modules():
        if "dynamic" in str(getattr(module, "rope_type", "")):
            module.forward = partial(forward_afresh, module.forward)
    encoder = InputEncoder(checkpoint, spec, config.text, options.max_length, options.engine.get("allow_control"))
    return Runner(model, encoder, readout, options.max_batch_tokens, tuned=options.tuned)


def _feeds_its_own_decoder(checkpoint: Checkpoint) -> bool:
    """Say whether the model feeds its own decoder, as BART does. sentence-transformers then runs that too."""
    if not getattr(checkpoint.config, "is_encoder_decoder", False):
        return False
    backbone = transformers.MODEL_MAPPING.get(type(checkpoint.config), None)
    return isinstance(backbone, type) and "shift_tokens_right" in inspect.getsource(vars(backbone)["forward"])
