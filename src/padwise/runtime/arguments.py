"""The arguments that `Generator`, `Scorer`, `Embedder` and `Classifier` take alike."""

from typing import Annotated

import torch

from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.reading import ModelSource, read_checkpoint
from padwise.options import ModelOptions, TextOptions, require_among, select


class EngineOptions(TextOptions, total=False):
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


def read_for_engine(model: ModelSource, options: EngineOptions) -> Checkpoint:
    require_among(options, EngineOptions)
    return read_checkpoint(model, **select(options, ModelOptions))
