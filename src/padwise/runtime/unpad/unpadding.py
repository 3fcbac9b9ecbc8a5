"""`Unpadding`: all that `unpad` keeps on a model."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from padwise.checkpoint.checkpoint import UNPADDED
from padwise.runtime.unpad.images.support import ImageSupport
from padwise.runtime.unpad.planner import Planner
from padwise.runtime.unpad.stack import Stack
from padwise.transformers_compat import attention_name


class Unpadding:
    def __init__(self, planner: Planner, mixers: Sequence[nn.Module], label_shift: int | None) -> None:
        """A label is held against the output `label_shift` columns before it, which is None without token labels."""
        self.planner, self.mixers, self.label_shift = planner, mixers, label_shift
        self.attention = attention_name(planner.model.config)
        self.attention_options: dict[str, Any] = {}
        self.answers_questions = False
        self.stacks: dict[nn.Module, Stack] = {}  # of an encoder-decoder
        self.masks_pad_ids = False  # Given only labels, it hides each pad id from its decoder.
        self.images: ImageSupport | None = None

    @property
    def is_intact(self) -> bool:
        return attention_name(self.planner.model.config) == self.attention

    @property
    def has_head(self) -> bool:
        return UNPADDED not in vars(self.planner.model)


def unpadding_of(model: nn.Module) -> Unpadding | None:
    """Return what `unpad` keeps on a model, bare or inside any wrappers, or None if it keeps nothing."""
    return next((vars(module)[UNPADDED] for module in model.modules() if UNPADDED in vars(module)), None)
