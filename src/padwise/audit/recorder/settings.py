"""A trainer's settings, and what its data set holds."""

from __future__ import annotations

import inspect
import sys
import traceback
from collections.abc import Iterator, Mapping
from itertools import accumulate, groupby
from typing import Any

from ...batch_keys import PER_TOKEN, TOKEN_TARGETS, filler_of

_MOST_ROWS = 1000
_SPLITTING = ("wrapped", "bfd_split")  # ways to pack that carry the rest of a long text over, and lose nothing
_TAIL = 3  # tokens, which hold an ending if there is one


def trainer_on_stack() -> Any:
    """Return the Trainer that is calling, or None."""
    module, frame = sys.modules.get("transformers.trainer"), inspect.currentframe()
    while module and frame:
        if isinstance(found := frame.f_locals.get("self"), module.Trainer):
            return found
        frame = frame.f_back
    return None


def is_padwise_calling() -> bool:
    """Say whether padwise itself is running the model, as it does in `unpad`'s self-test."""
    return any(frame.f_globals.get("__name__", "").startswith("padwise.") for frame, _ in traceback.walk_stack(None))


def tokenizer_of(trainer: Any) -> Any:
    for holder in (
        getattr(trainer, "processing_class", None),
        getattr(getattr(trainer, "data_collator", None), "tokenizer", None),
    ):
        if hasattr(tokenizer := getattr(holder, "tokenizer", holder), "added_tokens_decoder"):
            return tokenizer
    return None


def trains_on_samples(trainer: Any) -> bool:
    """Say whether the model writes what it is trained on, as in GRPO."""
    return hasattr(getattr(trainer, "args", None), "num_generations")


def teaches_preferences(trainer: Any) -> bool:
    """Say whether a trainer's rows are pairs of a chosen and a rejected answer, or answers with a verdict as in KTO."""
    dataset = getattr(trainer, "train_dataset", None)
    columns = list(getattr(dataset, "column_names", None) or ())
    if not columns and isinstance(dataset, list) and dataset and isinstance(dataset[0], Mapping):
        columns = list(dataset[0])
    has_verdicts = "label" in columns and any(name.startswith("completion") for name in columns)
    return has_verdicts or any(name.startswith("rejected") for name in columns)


def settings_of(trainer: Any) -> dict[str, Any]:
    """Read the settings, and facts on evenly spaced rows. A stream is left alone, as reading could use it up."""
    dataset, limit = trainer.train_dataset, getattr(trainer.args, "max_length", None)
    is_chunked = getattr(trainer.args, "packing", False) and getattr(trainer.args, "packing_strategy", "") in _SPLITTING
    rows = _rows(dataset)
    return {
        "max_length": limit,
        "rows": len(dataset) if rows else 0,
        "dropped": _dropped(dataset, rows, limit) if rows and limit else 0,
        "sequences": [] if is_chunked else [each for at, row in rows.items() for each in _sequences(at, row, limit)],
        "is_packed": any(len(_lengths(row)) > 1 for row in rows.values()),
        "teaches_preferences": teaches_preferences(trainer),
        "masks_prompts": 2 * sum(map(_masks_prompt, rows.values())) > len(rows),
        "same_sides": [number for number, row in rows.items() if _has_same_sides(row, limit)],
        "token_ids": sorted({each for row in rows.values() for ids, _ in _sides(row) for each in ids}),
    }


def _rows(dataset: Any) -> dict[int, Mapping[str, Any]]:
    """Read evenly spaced rows of stored data. Reading other kinds runs the user's code, which may keep state."""
    is_stored = hasattr(dataset, "with_format") and hasattr(dataset, "data") and dataset.format["type"] != "custom"
    if not is_stored and not isinstance(dataset, list):
        return {}
    numbers = range(0, len(dataset), max(-(-len(dataset) // _MOST_ROWS), 1))
    if is_stored:
        wanted = [name for name in dataset.column_names if name.endswith("_ids") or name in (*PER_TOKEN, "seq_lengths")]
        dataset = dataset.with_format(None, columns=wanted)
    rows = {number: dataset[number] for number in numbers}
    return {
        number: {key: value.tolist() if hasattr(value, "tolist") else value for key, value in row.items()}
        for number, row in rows.items()
        if isinstance(row, Mapping)
    }


def _sides(row: Mapping[str, Any]) -> Iterator[tuple[list[int], list[bool]]]:
    """Yield the ids of each text that a row trains, and whether each id is trained."""
    prompt = row.get("prompt_ids") or row.get("prompt_input_ids") or []
    for side in ("chosen", "rejected", "completion"):
        if ids := row.get(f"{side}_ids") or row.get(f"{side}_input_ids"):
            yield prompt + ids, [False] * len(prompt) + [True] * len(ids)
    if ids := row.get("input_ids"):
        trained = [True] * len(ids)
        for key in TOKEN_TARGETS:
            if isinstance(values := row.get(key), list) and len(values) == len(ids):
                trained = [was and value != filler_of(key) for was, value in zip(trained, values)]  # noqa: B905
        real = [at for at, flag in enumerate(row.get("attention_mask") or [1] * len(ids)) if flag and at < len(ids)]
        yield [ids[at] for at in real], [trained[at] for at in real]


def _lengths(row: Mapping[str, Any]) -> list[int]:
    numbered = [len(list(run)) for number, run in groupby(row.get("seq_idx") or ()) if number >= 0]
    return list(row.get("seq_lengths") or numbered)


def _sequences(number: int, row: Mapping[str, Any], limit: int | None) -> Iterator[tuple[int, int, bool, list[int]]]:
    """Yield each sequence's row, its length, whether anything is trained within the limit, and its last ids."""
    for ids, trained in _sides(row):
        ends = list(accumulate(_lengths(row))) or [len(ids)]
        for start, end in zip([0, *ends], ends):  # noqa: B905
            yield number, end - start, any(trained[start:end][1:limit]), ids[start:end][-_TAIL:]


def _masks_prompt(row: Mapping[str, Any]) -> bool:
    """Say whether a row's own labels leave its start out. A trainer may be told to pass over the other masks."""
    own = {key: row.get(key) for key in ("input_ids", "attention_mask", "labels")}
    return any(any(trained) and not any(trained[1:3]) for _, trained in _sides(own))


def _has_same_sides(row: Mapping[str, Any], limit: int | None) -> bool:
    sides = [ids[:limit] for ids, _ in _sides(row)]
    return len(sides) == 2 and "input_ids" not in row and sides[0] == sides[1]


def _dropped(dataset: Any, kept: Mapping[int, Mapping[str, Any]], limit: int) -> int:
    """Count the rows that TRL filtered out for their length.

    They stay in the table under the data set. Their lengths tell them from rows that the user left out.
    """
    if isinstance(dataset, list) or dataset.data.num_rows <= len(dataset):
        return 0

    def too_long(rows: Mapping[int, Mapping[str, Any]], total: int) -> float:
        return total * sum(any(len(ids) >= limit for ids, _ in _sides(row)) for row in rows.values()) / len(rows)

    hidden = dataset.data.num_rows - len(dataset)
    excess = too_long(_rows(type(dataset)(dataset.data)), dataset.data.num_rows) - too_long(kept, len(dataset))
    return int(hidden) if 2 * excess > hidden else 0
