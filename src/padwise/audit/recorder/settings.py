"""A trainer's settings, and what its data set holds."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from itertools import accumulate, groupby
from typing import Any

from ...batch_keys import PER_TOKEN, TOKEN_TARGETS, filler_of
from .loaders import spread_numbers
from .texts import as_json

# The columns that TRL's trainers make their sequences of. Under any other trainer, only a chat is sure to be one.
_CHAT_COLUMNS = ("messages", "tools", "chat_template_kwargs")
_TRL_COLUMNS = (*_CHAT_COLUMNS, "prompt", "completion", "chosen", "rejected")
_MASKING_SETTINGS = ("assistant_only_loss", "completion_only_loss")
_SPLITTING = ("wrapped", "bfd_split")  # ways to pack that carry the rest of a long text over, and lose nothing
_TAIL = 3  # tokens, which hold an ending if there is one


def tokenizer_of(trainer: Any) -> Any:
    for holder in (
        getattr(trainer, "processing_class", None),
        getattr(getattr(trainer, "data_collator", None), "tokenizer", None),
    ):
        if hasattr(tokenizer := getattr(holder, "tokenizer", holder), "added_tokens_decoder"):
            return tokenizer
    return None


def trains_on_samples(trainer: Any) -> bool:
    """Say whether the model writes what it is trained on, as in GRPO, and so whether the rows are only prompts."""
    arguments, columns = getattr(trainer, "args", None), _columns(trainer)
    has_answers = any(name.startswith(("completion", "chosen", "messages", "input_ids")) for name in columns)
    is_prompted = hasattr(arguments, "temperature") and "prompt" in columns and not has_answers
    return is_prompted or hasattr(arguments, "num_generations")


def _columns(trainer: Any) -> list[str]:
    dataset = getattr(trainer, "train_dataset", None)
    is_listed = isinstance(dataset, list) and dataset and isinstance(dataset[0], Mapping)
    return list(dataset[0] if is_listed else getattr(dataset, "column_names", None) or ())  # type: ignore[index]


def teaches_preferences(trainer: Any) -> bool:
    """Say whether a trainer's rows are pairs of a chosen and a rejected answer, or answers with a verdict as in KTO."""
    columns = _columns(trainer)
    has_verdicts = "label" in columns and any(name.startswith("completion") for name in columns)
    return has_verdicts or any(name.startswith("rejected") for name in columns)


def settings_of(trainer: Any, most: int) -> dict[str, Any]:
    """Read the settings, and facts on evenly spaced rows. A stream is left alone, as reading could use it up."""
    dataset, limit = trainer.train_dataset, getattr(trainer.args, "max_length", None)
    is_chunked = getattr(trainer.args, "packing", False) and getattr(trainer.args, "packing_strategy", "") in _SPLITTING
    rows = _rows(dataset, most)
    return {
        "max_length": limit,
        "rows": len(dataset) if rows else 0,
        "dropped": _dropped(dataset, rows, limit, most) if rows and limit else 0,
        "sequences": [] if is_chunked else [each for at, row in rows.items() for each in _sequences(at, row, limit)],
        "is_packed": any(len(_lengths(row)) > 1 for row in rows.values()),
        "teaches_preferences": teaches_preferences(trainer),
        "masked_by": _masked_by(trainer, rows),
        "same_sides": [number for number, row in rows.items() if _has_same_sides(row, limit)],
        "token_ids": sorted({each for row in rows.values() for ids, _ in _sides(row) for each in ids}),
    }


def source_rows(trainer: Any, most: int) -> dict[str, Any]:
    """Read the texts and chats that the trainer's data set still holds, each row with the ids that were made of it."""
    columns, is_trl = _columns(trainer), any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__)
    read = [name for name in columns if name in (_TRL_COLUMNS if is_trl else _CHAT_COLUMNS)]
    text = getattr(trainer.args, "dataset_text_field", None)
    names = {text: "text"} if text in columns and "prompt" not in columns else {name: name for name in read}
    rows = _rows(trainer.train_dataset, most, names) if names else {}
    return {
        "size": len(trainer.train_dataset) if rows else 0,
        "template": getattr(trainer, "chat_template", None),
        "rows": [
            (number, as_json({names[key]: row[key] for key in names if key in row}), [ids for ids, _ in _sides(row)])
            for number, row in rows.items()
        ],
    }


