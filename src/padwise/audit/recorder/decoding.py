"""Follow a model as it decodes: within `generate`, in a script's own loop, or from a cached prefix."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from ...batch_keys import CACHE_ARGUMENTS
from .calls import cache_in, core_of, is_causal
from .generated import GeneratedRows, generation_settings
from .model_record import ModelRecord
from .watching.call import Call

_LATEST_CALLS = 16


class Generation(NamedTuple):
    """A call of `generate`."""

    call: Call
    record: ModelRecord
    keywords: Mapping[str, Any]

    def note_settings(self, model: Any, config: Any, criteria: Any) -> None:
        """Note the settings as `generate` has finished them, and the mask that it makes if it was given none."""
        call = self.call
        call.seen["generation"] = settings = generation_settings(config, criteria, self.keywords, model)
        if call.inputs.get("attention_mask") is None:
            call.inputs["attention_mask"] = mask = torch.ones_like(call.ids)
            if settings["pad_id"] not in settings["stop_ids"] and self.keywords.get("inputs_embeds") is None:
                mask *= call.ids != settings["pad_id"]
            call.batch.update({} if mask.all() else {"attention_mask": mask.tolist()})

    def note_decoded(self, ids: Any, generated: GeneratedRows) -> None:
        """Note where the script takes the replies to start, if that is wrong."""
        seen, mask = self.call.seen, self.call.batch.get("attention_mask")
        if not is_causal(core_of(self.call.model)):
            seen["loses_start"] = seen.get("loses_start") or generated.is_cut_at(ids, self.call.ids.shape[-1])
        elif isinstance(mask, list):
            seen["cut_early"] = sorted({*seen.get("cut_early", ()), *generated.cut_early(ids, mask)})


class Caches:
    """The prompts with which `generate` has filled each cache that the script gave it."""

    def __init__(self) -> None:
        self._prompts: WeakKeyDictionary[Any, torch.Tensor] = WeakKeyDictionary()

    def is_foreign(self, call: Call) -> bool:
        """Note a call's prompts, and say whether its cache holds others, whose place they are taken to have."""
        cache, mask = cache_in(call.inputs), call.inputs.get("attention_mask")
        if not hasattr(cache, "get_seq_length") or cache.__hash__ is None:
            return False
        earlier, self._prompts[cache] = self._prompts.get(cache), call.ids
        if earlier is None or len(earlier) != len(call.ids) or getattr(mask, "shape", call.ids.shape) != call.ids.shape:
            return False
        cached = min(int(cache.get_seq_length()), earlier.shape[1])
        return not torch.equal(earlier[:, :cached], call.ids[:, :cached])


class Prefixes:
    """The latest calls, from whose caches a later call may go on. Their caches are not kept."""

    def __init__(self) -> None:
        self._latest: deque[tuple[Any, torch.Tensor, dict[str, Any]]] = deque(maxlen=_LATEST_CALLS)

    def add(self, call: Call) -> None:
        self._latest.append((call.model, call.ids, call.batch))

    def join(self, call: Call, record: ModelRecord) -> Call | None:
        """Make one call of several tokens and the cached ones before them, in the place of the prefix's own."""
        cache, mask = cache_in(call.inputs), call.inputs.get("attention_mask")
        if call.ids.ndim != 2 or call.ids.shape[1] < 2 or not hasattr(cache, "get_seq_length"):
            return None
        shapes = [(rows, int(cache.get_seq_length())) for rows in (1, len(call.ids))]
        for model, prefix, batch in reversed(self._latest):
            if model is call.model and prefix.shape in shapes:
                ids = torch.cat([prefix.expand(len(call.ids), -1), call.ids], 1)
                is_whole = getattr(mask, "shape", None) == ids.shape
                whole = Call(model, {"input_ids": ids, "attention_mask": mask if is_whole else None})
                whole.is_joined = True
                record.drop(batch)
                self.add(whole)
                return whole
        return None


def note_own_step(prompts: Call, following: Call) -> None:
    """Note the first two steps of a script's own loop. By now the first step's cache is full, so it is left out."""
    prompts.seen["has_own_cache"] = prompts.lookup is not None and following.ids.shape[-1] == 1
    if prompts.lookup is None and not prompts.is_joined and "use" in prompts.seen and is_causal(core_of(prompts.model)):
        note_step(prompts, {**prompts.inputs, **dict.fromkeys(CACHE_ARGUMENTS)})
        note_step(prompts, following.inputs)


def note_step(prompts: Call, inputs: Mapping[str, Any]) -> None:
    """Note a step of decoding from these prompts, if it is one of the first two."""
    steps = prompts.seen.setdefault("steps", [])
    step = _step(inputs, *prompts.ids.shape) if prompts.ids.ndim == 2 and len(steps) < 2 else None
    if step is not None and step.pop("is_first") == (not steps):
        steps.append(step)


def _step(inputs: Mapping[str, Any], rows: int, width: int) -> dict[str, Any] | None:
    """Say what a decoder's call makes of `rows` prompts of this `width`, or None unless it is one of the first two.

    It gives, for each row's last token, its position and which of the prompt's columns it sees.
    """
    values: Any = map(inputs.get, ("attention_mask", "position_ids", "input_ids", "inputs_embeds"))
    mask, positions, ids, embedded = values
    cache, given = cache_in(inputs), embedded if ids is None else ids
    if getattr(given, "ndim", 0) < 2 or len(given) % rows or not (cache is None or hasattr(cache, "get_seq_length")):
        return None
    length, beams = given.shape[1] + (0 if cache is None else int(cache.get_seq_length())), len(given) // rows
    if length - width not in (0, 1):
        return None
    step: dict[str, Any] = {"is_first": length == width}
    if mask is None:
        step["sees"] = [[True] * width] * rows
    elif getattr(mask, "ndim", 0) == 2 and len(mask) == len(given):
        step["is_mask_short"] = mask.shape[1] < length
        step["sees"] = None if step["is_mask_short"] else (mask[::beams, :width] != 0).tolist()
    if getattr(positions, "ndim", 0) == 2:
        step["positions"] = positions.expand(len(given), -1)[::beams, -1].tolist()
    return step if positions is None or "positions" in step else step | {"has_other_positions": True}
