"""Read what a user gives a collator: check each example, take its pads off and part its packed sequences."""

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
from numpy.typing import NDArray

from padwise.batch_keys import IMAGE_FEATURES, KNOWN_TO_COLLATOR, LOSS_MASKS, TOKEN_LAYOUT, TOKEN_TYPES
from padwise.errors import PadwiseError
from padwise.messages.media import has_content, is_image_array_name, is_image_name, media_key, why_not_taken
from padwise.records.other_masks import HOW_TO_APPLY, unapplied_mask
from padwise.records.unpacking import UnpackingError, unpack_row

PerToken = dict[str, NDArray[Any]]  # one sequence's `input_ids`, and perhaps its token types, `labels` and `MASKABLE`

MASKABLE = "maskable"  # whether a token may become a target of masked language modelling


def sequences_in(example: Mapping[str, Any], index: int, *, with_labels: bool, to_mask: bool = False) -> list[PerToken]:
    """Part one example into its sequences. With `to_mask`, its masks say which tokens may become targets."""
    if not isinstance(example, Mapping) or example.get("input_ids") is None:
        raise PadwiseError(f"Example {index} has no 'input_ids'. Encode it first, with SafeTokenizer.")
    _require_no_other_arrays(example, index)
    size = len(integers(example, "input_ids", index))
    _require_uncut(example, index, size)
    keys = ["input_ids", *TOKEN_TYPES, *TOKEN_LAYOUT]
    if with_labels:
        if name := unapplied_mask(example):
            raise PadwiseError(f"Example {index} has {name!r}, {HOW_TO_APPLY}.")
        keys += ["labels", *LOSS_MASKS]
    if to_mask:
        keys.append("special_tokens_mask")
    columns: PerToken = {key: integers(example, key, index, size) for key in keys if example.get(key) is not None}
    if to_mask:
        columns[MASKABLE] = columns.pop("special_tokens_mask", np.zeros(size)) == 0
        for name in filter(columns.__contains__, LOSS_MASKS):
            columns[MASKABLE] &= (columns[name] if "labels" in columns else columns.pop(name)) != 0
    seq_lengths = None if example.get("seq_lengths") is None else integers(example, "seq_lengths", index)
    try:
        sequences = unpack_row(columns, seq_lengths).sequences()
    except UnpackingError as error:
        raise PadwiseError(f"In example {index}, {error}.") from error
    if not sequences:
        raise PadwiseError(f"Example {index} has no tokens. Remove empty rows from the data.")
    return sequences


def image_arrays_in(example: Mapping[str, Any], index: int) -> dict[str, NDArray[Any]]:
    """Return the arrays that a processor made of an example's images, however a data set has stored them."""
    arrays = {}
    for key in example:
        if is_image_array_name(key) and has_content(value := example[key]) and _is_array(value):
            try:
                array = np.asarray(value.float() if "bfloat16" in str(getattr(value, "dtype", "")) else value)
            except ValueError as error:
                raise PadwiseError(f"In example {index}, the parts of {key!r} differ in size.") from error
            arrays[key] = array.astype(np.float32) if array.dtype == np.float64 else array
    if all(each.ndim < 2 for each in arrays.values()):  # With no pixels, a column such as `image_size` is metadata.
        return {}
    if [each.ndim for each in arrays.values()] == [3]:  # one image, without the axis that counts them
        return {key: each[None] for key, each in arrays.items()}
    return arrays


def _require_uncut(example: Mapping[str, Any], index: int, size: int) -> None:
    if example.get("position_ids") is not None and (whole := len(integers(example, "position_ids", index))) > size:
        raise PadwiseError(
            f"Example {index} has {size:,} tokens and {whole:,} 'position_ids', so it was cut after it was packed. "
            "With SFTTrainer, pass max_length=None."
        )


def _require_no_other_arrays(example: Mapping[str, Any], index: int) -> None:
    """Refuse an array that the batch would lack, since the model may need it. Texts and single numbers are notes."""
    others = {key: example[key] for key in example if key not in KNOWN_TO_COLLATOR}
    if not others.keys().isdisjoint(IMAGE_FEATURES):  # Its images have been encoded.
        others = {key: each for key, each in others.items() if not is_image_array_name(key) and not is_image_name(key)}
    if key := media_key(others):
        remedy = (
            "its images are not encoded. Encode it with SafeTokenizer" if is_image_name(key) else why_not_taken(key)
        )
        raise PadwiseError(f"Example {index} has {key!r}, and {remedy}.")
    if key := next((key for key, value in others.items() if _is_array(value)), None):
        raise PadwiseError(
            f"Example {index} has the array {key!r}, which Collator cannot put into a batch. "
            "Remove that column, or use a collator that knows it."
        )


def _is_array(value: Any) -> bool:
    if isinstance(value, Mapping):  # such as all that a processor returned
        return any(getattr(each, "ndim", 0) and _is_array(each) for each in value.values())
    if getattr(value, "ndim", 0):
        return (
            _is_array(value[0])
            if str(value.dtype) == "object" and len(value)
            else _is_array(value.reshape(-1)[:1].tolist())
        )
    if not isinstance(value, list | tuple):
        return False
    first = next((item for item in value if item is not None), None)
    return isinstance(first, Number) or _is_array(first)


def integers(example: Mapping[str, Any], key: str, index: int, size: int | None = None) -> NDArray[np.int64]:
    try:
        values = np.asarray(example[key])
    except ValueError:  # lists of unequal lengths
        values = np.asarray(None)
    if values.ndim != 1 or size not in (None, values.size) or (values.size and values.dtype.kind not in "iub"):
        raise PadwiseError(f"In example {index}, {key!r} should be a flat list with an integer for each token.")
    return values.astype(np.int64)


def has_token_labels(examples: Sequence[Mapping[str, Any]]) -> bool:
    """Say whether a classifier's examples bring a class for each token, and none for the whole."""
    return all(
        isinstance(each, Mapping)
        and each.get("label") is None
        and np.shape(each.get("labels", 0)) == np.shape(each.get("input_ids", 0)) != ()
        and np.asarray(each["labels"]).dtype.kind == "i"
        for each in examples
    )


def class_labels(examples: Sequence[Mapping[str, Any]]) -> NDArray[Any] | None:
    """Stack each example's `label`, or its `labels` where that is the name under which it brings one."""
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
