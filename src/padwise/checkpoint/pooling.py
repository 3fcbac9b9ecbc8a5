"""How a model turns its token states into one vector, in a folder or in a GGUF file."""

from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.gguf.file import Gguf
from padwise.errors import ModelError

GGUF_POOLINGS = {1: "mean", 2: "cls", 3: "lasttoken"}


def gguf_pooling_key(gguf: Gguf) -> str:
    return gguf.setting("pooling_type")[1]


def pooling_steps(checkpoint: Checkpoint) -> list[str]:
    """Such as "mean pooling" and "Normalize". None for a model that does not say, or whose files are broken."""
    if gguf := checkpoint.gguf:
        mode = GGUF_POOLINGS.get(gguf.setting("pooling_type")[0])
        return [f"{mode} pooling"] if mode else []
    try:
        return checkpoint.sentence_modules.steps
    except ModelError:
        return []


def usual_length(checkpoint: Checkpoint) -> int | None:
    """Where sentence-transformers cuts a text, which is often well short of the model's context."""
    return checkpoint.sentence_modules.max_length if pooling_steps(checkpoint) and not checkpoint.gguf else None
