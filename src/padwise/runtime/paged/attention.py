"""What transformers calls for masks and for attention, in a model that runs over a paged cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from padwise.errors import ModelError
from padwise.runtime.paged.kv_cache import AttentionOptions

# Our name for attention with and without a soft cap, as the model's own applies one or not.
NAMES = {True: "padwise_paged", False: "padwise_paged_uncapped"}


class Attends(Protocol):
    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor: ...


# Not an argument, since many models do not hand their arguments down to attention.
current_cache: ContextVar[Attends] = ContextVar("current_cache")


@contextmanager
def attending_in(cache: Attends) -> Iterator[None]:
    before = current_cache.set(cache)
    try:
        yield
    finally:
        current_cache.reset(before)


@dataclass(frozen=True)
class Window:
    """A stand-in for a causal mask."""

    size: int  # how many tokens a query sees, itself included; 0 for all

    def __getitem__(self, index: Any) -> "Window":
        """Allow a slice that keeps all queries, since some models cut their mask to those that they still need."""
        if any(each not in (slice(None), slice(0, None), ...) for each in index):
            raise ModelError("it cuts its attention mask outside attention")
        return self


def _mask(mask_function: Any, local_size: int | None = None, allow_is_causal_skip: bool = False, **rest: Any) -> Any:
    if not allow_is_causal_skip:
        if not _has_idle_overlay(mask_function, local_size, rest):
            raise ModelError("its attention is not simply causal")
    elif local_size:
        zero, keys = torch.tensor(0), torch.tensor([0, 1, local_size])
        if mask_function(zero, zero, keys[-1], keys).tolist() != [False, True, True]:
            return None  # which is an error only if some layer uses it
    return Window(local_size or 0)


def _has_idle_overlay(mask_function: Any, local_size: int | None, arguments: dict[str, Any]) -> bool:
    """Say whether the mask is plainly causal here. A multimodal model's may differ only among an image's tokens."""
    is_own_function = arguments.get("use_vmap", True)  # the model's, which could do anything at a later position
    if is_own_function or local_size not in (None, getattr(arguments.get("config"), "sliding_window", None)):
        return False
    keys = torch.arange(arguments["q_length"], device=arguments["device"])
    queries = keys[:, None]
    plain = (keys <= queries) & (queries - keys < (local_size or len(keys)))
    return torch.equal(mask_function(keys[0], keys[0], queries, keys), plain)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, Window) or others.get("position_bias") is not None:
        raise ModelError("its attention is neither causal nor a sliding window")
    options = AttentionOptions(attention_mask.size, scaling or query.shape[-1] ** -0.5, float(softcap or 0), s_aux)
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
    return current_cache.get().attend(query, key, value, options)[None], None


def _uncapped_attention(*args: Any, softcap: float | None = None, **options: Any) -> tuple[Tensor, None]:
    return _attention(*args, **options)


AttentionInterface.register(NAMES[True], _attention)
AttentionInterface.register(NAMES[False], _uncapped_attention)
for _name in NAMES.values():
    AttentionMaskInterface.register(_name, _mask)
