"""What head a model has: the layer on top of its backbone, which decides what the model is for."""

import re
from collections.abc import Iterator
from enum import Enum

from padwise.checkpoint.checkpoint import Checkpoint, inside_wrappers
from padwise.checkpoint.files import GENERATION_CONFIG
from padwise.checkpoint.settings import config_value


class Head(Enum):
    """Each value completes the sentence "This model is ..."."""

    LANGUAGE_MODEL = "a language model"
    MASKED_LANGUAGE_MODEL = "a masked language model"
    SEQUENCE_CLASSIFIER = "a sequence classifier"  # rerankers and reward models too
    TOKEN_CLASSIFIER = "a token classifier"
    QUESTION_ANSWERING = "a model that marks answers in a text"
    FEATURE_EXTRACTOR = "a feature extractor"  # trained with no head
    OTHER = "a model for another task"
    UNSTATED = "a backbone with no head"  # or a tokenizer without a model

    @property
    def classifies(self) -> bool:
        """Whether its labels are classes, scores or places, and not tokens."""
        return self in (Head.SEQUENCE_CLASSIFIER, Head.TOKEN_CLASSIFIER, Head.QUESTION_ANSWERING, Head.OTHER)


_OF_PEFT_TASK = {
    "CAUSAL_LM": Head.LANGUAGE_MODEL,
    "SEQ_2_SEQ_LM": Head.LANGUAGE_MODEL,
    "SEQ_CLS": Head.SEQUENCE_CLASSIFIER,
    "TOKEN_CLS": Head.TOKEN_CLASSIFIER,
    "QUESTION_ANS": Head.QUESTION_ANSWERING,
    "FEATURE_EXTRACTION": Head.FEATURE_EXTRACTOR,
}
# transformers and the code that comes with models both name a class after its head. The first match counts.
_OF_CLASS_NAME = {
    "ForTokenClassification|ProcessReward": Head.TOKEN_CLASSIFIER,
    "ForSequenceClassification|Reward": Head.SEQUENCE_CLASSIFIER,
    "ForQuestionAnswering": Head.QUESTION_ANSWERING,
    "ForMaskedLM": Head.MASKED_LANGUAGE_MODEL,
    "For(Causal|Seq2Seq|Multimodal)LM|For(Conditional)?Generation|LMHeadModel|WithLMHead": Head.LANGUAGE_MODEL,
}


def read_head(checkpoint: Checkpoint) -> Head:
    """Find the model's head. An adapter's task decides, since it brings its head. Otherwise the class does."""
    if checkpoint.adapter and (task := checkpoint.adapter.config.get("task_type")) in _OF_PEFT_TASK:
        return _OF_PEFT_TASK[task]
    for name in _names_of_class(checkpoint):
        if head := head_named_by(name):
            return head
    if (model := inside_wrappers(checkpoint.model)) is not None and model.can_generate():
        return Head.LANGUAGE_MODEL
    if not re.search("For(?!PreTraining)[A-Z]", class_name(checkpoint)):
        return Head.UNSTATED
    # transformers saves a generation config only for a model that generates.
    return Head.LANGUAGE_MODEL if GENERATION_CONFIG in checkpoint.files.paths else Head.OTHER


def head_named_by(name: str) -> Head | None:
    return next((head for pattern, head in _OF_CLASS_NAME.items() if re.search(pattern, name)), None)


def class_name(checkpoint: Checkpoint) -> str:
    """Name the model's class, or the one that an adapter says it was trained on. The name is empty if unknown."""
    if checkpoint.model is not None:
        return type(checkpoint.core_model).__name__
    if checkpoint.adapter and checkpoint.adapter.base_class:
        return checkpoint.adapter.base_class
    listed = config_value(checkpoint, "architectures")
    return str(listed[0]) if isinstance(listed, list) and listed else ""


def is_ctc(checkpoint: Checkpoint) -> bool:
    """Tell whether a model of sound with no decoder writes text. Before fine-tuning, only its tokenizer shows that."""
    names = list(_names_of_class(checkpoint))
    has_blank = "CTC" in type(checkpoint.tokenizer).__name__ and not any("Classification" in each for each in names)
    return has_blank or any(each.endswith("CTC") for each in names)


def own_auto_classes(checkpoint: Checkpoint) -> list[str]:
    """Return the Auto classes that load the model's class from the code that comes with it."""
    stored, suffix = config_value(checkpoint, "auto_map"), f".{class_name(checkpoint)}"
    auto_map = stored if isinstance(stored, dict) else {}
    return [auto_class for auto_class, target in auto_map.items() if str(target).endswith(suffix)]


def _names_of_class(checkpoint: Checkpoint) -> Iterator[str]:
    if checkpoint.model is not None:
        yield from (base.__name__ for base in type(checkpoint.core_model).__mro__)
    else:
        yield class_name(checkpoint)
        yield from own_auto_classes(checkpoint)