def is_stored(dataset: Any) -> bool:
    """Say whether a data set can be read without running the user's code, which may keep state."""
    is_table = hasattr(dataset, "with_format") and hasattr(dataset, "data") and dataset.format["type"] != "custom"
    return is_table or isinstance(dataset, list)


def _rows(dataset: Any, most: int, others: Collection[str] = ()) -> dict[int, Mapping[str, Any]]:
    """Read the arrays and some `others` of the columns, in evenly spaced rows of stored data."""
    if not is_stored(dataset):
        return {}
    numbers = sorted(spread_numbers(len(dataset), most))
    if isinstance(dataset, list):
        rows = [dataset[number] for number in numbers]
    else:
        wanted = (*PER_TOKEN, "seq_lengths", *others)
        columns = [name for name in dataset.column_names if name.endswith("_ids") or name in wanted]
        table = dataset.with_format(None, columns=columns)[numbers] if columns else {}
        rows = [{name: values[at] for name, values in table.items()} for at in range(len(numbers))]
    return {
        number: {key: value.tolist() if hasattr(value, "tolist") else value for key, value in row.items()}
        for number, row in zip(numbers, rows)  # noqa: B905
        if isinstance(row, Mapping)
    }


def _sides(row: Mapping[str, Any]) -> Iterator[tuple[list[int], list[bool]]]:
    """Yield the ids of each text that a row trains, and whether each id is trained."""
    prompt = row.get("prompt_ids") or row.get("prompt_input_ids") or []
    for side in ("chosen", "rejected", "completion"):
        if ids := row.get(f"{side}_ids") or row.get(f"{side}_input_ids"):
            yield prompt + ids, [False] * len(prompt) + [True] * len(ids)
    if (ids := row.get("input_ids")) and isinstance(ids[0], int):  # and not a list for each of several choices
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


def _masked_by(trainer: Any, rows: Mapping[int, Mapping[str, Any]]) -> str | None:
    """Name what asks for the prompts to be left out of the loss: a setting, or the rows' own "labels"."""
    settings = (name for name in _MASKING_SETTINGS if getattr(trainer.args, name, None) or getattr(trainer, name, None))
    return next(settings, "labels" if 2 * sum(map(_masks_prompt, rows.values())) > len(rows) else None)


def _masks_prompt(row: Mapping[str, Any]) -> bool:
    """Say whether a row's own labels leave its start out. A trainer may be told to pass over the other masks."""
    own = {key: row.get(key) for key in ("input_ids", "attention_mask", "labels")}
    return any(any(trained) and not any(trained[1:3]) for _, trained in _sides(own))


def _has_same_sides(row: Mapping[str, Any], limit: int | None) -> bool:
    sides = [ids[:limit] for ids, _ in _sides(row)]
    return len(sides) == 2 and "input_ids" not in row and sides[0] == sides[1]


def _dropped(dataset: Any, kept: Mapping[int, Mapping[str, Any]], limit: int, most: int) -> int:
    """Count the rows that TRL filtered out for their length.

    They stay in the table under the data set. Their lengths tell them from rows that the user left out.
    """
    if isinstance(dataset, list) or dataset.data.num_rows <= len(dataset):
        return 0

    def too_long(rows: Mapping[int, Mapping[str, Any]], total: int) -> float:
        return total * sum(any(len(ids) >= limit for ids, _ in _sides(row)) for row in rows.values()) / len(rows)

    hidden = dataset.data.num_rows - len(dataset)
    excess = too_long(_rows(type(dataset)(dataset.data), most), dataset.data.num_rows) - too_long(kept, len(dataset))
    return int(hidden) if 2 * excess > hidden else 0
