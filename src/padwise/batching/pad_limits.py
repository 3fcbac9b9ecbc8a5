"""`PadLimits`: the padded batches in which a model does not give each sequence the result that it gets alone."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import NDArray

from padwise.checkpoint.architecture import rope_limit

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

Place = Literal["left", "right", "between"]  # where pads stand, as seen from a row's tokens

_TOP_K_SETTINGS = ("keep_window_size", "index_topk", "indexer_budget")  # how many keys an attention keeps
_PLACE_WORDS = {"left": "on the left", "right": "on the right", "between": "between tokens"}


@dataclass(frozen=True)
class PadLimits:
    """What is known of one model. `pad_effect.measure_pad_limits` adds what only a loaded model can show."""

    name: str
    rope_limit: int | None = None
    has_dynamic_rope: bool = False  # past its limit, each length has a scale of its own
    safe_widths: Mapping[Place, int] = field(default_factory=dict)  # in wider batches, pads there change results
    top_k_budget: int | None = None  # in longer sequences, attention chooses among keys whose scores may be equal

    @staticmethod
    def of(config: "PreTrainedConfig | None", name: str | None) -> "PadLimits":
        """Return the limits that a config states."""
        rope = getattr(config.get_text_config(), "rope_parameters", None) if config else None
        kinds = [each.get("rope_type") for each in (rope, *rope.values()) if isinstance(each, dict)] if rope else []
        budgets = [getattr(config.get_text_config(), key, None) for key in _TOP_K_SETTINGS] if config else []
        budget = min((each for each in budgets if isinstance(each, int)), default=None)
        return PadLimits(name or "this model", rope_limit(config), "dynamic" in kinds, top_k_budget=budget)

    @property
    def is_unlimited(self) -> bool:
        return not (self.rope_limit or self.safe_widths or self.top_k_budget)

    def problem(self, real: NDArray[np.bool_]) -> str | None:
        """Say why a row of this batch would not get its result alone, if one would not. `real` is [rows, width]."""
        real = real[real.any(1)]
        lengths, width = real.sum(1), real.shape[1]
        if (lengths == width).all():
            return None
        for place in pad_places(real):
            if width > (safe := self.safe_widths.get(place, width)):
                rows = f" in rows of over {safe:,} tokens" if safe else ""
                return f"in a self-test, masked pads {_PLACE_WORDS[place]} changed the results of {self.name}{rows}"
        if self.top_k_budget is not None and ((self.top_k_budget < lengths) & (lengths < width)).any():
            return (
                f"a padded one has over {self.top_k_budget:,} tokens, so {self.name} attends only to its best keys, "
                "and the width of the batch decides between keys with equal scores"
            )
        limit, shortest, longest = self.rope_limit, lengths.min(), lengths.max()
        if limit and limit < longest and (shortest < longest if self.has_dynamic_rope else shortest <= limit):
            return f"one has over {limit:,} tokens, so {self.name} rescales the positions of all"
        return None


def pad_places(real: NDArray[np.bool_]) -> list[Place]:
    """Return the places at which some row that has tokens also has pads."""
    has_begun, will_go_on = np.logical_or.accumulate(real, 1), np.logical_or.accumulate(real[:, ::-1], 1)[:, ::-1]
    pads: dict[Place, NDArray[np.bool_]] = {
        "left": ~has_begun & will_go_on,
        "right": has_begun & ~will_go_on,
        "between": has_begun & will_go_on & ~real,
    }
    return [place for place, found in pads.items() if found.any()]
