"""The values that new embedding rows start from."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from padwise.editing.change import CannotEdit
from padwise.tokens.embeddings import Embeddings
from padwise.tokens.tensors import Rows

# Of each column's spread. It sets the rows apart in bfloat16 too, and moves their logits far less than they trail by.
_NOISE = 0.04


def start_rows(
    embeddings: Embeddings, ids: Sequence[int], tokens: int, likes: Mapping[int, Sequence[int]]
) -> dict[str, Rows]:
    """For each tensor, a row for each of `ids`: near the mean of its first `tokens` rows.

    A mean row's logit is the mean logit, so it takes less than an even share of the probability. An id in `likes` gets
    the mean input row of the ids that it maps to.
    """
    inputs = [*embeddings.inputs, *(() if embeddings.own_head else embeddings.heads)]
    started = {}
    for table in (*embeddings.inputs, *embeddings.heads, *embeddings.biases):
        mean, spread = table.mean_and_spread(tokens)
        rows = np.stack([table[likes[i]].mean(0) if i in likes and table in inputs else mean for i in ids])
        if rows.ndim == 2:  # by id, so that the copies of a tied table get the same
            rows += _NOISE * spread * np.stack([np.random.default_rng(i).standard_normal(len(mean)) for i in ids])
        started[table.name] = rows
    return started


def require_editable(embeddings: Embeddings, rows: int, config: Mapping[str, Any]) -> None:
    """Refuse to give a model `rows` rows where that would damage it."""
    for table in embeddings.quantised:
        raise CannotEdit(f"{table.name} is quantised. Edit the model in full precision, and quantise it afterwards.")
    present = len(embeddings.input)
    is_ambiguous = any(value == present for key, value in config.items() if "vocab_size" not in key)
    for table in embeddings.strangers if rows > present and not is_ambiguous else ():
        raise CannotEdit(f"{table.name} has a row for each token too, and padwise cannot grow it. Resize it by hand.")


def peft_setting(embeddings: Embeddings, ids: Sequence[int]) -> list[int] | dict[str, list[int]]:
    """The `trainable_token_indices` that train these rows. A head that is not tied has to be named."""
    if (head := embeddings.own_head) is None:
        return list(ids)
    return {table.name.removesuffix(".weight"): list(ids) for table in (embeddings.input, head)}
