"""On CUDA, attend over all of a batch's sequences in one call of torch's `varlen_attn`."""

import inspect
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

Window = tuple[int, int]  # how many tokens a query sees before and after itself; -1 for all


def window_of(mask: Mapping[str, Any], options: Mapping[str, Any], longest: int) -> Window | None:
    """A layer's attention as a window, from its mask's arguments and its own. None if no window describes it."""
    is_causal = bool(mask.get("allow_is_causal_skip"))
    has_overlay = not is_causal and not mask.get("allow_is_bidirectional_skip")
    if has_overlay or options.get("dropout") or any(options.get(name) is not None for name in ("softcap", "s_aux")):
        return None
    if mask.get("local_size") is None or longest <= mask["local_size"]:
        return (-1, 0 if is_causal else -1)
    if (size := options.get("sliding_window")) is None:  # local in some other way, such as in chunks
        return None
    return (size - 1, 0 if is_causal else size - 1)


def can_run(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """The kernel's own limits: Ampere or later, half precision, and heads of a multiple of 8, up to 256."""
    return (
        query.is_cuda
        and torch.version.hip is None
        and value.dtype in (torch.float16, torch.bfloat16)
        and key.shape[-1] == value.shape[-1] in range(8, 257, 8)
        and torch.cuda.get_device_capability(query.device)[0] >= 8
        and _kernel() is not None
    )


def attend(tensors: Sequence[Tensor], cu_seqlens: Tensor, longest: int, window: Window, scale: float | None) -> Tensor:
    """The query, key, value and result are [tokens, heads, head size]."""
    # Under autocast, rotary positions leave the query and the key in float32.
    query, key, value = (each.to(tensors[-1].dtype).contiguous() for each in tensors)
    cu_seqlens = cu_seqlens.to(query.device, non_blocking=True)
    grouped = key.shape[1] != query.shape[1]
    output: Tensor = _kernel()(
        query, key, value, cu_seqlens, cu_seqlens, longest, longest, scale=scale, window_size=window, enable_gqa=grouped
    )
    return output


@cache
def _kernel() -> Any:
    """None in a torch that lacks it, or whose version of it has no grouped queries."""
    try:
        from torch.nn.attention.varlen import varlen_attn
    except ImportError:
        return None
    return varlen_attn if "enable_gqa" in inspect.signature(varlen_attn).parameters else None
