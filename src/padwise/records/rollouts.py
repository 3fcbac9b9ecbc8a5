"""Read a recorded rollout, as TRL and verl write one: a prompt's ids, the ids that follow it, and their masks."""

import numpy as np

from padwise.batch_keys import IGNORE_INDEX
from padwise.errors import RecordError
from padwise.messages.values import as_nested
from padwise.records.cells import Cells
from padwise.records.columns import SAMPLED_LOGPROBS, SAMPLED_MASKS, VERLS_MASKS
from padwise.records.printed import from_text
from padwise.records.record import RolloutColumns, Tokenized
from padwise.records.unpacking import Flags

_PROMPT_PADDING = ("prompt_mask", "prompt_attention_mask")
_RESPONSE_PADDING = ("response_attention_mask",)


def read_rollout(cells: Cells, prompt_column: str, response_column: str) -> Tokenized:
    """Join a prompt and its response into one sequence, whose labels are the sampled ids."""
    prompt, response = cells.ids(prompt_column), cells.ids(response_column)
    ids, start = [*prompt, *response], len(prompt)
    parts = {prompt_column: slice(start), response_column: slice(start, None)}

    def flags(names: tuple[str, ...], column: str | None) -> Flags:
        """Join the masks of these names. Each is as long as the whole sequence, or as `column`."""
        joined = np.ones(len(ids), bool)
        for name in names:
            if (values := _mask(cells, name)) is not None:
                part = joined[parts[column]] if column and len(values) != len(ids) else joined
                if len(values) != len(part):
                    whose = repr(column) if column else f"{prompt_column!r} with {response_column!r}"
                    raise RecordError(f"{name!r} has {len(values)} values, and {whose} has {len(part)}")
                part &= values
        return joined

    is_real = flags(("attention_mask",), None)
    is_real &= flags(_PROMPT_PADDING, prompt_column) & flags(_RESPONSE_PADDING, response_column)
    is_real[start:] &= np.logical_or.accumulate(flags(("completion_mask",), response_column)[start:][::-1])[::-1]
    is_trained = is_real & flags((*SAMPLED_MASKS, "assistant_masks"), response_column)
    if any(cells.get(name) is not None for name in VERLS_MASKS):  # verl's loss heeds no other mask
        is_trained |= ~is_real & flags(SAMPLED_MASKS, response_column)
    is_trained[:start] = False
    if not is_real[:start].any():
        raise RecordError(f"{prompt_column!r} is empty")
    real = [each for each, flag in zip(ids, is_real, strict=True) if flag]
    if cells.get("input_ids") is not None and cells.ids("input_ids") not in (ids, real, prompt):
        raise RecordError(
            f"its 'input_ids' are not {prompt_column!r} followed by {response_column!r}, so what is trained is not "
            "what was sampled"
        )
    _require_a_logprob_for_each_id(cells, response_column, is_real[start:], is_trained[start:])
    _require_running_positions(cells, is_real)
    labels = [each if flag else IGNORE_INDEX for each, flag in zip(ids, is_trained, strict=True)]
    return Tokenized(
        real,
        [each for each, flag in zip(labels, is_real, strict=True) if flag],
        stored={"input_ids": ids, "attention_mask": is_real.astype(int).tolist(), "labels": labels},
        rollout=RolloutColumns(prompt_column, response_column, start),
    )


def _mask(cells: Cells, name: str) -> Flags | None:
    if (given := cells.get(name)) is None:
        return None
    values = as_nested(from_text(given, name), name)
    if not isinstance(values, list | tuple) or not all(each in (0, 1) for each in values):
        raise RecordError(f"{name!r} should be a flat list of ones and zeros")
    return np.array([each != 0 for each in values], bool)


def _require_running_positions(cells: Cells, is_real: Flags) -> None:
    """Refuse positions that skip or start again. Those of several axes, for images, are not looked at."""
    given = cells.peek("position_ids")
    if isinstance(given, list) and len(given) == len(is_real) and set(map(type, given)) == {int}:
        steps = np.diff(np.array(cells.ids("position_ids"))[is_real])
        is_by_column = steps == np.diff(np.flatnonzero(is_real))  # which counts what the mask hides
        if len(wrong := np.flatnonzero((steps != 1) & ~is_by_column)):
            column = np.flatnonzero(is_real)[wrong[0] + 1]
            raise RecordError(f"its 'position_ids' do not count on by 1 at index {column}, as they did for the sampler")


def _require_a_logprob_for_each_id(cells: Cells, column: str, is_real: Flags, is_trained: Flags) -> None:
    """Refuse a response whose length has changed since the sampler gave a log-probability for each of its ids."""
    for name in SAMPLED_LOGPROBS if is_trained.any() else ():
        values = None if (given := cells.peek(name)) is None else as_nested(from_text(given, name), name)
        if isinstance(values, list) and values and len(values) not in (len(is_real), is_real.sum(), is_trained.sum()):
            raise RecordError(
                f"{name!r} has {len(values)} values, and {column!r} has {is_real.sum()} ids. Those are not the ids "
                "that were sampled, as when a sample is decoded and retokenized"
            )
