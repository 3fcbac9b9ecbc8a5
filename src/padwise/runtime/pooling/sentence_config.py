"""What a model's sentence-transformers files ask for, from its text to its vector or its scores."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.files import ModelFiles
from padwise.checkpoint.sentence_modules import MODEL_SETTINGS, TEXT_SETTINGS, Module, read_sentence_modules
from padwise.runtime.loading import Use
from padwise.runtime.pooling.loaded_modules import is_sentence_model, read_loaded_modules
from padwise.runtime.pooling.readout import OutputPath
from padwise.runtime.pooling.steps import NEXT_TOKEN, SCORES, TOKENS
from padwise.runtime.pooling.text_settings import TextSettings, read_text_settings
from padwise.runtime.pooling.unsupported import UnsupportedError, require_known

ModelType = Literal["SentenceTransformer", "CrossEncoder"]

# For each `transformer_task`: the head to load, and by default the output to read and the feature that it becomes.
_TASKS: dict[str, tuple[Use, str, str]] = {
    "feature-extraction": ("embed", "last_hidden_state", TOKENS),
    "sequence-classification": ("classify", "logits", SCORES),
    "text-generation": ("generate", "logits", NEXT_TOKEN),
}
_TEXT_KEYS = {
    *("transformer_task", "modality_config", "module_output_name", "processing_kwargs", "unpad_inputs", "backend"),
    *("max_seq_length", "do_lower_case", "query_length", "document_length", "query_expansion"),
    *("model_args", "model_kwargs", "tokenizer_args", "processor_kwargs", "config_args", "config_kwargs"),
}


@dataclass(frozen=True)
class SentenceConfig:
    files: ModelFiles
    use: Use
    output: OutputPath
    feature: str  # the name by which the modules know that output
    is_saved: bool = False  # whether the model has such files, of the type that was asked for
    modules: tuple[Module, ...] = ()  # those after the model
    text: TextSettings = field(default_factory=TextSettings)
    dimension: int | None = None  # vectors are cut to this
    activation: str | None = None  # of a reranker's scores


def read_sentence_config(checkpoint: Checkpoint, wanted: ModelType) -> SentenceConfig:
    """Read sentence-transformers' files.

    Like that library, it passes over an embedder's for a reranker, and the reverse.
    """
    if is_sentence_model(checkpoint.model):
        files, found = checkpoint.files, read_loaded_modules(checkpoint.model)
    else:
        files = checkpoint.own_files if checkpoint.model is not None else checkpoint.sentence_files
        found = read_sentence_modules(files)
    if found.model_type not in ("SentenceTransformer", "CrossEncoder"):
        raise UnsupportedError(f"the model_type {found.model_type!r} in {MODEL_SETTINGS}")
    if not found.modules or found.model_type != wanted:
        use, output, feature = _TASKS["sequence-classification" if wanted == "CrossEncoder" else "feature-extraction"]
        return SentenceConfig(files, use, (output,) if use != "embed" else (0,), feature)

    first, *others = found.modules
    if (first.is_built_in, first.kind, first.folder) != (True, "Transformer", ""):
        raise UnsupportedError(f"its module {first.type} in {first.folder or '.'!r}")
    require_known(found.text_settings, _TEXT_KEYS, TEXT_SETTINGS)
    settings, dimension = found.model_settings, found.model_settings.get("truncate_dim")
    if dimension is not None and (type(dimension) is not int or dimension < 1):
        raise UnsupportedError(f"the truncate_dim {dimension!r} in {MODEL_SETTINGS}")
    return SentenceConfig(
        files,
        *_model_call(found.text_settings),
        is_saved=True,
        modules=tuple(others),
        text=read_text_settings(found),
        dimension=dimension,
        activation=settings.get("activation_fn"),
    )


def _model_call(saved: Mapping[str, Any]) -> tuple[Use, OutputPath, str]:
    if (task := saved.get("transformer_task", "feature-extraction")) not in _TASKS:
        raise UnsupportedError(f"the transformer_task {task!r} in {TEXT_SETTINGS}")
    use, output, feature = _TASKS[task]
    if not (modalities := saved.get("modality_config")):
        return use, (output,), feature
    place = f"modality_config of {TEXT_SETTINGS}"
    if "message" in modalities and modalities.keys() - {"text", "message"}:
        raise UnsupportedError(f"the messages of a processor for images or sound, in {place}")
    if (call := modalities.get("message") or modalities.get("text")) is None:
        raise UnsupportedError(f"the modality {next(iter(modalities))!r} in {place}")
    if call["method"] != "forward":
        raise UnsupportedError(f"the method {call['method']!r} in {place}")
    named, feature = call["method_output_name"], saved["module_output_name"]
    if not named or (use == "generate" and (named, feature) != ("logits", NEXT_TOKEN)):
        raise UnsupportedError(f"the output {named!r} as {feature!r}, in {place}")
    return use, (named,) if isinstance(named, str) else tuple(named), feature
