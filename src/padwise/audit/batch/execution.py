"""How a loaded model runs a batch, which its files do not say."""

from dataclasses import dataclass
from typing import Any

from padwise.batching.flat import is_unpadded
from padwise.transformers_compat import attention_name, uses_gradient_checkpointing


@dataclass(frozen=True)
class Execution:
    is_unpadded: bool = False
    attention: str = ""
    is_checkpointing: bool = False  # which turns the cache off

    @staticmethod
    def of(model: Any) -> "Execution":
        if model is None:
            return Execution()
        is_checkpointing = model.training and uses_gradient_checkpointing(model)
        return Execution(is_unpadded(model), attention_name(model.config), is_checkpointing)
