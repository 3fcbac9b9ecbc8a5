"""Guard the wrappers that PEFT puts around an unpadded model, whether they come before `unpad` or after it.

An adapter's wrapper calls the model's `forward` itself, and so passes by the hooks that outlast a replaced `forward`.
Prompt tuning drops a packed row's positions, so the model inside cannot tell that the row was packed.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import PreTrainedModel

from padwise.errors import PadwiseError
from padwise.runtime.unpad.boundaries import read_boundaries
from padwise.runtime.unpad.head import hook_head
from padwise.runtime.unpad.unpadding import unpadding_of
from padwise.runtime.unpad.wrapping import by_name, replace_forward


def guard_wrappers(model: Any) -> None:
    """Guard the wrappers that are already around an unpadded model."""
    for module in model.modules():
        for name, child in module.named_children():
            _guard(module, name, child)


def _guard(parent: nn.Module, _: str, child: nn.Module | None) -> None:
    if not isinstance(child, PreTrainedModel) or not type(parent).__module__.startswith("peft."):
        return
    if (unpadding := unpadding_of(child)) is None:
        return
    if hasattr(type(parent), "active_peft_config"):  # which holds the model itself only to learn a prompt
        replace_forward(parent, by_name(_forward_with_prompt, parent.forward))
    elif unpadding.has_head:
        hook_head(parent)


def _forward_with_prompt(own: Callable[..., Any], inputs: dict[str, Any]) -> Any:
    _require_unpacked(inputs)
    # A flat batch of one sequence has boundaries that would not count the prompt.
    return own(**{name: value for name, value in inputs.items() if not name.startswith(("cu_seq_lens", "seq_idx"))})


@torch.compiler.disable
def _require_unpacked(inputs: dict[str, Any]) -> None:
    if (boundaries := read_boundaries(inputs)) and boundaries.is_packed:
        raise PadwiseError(
            "Prompt tuning puts its tokens before a row's first sequence only, and loses the boundaries of the rest. "
            "Use padded batches, which unpad still runs without their pads, or LoRA."
        )


register_module_module_registration_hook(_guard)
