"""Load a PEFT adapter into its base model."""

import warnings
from typing import Any

import transformers

from padwise.checkpoint.weights.adapter import Adapter
from padwise.checkpoint.weights.embeddings import module_of
from padwise.errors import ModelError, first_line, missing_extra

_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


def base_loader(adapter: Adapter, default: Any) -> tuple[Any, dict[str, int]]:
    """The class that the adapter was trained on, since its weights are named after it, and that class's options."""
    named = (adapter.config.get("auto_mapping") or {}).get("base_model_class")
    name = _CLASSES.get(adapter.config.get("task_type") or "", named or "")
    heads = [len(each) for each in adapter.tables if module_of(each.name) in ("classifier", "score", "out_proj")]
    return getattr(transformers, name, default), {"num_labels": heads[-1]} if heads and "Classif" in name else {}


def merged(model: Any, adapter: Adapter) -> Any:
    try:
        import peft
    except ImportError as error:
        raise missing_extra("all", "Running an adapter") from error
    if (saved := adapter.saved_input) and len(saved) != model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(saved), mean_resizing=False)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")
            return peft.PeftModel.from_pretrained(model, adapter.files.folder).merge_and_unload()
    except Exception as error:  # PEFT's, on weights that do not fit or a method that cannot be merged
        problem = f"cannot be merged into its base ({first_line(error)})"
        raise ModelError(f"{adapter.files.name}: {problem}. Load it yourself, and pass the model.") from error
