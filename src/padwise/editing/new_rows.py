"""The values that new embedding rows start from."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from padwise.checkpoint.weights.embeddings import Embeddings
from padwise.checkpoint.weights.starts import start_noise
from padwise.checkpoint.weights.tensors import Rows
from padwise.editing.change import CannotEdit


class Start(NamedTuple):
    like: Sequence[int] = ()  # the input row is the mean of these ids'
    keeps_input: bool = False  # where the head is not tied, one of a token's two rows may be trained
    keeps_head: bool = False


def start_rows(embeddings: Embeddings, ids: Sequence[int], tokens: int, starts: Mapping[int, Start]) -> dict[str, Rows]:
    """Make a row in each tensor for each of `ids`, near the mean of that tensor's first `tokens` rows.

    A mean row's logit is the mean logit, so it takes less than an even share of the probability.
    """
    inputs = [*embeddings.inputs, *(() if embeddings.own_head else embeddings.heads)]
    started = {}
    for table in embeddings.tables:
        mean, std = table.mean_and_std(tokens)
        started[table.name] = rows = np.empty((len(ids), *mean.shape), np.float32)
        for index, token_id in enumerate(ids):
            start, is_input = starts.get(token_id, Start()), table in inputs
            if start.keeps_input if is_input else start.keeps_head:
                rows[index] = table[[token_id]][0]
                continue
            rows[index] = table[start.like].mean(0) if start.like and is_input else mean
            if mean.ndim:
                rows[index] += start_noise(token_id, std)
    return started


def require_editable(embeddings: Embeddings, rows: int, config: Mapping[str, Any]) -> None:
    """Refuse to give a model `rows` rows where that would damage it."""
    if embeddings.quantised:
        name = embeddings.quantised[0].name
        raise CannotEdit(f"{name} is quantised. Edit the model in full precision, and quantise it afterwards.")
    present = len(embeddings.input)
    is_coincidence = any(value == present for key, value in config.items() if "vocab_size" not in key)
    if rows > present and embeddings.unrecognised and not is_coincidence:
        name = embeddings.unrecognised[0].name
        raise CannotEdit(f"{name} has a row for each token too, and padwise cannot grow it. Resize it by hand.")
