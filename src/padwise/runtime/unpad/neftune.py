"""Keep NEFTune's noise as large as in the batch, since NEFTune divides it by the root of the width that it sees."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from transformers import PreTrainedModel


@contextmanager
def noise_as_in_the_batch(backbone: PreTrainedModel, width: int, batch_width: int) -> Iterator[None]:
    settings = vars(backbone.get_input_embeddings())
    if (alpha := settings.get("neftune_noise_alpha")) is None:
        yield
        return
    settings["neftune_noise_alpha"] = alpha * math.sqrt(width / batch_width)
    try:
        yield
    finally:
        settings["neftune_noise_alpha"] = alpha
