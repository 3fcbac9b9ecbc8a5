"""The arguments that `Generator`, `Scorer`, `Embedder` and `Classifier` take alike."""

from collections.abc import Mapping
from typing import Annotated, Any, cast

import torch

from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.reading import ModelSource, read_checkpoint
from padwise.encoding.control import AllowControl
from padwise.errors import PadwiseError
from padwise.options import ModelOptions


class EngineOptions(ModelOptions, total=False):
    """How an engine reads a model, and how it runs it."""

    device: Annotated[
        str | None,
        """Where to run, such as "cuda:1". By default a loaded model's own device, or else CUDA if there is any.""",
    ]
    dtype: Annotated[
        str | torch.dtype | None,
        '"float32", "bfloat16" or "float16", or the torch dtype. By default float32 on a CPU, and the '
        "model's own on a GPU. In 16 bits, rounding depends on the batch.",
    ]
    allow_control: Annotated[
        AllowControl,
        'Control tokens that content may write by spelling them, or "all" for text that is already rendered. '
        "By default such text is encoded as ordinary text.",
    ]


_ON_RUNNING = EngineOptions.__annotations__.keys() - ModelOptions.__annotations__.keys()


def read_for_engine(model: ModelSource, options: EngineOptions) -> Checkpoint:
    """Read the model's files. The reader gets any unknown option too, and refuses it."""
    on_reading = {name: value for name, value in options.items() if name not in _ON_RUNNING}
    return read_checkpoint(model, **cast(ModelOptions, on_reading))


def require_list(given: object, noun: str) -> None:
    """Refuse a single text or row, whose characters or keys would otherwise be taken for the inputs."""
    if isinstance(given, str | Mapping):
        raise PadwiseError(f"{noun}s is a list. Put a single {noun} in one: [{noun}].")


def is_text_pair(given: Any) -> bool:
    return isinstance(given, list | tuple) and len(given) == 2 and all(isinstance(each, str) for each in given)
