"""`Unpadding`: all that `unpad` keeps on a model."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from padwise.checkpoint.checkpoint import UNPADDED
from padwise.runtime.unpad.planner import Planner
from padwise.transformers_compat import attention_name


class Unpadding:
    def __init__(self, planner: Planner, mixers: Sequence[nn.Module], label_shift: int | None) -> None:
        """The head holds each label against the output `label_shift` columns before it. None if not for each token."""
        self.planner, self.mixers, self.label_shift = planner, mixers, label_shift
        self.attention = attention_name(planner.model.config)
        self.attention_options: dict[str, Any] = {}
        self.answers_questions = False

    @property
    def is_intact(self) -> bool:
        return attention_name(self.planner.model.config) == self.attention

    @property
    def has_head(self) -> bool:
        return UNPADDED not in vars(self.planner.model)


def unpadding_of(model: nn.Module) -> Unpadding | None:
    """Return that of a model which is bare or inside any wrappers. None if it has not been through `unpad`."""
    return next((vars(module)[UNPADDED] for module in model.modules() if UNPADDED in vars(module)), None)
