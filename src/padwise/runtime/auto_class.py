"""Which of transformers' Auto classes loads a model."""

from typing import Any

import transformers

from padwise.checkpoint.architecture import Architecture
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.heads import Head, own_auto_classes

# For each Auto class, the mapping that holds the configs for which it has a model.
_MAPPINGS = {
    "AutoModel": "MODEL_MAPPING",
    "AutoModelForTextEncoding": "MODEL_FOR_TEXT_ENCODING_MAPPING",
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "AutoModelForMaskedLM": "MODEL_FOR_MASKED_LM_MAPPING",
    "AutoModelForSequenceClassification": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "AutoModelForTokenClassification": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
    "AutoModelForQuestionAnswering": "MODEL_FOR_QUESTION_ANSWERING_MAPPING",
}


def auto_class(checkpoint: Checkpoint, architecture: Architecture, head: Head) -> Any:
    """Return the class that loads the model with this head, or as a backbone for `Head.UNSTATED`, if there is one.

    An adapter's weights are named after the class that it was trained on, so its base always gets that one.
    """
    if checkpoint.adapter:
        if hasattr(transformers, checkpoint.adapter.base_class or ""):
            return getattr(transformers, checkpoint.adapter.base_class or "")
        head = head if architecture.head in (Head.UNSTATED, Head.OTHER) else architecture.head
    own_code = getattr(checkpoint.config, "auto_map", {}) if checkpoint.trust_remote_code else {}
    for name in _candidates(checkpoint, architecture, head):
        if name in own_code or type(checkpoint.config) in getattr(transformers, _MAPPINGS[name]):
            return getattr(transformers, name)
    return None


def _candidates(checkpoint: Checkpoint, architecture: Architecture, head: Head) -> list[str]:
    if checkpoint.trust_remote_code and head is architecture.head and (own := own_auto_classes(checkpoint)):
        return [name for name in _MAPPINGS if name in own]  # a reward model, say, is often filed under AutoModel
    match head:
        case Head.LANGUAGE_MODEL if architecture.kind == "encoder-decoder":
            return ["AutoModelForSeq2SeqLM", "AutoModelForImageTextToText"]
        case Head.LANGUAGE_MODEL if _adapts_a_multimodal_model(checkpoint):
            return ["AutoModelForImageTextToText", "AutoModelForCausalLM"]
        case Head.LANGUAGE_MODEL:
            return ["AutoModelForCausalLM", "AutoModelForImageTextToText"]
        case Head.MASKED_LANGUAGE_MODEL:
            return ["AutoModelForMaskedLM"]
        case Head.SEQUENCE_CLASSIFIER:
            return ["AutoModelForSequenceClassification"]
        case Head.TOKEN_CLASSIFIER:
            return ["AutoModelForTokenClassification"]
        case Head.QUESTION_ANSWERING:
            return ["AutoModelForQuestionAnswering"]
    # Of an encoder that was saved without its decoder, AutoModel would make up a random one.
    return ["AutoModelForTextEncoding", "AutoModel"] if architecture.kind == "encoder" else ["AutoModel"]


def _adapts_a_multimodal_model(checkpoint: Checkpoint) -> bool:
    """Say whether an adapter names a multimodal model's layers, which AutoModelForCausalLM may load by other names."""
    tables = checkpoint.adapter.tables if checkpoint.adapter else []
    return any(".language_model." in table.name for table in tables)
