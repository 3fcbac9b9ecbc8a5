"""`Stack`: what `unpad` knows of an encoder-decoder's encoder or decoder."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import nn
from transformers import GradientCheckpointingLayer, PreTrainedModel

from padwise.batching.pad_limits import PadLimits

MEMORY, MEMORY_MASK = "encoder_hidden_states", "encoder_attention_mask"  # what a decoder's cross-attention reads


@dataclass(frozen=True)
class Stack:
    module: PreTrainedModel
    is_decoder: bool
    limits: PadLimits  # of its own path
    is_flat: bool = False  # Otherwise it runs once for each sequence.
    mixers: Sequence[nn.Module] = ()

    @property
    def arguments(self) -> frozenset[str]:
        return frozenset(inspect.signature(type(self.module).forward).parameters)

    @cached_property
    def has_capacity(self) -> bool:
        """Whether it has experts that drop tokens by how many came before, which a few samples would not show."""
        return any("capacity" in name for module in self.module.modules() for name in vars(module))

    @property
    def layers(self) -> list[nn.Module]:
        return [each for each in self.module.modules() if isinstance(each, GradientCheckpointingLayer)]


def stacks_of(model: PreTrainedModel) -> list[PreTrainedModel]:
    """List the encoder and the decoder. An encoder of sound or pixels is left out, since it has no tokens."""
    return [each for each in (model.get_encoder(), model.get_decoder()) if takes(each, "input_ids")]


def takes(module: nn.Module, argument: str) -> bool:
    return argument in inspect.signature(type(module).forward).parameters
