"""What `generate` was told, what it wrote, and what the script then makes of that."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_MOST_OPENING = 4  # tokens with which a decoder is started
_SETTINGS = ("max_length", "max_new_tokens", "repetition_penalty", "stop_strings")


def generation_settings(config: Any, criteria: Any, given: Mapping[str, Any], model: Any) -> dict[str, Any]:
    """Read the config as `generate` has finished it. `given` are the call's own keywords."""

    def ids(value: Any) -> list[Any]:
        value = value.tolist() if hasattr(value, "tolist") else value
        listed = list(value) if isinstance(value, (list, tuple)) else [] if value is None else [value]
        return [each.item() if hasattr(each, "item") else each for each in listed]

    configs = (given.get("generation_config"), model.generation_config)
    limits = [given.get("max_length"), *(getattr(each, "max_length", None) for each in configs)]
    stops, banned = ids(config.eos_token_id), [each[0] for each in config.bad_words_ids or () if len(each) == 1]
    return {name: getattr(config, name, None) for name in _SETTINGS} | {
        "stop_ids": stops,
        "pad_id": next(iter(ids(config.pad_token_id) or stops), None),
        "banned_ids": ids(config.suppress_tokens) + ids(banned),
        "has_own_criteria": bool(criteria),
        "has_default_length": config.max_new_tokens is None
        and given.get("max_length") is None
        and {*limits} <= {None, 20},
    }


class GeneratedRows:
    def __init__(self) -> None:
        self._latest: list[list[int]] = []

    def add(self, output: Any) -> None:
        if getattr(rows := getattr(output, "sequences", output), "ndim", 0) == 2:
            self._latest = rows.tolist()

    def is_cut_at(self, decoded: Any, width: int) -> bool:
        """Say whether these ids are the latest rows, or one of them, without the first `width`."""
        decoded = decoded.tolist() if hasattr(decoded, "tolist") else decoded
        rests = [row[width:] for row in self._latest]
        return width > _MOST_OPENING and isinstance(decoded, list) and (decoded == rests or decoded in rests)

    def cut_early(self, decoded: Any, mask: list[list[int]]) -> list[int]:
        """Find the prompts whose latest reply is decoded from the column that their unpadded length gives."""
        decoded = decoded.tolist() if hasattr(decoded, "tolist") else decoded
        if not isinstance(decoded, list) or not decoded or len(self._latest) < len(mask):
            return []
        if not isinstance(decoded[0], int):
            return [prompt for each in decoded for prompt in self.cut_early(each, mask)]
        prompts = [
            at * len(mask) // len(self._latest)
            for at, row in enumerate(self._latest)
            if row[-len(decoded) :] == decoded
        ]
        start = len(self._latest[0]) - len(decoded)
        return [prompt for prompt in prompts if start == sum(mask[prompt]) < len(mask[prompt]) and not mask[prompt][0]]
