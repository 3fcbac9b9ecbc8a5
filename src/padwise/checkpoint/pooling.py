"""How a model turns its token states into one vector, in a folder or in a GGUF file."""

from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.gguf.file import Gguf
from padwise.errors import ModelError

GGUF_POOLINGS = {1: "mean", 2: "cls", 3: "lasttoken"}


def gguf_pooling_key(gguf: Gguf) -> str:
    return gguf.setting("pooling_type")[1]


def pooling_steps(checkpoint: Checkpoint) -> list[str]:
    """List steps such as "mean pooling" and "Normalize". A model with silent or broken files has none."""
    if gguf := checkpoint.gguf:
        mode = GGUF_POOLINGS.get(gguf.setting("pooling_type")[0])
        return [f"{mode} pooling"] if mode else []
    try:
        return checkpoint.sentence_modules.steps
    except ModelError:
        return []


def usual_length(checkpoint: Checkpoint) -> int | None:
    """Return the length at which sentence-transformers cuts a text, often well short of the model's context."""
    return checkpoint.sentence_modules.max_length if pooling_steps(checkpoint) and not checkpoint.gguf else None
