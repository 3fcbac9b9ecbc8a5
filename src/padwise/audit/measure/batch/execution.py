"""How a loaded model runs a batch, which its files do not say."""

from dataclasses import dataclass
from typing import Any

from padwise.audit.recorder.calls import execution_of


@dataclass(frozen=True)
class Execution:
    is_unpadded: bool = False
    attention: str = ""
    is_checkpointing: bool = False  # which turns the cache off
    reads_packed_positions: bool = True  # transformers before 4.53 does so only under flash-attention

    @staticmethod
    def of(model: Any) -> "Execution":
        return Execution() if model is None else Execution(**execution_of(model))
