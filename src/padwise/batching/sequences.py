"""Read what a user gives a collator: check each example, take its pads off and part its packed sequences."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from padwise.errors import PadwiseError
from padwise.records.record import LOSS_MASKS
from padwise.records.unpacking import LAYOUT_COLUMNS, UnpackingError, unpack_row

PerToken = dict[str, NDArray[Any]]  # one sequence's `input_ids`, and perhaps `token_type_ids` and `labels`


def sequences_in(example: Mapping[str, Any], index: int, *, with_labels: bool) -> list[PerToken]:
    if not isinstance(example, Mapping) or example.get("input_ids") is None:
        raise PadwiseError(f"Example {index} has no 'input_ids'. Encode it first, with SafeTokenizer.")
    size = len(integers(example, "input_ids", index))
    keys = ["input_ids", "token_type_ids", *LAYOUT_COLUMNS]
    if with_labels:
        keys += ["labels", *LOSS_MASKS]
    columns = {key: integers(example, key, index, size) for key in keys if example.get(key) is not None}
    seq_lengths = None if example.get("seq_lengths") is None else integers(example, "seq_lengths", index)
    try:
        sequences = unpack_row(columns, seq_lengths).sequences()
    except UnpackingError as error:
        raise PadwiseError(f"In example {index}, {error}.") from error
    if not sequences:
        raise PadwiseError(f"Example {index} has no tokens. Remove empty rows from the data.")
    return sequences


def integers(example: Mapping[str, Any], key: str, index: int, size: int | None = None) -> NDArray[np.int64]:
    try:
        values = np.asarray(example[key])
    except ValueError:  # lists of unequal lengths
        values = np.asarray(None)
    if values.ndim != 1 or size not in (None, values.size) or (values.size and values.dtype.kind not in "iub"):
        raise PadwiseError(f"In example {index}, {key!r} should be a flat list with an integer for each token.")
    return values.astype(np.int64)


def has_token_labels(examples: Sequence[Mapping[str, Any]]) -> bool:
    """Whether a classifier's examples bring a class for each token, and none for the whole."""
    return all(
        isinstance(each, Mapping)
        and each.get("label") is None
        and np.shape(each.get("labels", 0)) == np.shape(each.get("input_ids", 0)) != ()
        and np.asarray(each["labels"]).dtype.kind == "i"
        for each in examples
    )


def class_labels(examples: Sequence[Mapping[str, Any]]) -> NDArray[Any] | None:
    """Each example's `label`, or its `labels` where that is the name under which it brings one."""
    labels: list[Any] = [example.get("label") for example in examples]
    if all(label is None for label in labels):
        labels = [example.get("labels") for example in examples]
        if has_token_labels(examples) or all(label is None for label in labels):
            return None
    for index, label in enumerate(labels):
        if np.asarray(label).dtype.kind not in "iubf" or np.shape(label) != np.shape(labels[0]):
            raise PadwiseError(f"Example {index} has the label {label!r:.40}. Give each a class index or a score.")
    array = np.stack([np.asarray(label) for label in labels])
    return array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
