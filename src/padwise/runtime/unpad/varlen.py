"""Plain attention over all of a row's sequences: one call of torch's `varlen_attn` on CUDA, and elsewhere SDPA on each.

Queries, keys, values and results are [tokens, heads, head size]. A sequence with fewer queries than keys has shared its
beginning, and its queries are its last tokens.
"""

import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from padwise.errors import PadwiseWarning, first_line, raise_if_out_of_memory
from padwise.runtime.devices import without_cudnn_attention
from padwise.runtime.unpad.flat_row import FlatRow

Window = tuple[int, int]  # how many tokens a query sees before and after itself; -1 for all
CAUSAL, EVERYTHING = (-1, 0), (-1, -1)
# The self-test's rows, as each sequence's queries and keys: within one of the kernel's blocks, across several, and
# single queries, for which it has a path that splits the keys.
_TEST_ROWS = (((9, 3, 1), (9, 8, 6)), ((260, 130, 2), (260, 400, 300)), ((1, 1), (600, 300)))


def window_of(mask: Mapping[str, Any]) -> Window | None:
    """Describe a mask as a window, from the arguments that transformers builds it with. Returns None if none fits."""
    is_causal, size = bool(mask.get("allow_is_causal_skip")), mask.get("local_size")
    if not is_causal and not mask.get("allow_is_bidirectional_skip"):  # something is laid over it
        return None
    if size is None:
        return CAUSAL if is_causal else EVERYTHING
    if size == getattr(mask.get("config"), "attention_chunk_size", None):
        return None
    return (size - 1, 0) if is_causal else (size, size)  # only a causal window counts the query itself


def attend(query: Tensor, key: Tensor, value: Tensor, row: FlatRow, window: Window, scale: float | None) -> Tensor:
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    if can_run(query, key, value):
        cu_queries, cu_keys = (each.to(query.device) for each in row.cu_seqlens)
        return in_one_call(query, key, value, (cu_queries, cu_keys, *row.longest), window, scale)
    if torch.compiler.is_compiling():
        output: Tensor = _as_operator(query, key, value, *row.host_cu_seqlens, *window, scale)
        return output
    return _one_by_one(query, key, value, row.own_lengths, row.lengths, window, scale)


def batches(
    query: Tensor, key: Tensor, value: Tensor, own_lengths: Sequence[int], lengths: Sequence[int]
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield neighbours of equal sizes, which can share a call, as [sequences, heads, tokens, head size]."""
    runs = [(len(list(group)), *sizes) for sizes, group in groupby(zip(own_lengths, lengths, strict=True))]
    query_sizes, key_sizes = [count * own for count, own, _ in runs], [count * length for count, _, length in runs]
    # One split, since the gradient of each separate slice would be as large as the whole row.
    parts = zip(query.split(query_sizes), key.split(key_sizes), value.split(key_sizes), strict=True)
    for (count, _, _), part in zip(runs, parts, strict=True):
        queries, keys, values = (each.unflatten(0, (count, -1)).transpose(1, 2) for each in part)
        yield queries, keys, values


def _one_by_one(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    own_lengths: Sequence[int],
    lengths: Sequence[int],
    window: Window,
    scale: float | None,
) -> Tensor:
    with without_cudnn_attention():
        outputs = [_sdpa(*batch, window, scale) for batch in batches(query, key, value, own_lengths, lengths)]
    return torch.cat([each.transpose(1, 2).flatten(0, 1) for each in outputs])


def _sdpa(query: Tensor, key: Tensor, value: Tensor, window: Window, scale: float | None) -> Tensor:
    queries, length = query.shape[2], key.shape[2]
    shared, groups = length - queries, query.shape[1] // key.shape[1]
    before, after = (-1 if reach >= length - 1 and reach else reach for reach in window)
    sdpa = partial(scaled_dot_product_attention, scale=scale)
    grouped: dict[str, Any] = {"enable_gqa": True} if groups > 1 else {}  # which torch 2.4 lacks
    if (before, after) == EVERYTHING:
        return sdpa(query, key, value, **grouped)
    if (before, after) == CAUSAL and shared < queries:
        # A few blank queries cost less than a mask, under which no block of keys is skipped.
        query = pad(query, (0, 0, shared, 0)) if shared else query
        output = sdpa(query, key, value, is_causal=True, **grouped)
        return output[:, :, shared:] if shared else output
    mask = torch.ones(queries, length, dtype=torch.bool, device=query.device)
    mask = mask.tril(length if after < 0 else shared + after).triu(-length if before < 0 else shared - before)
    if query.is_cuda:  # where grouped queries under a mask get the slowest kernel
        return sdpa(query, key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1), mask)
    return sdpa(query, key, value, mask, **grouped)


@torch.library.custom_op("padwise::attend", mutates_args=())
def _as_operator(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_queries: Tensor,
    cu_keys: Tensor,
    before: int,
    after: int,
    scale: float | None,
) -> Tensor:
    """Attend as one operator, so that torch.compile sees neither the loop nor the lengths, and keeps one graph."""
    return _one_by_one(query, key, value, cu_queries.diff().tolist(), cu_keys.diff().tolist(), (before, after), scale)


@torch.library.custom_op("padwise::attend_backward", mutates_args=())
def _gradients(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_queries: Tensor,
    cu_keys: Tensor,
    before: int,
    after: int,
    scale: float | None,
) -> list[Tensor]:
    sizes: dict[str, Any] = {"own_lengths": cu_queries.diff().tolist(), "lengths": cu_keys.diff().tolist()}
    backward = torch.func.vjp(partial(_one_by_one, **sizes, window=(before, after), scale=scale), query, key, value)[1]
    return [each.contiguous() for each in backward(gradient)]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.settings = inputs[5:]


_as_operator.register_fake(lambda query, _, value, *__: query.new_empty(*query.shape[:2], value.shape[2]))
_gradients.register_fake(lambda _, *inputs: [each.new_empty(each.shape) for each in inputs[:3]])
_as_operator.register_autograd(
    lambda ctx, gradient: (*_gradients(gradient, *ctx.saved_tensors, *ctx.settings), *[None] * 5),
    setup_context=_save_inputs,
)


def can_run(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Say whether the kernel can run these. It needs half precision, and heads of a multiple of 8, up to 256."""
    return (
        value.dtype in (torch.float16, torch.bfloat16)
        and key.shape[-1] == value.shape[-1] <= 256
        and key.shape[-1] % 8 == 0
        and _has_kernel(query.device)
    )


@torch.compiler.assume_constant_result
def _has_kernel(device: torch.device) -> bool:
    return _supports_kernel(device) and _kernel_agrees(device)


def _supports_kernel(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and kernel is not None and torch.cuda.get_device_capability(device)[0] >= 8


@cache
@torch.no_grad()
def _kernel_agrees(device: torch.device) -> bool:
    """Test the kernel at its first use, since a model mostly comes to its GPU and its precision only after `unpad`."""
    try:
        for own_lengths, lengths in _TEST_ROWS:
            _require_agreement(device, own_lengths, lengths)
    except (AssertionError, RuntimeError) as error:
        raise_if_out_of_memory(error)
        message = f"torch's varlen_attn fails a test on {device} ({first_line(error)}), so attention runs slower."
        warnings.warn(message, PadwiseWarning, stacklevel=1)
        return False
    return True


def _require_agreement(device: torch.device, own_lengths: Sequence[int], lengths: Sequence[int]) -> None:
    random = torch.Generator().manual_seed(0)
    shapes = [(sum(own_lengths), 4, 32), (sum(lengths), 2, 32), (sum(lengths), 2, 32)]
    query, key, value = (torch.randn(shape, generator=random).to(device, torch.bfloat16) for shape in shapes)
    cu_queries, cu_keys = (
        torch.tensor([0, *each]).cumsum(0).to(device, torch.int32) for each in (own_lengths, lengths)
    )
    for window in (CAUSAL, EVERYTHING, (3, 0), (2, 2)):
        found = in_one_call(query, key, value, (cu_queries, cu_keys, max(own_lengths), max(lengths)), window, None)
        expected = _one_by_one(query, key, value, own_lengths, lengths, window, None)
        torch.testing.assert_close(found.float(), expected.float(), rtol=0.05, atol=0.05)


def in_one_call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    boundaries: tuple[Tensor, Tensor, int, int],
    window: Window,
    scale: float | None,
) -> Tensor:
    tensors, is_grouped = (query.contiguous(), key.contiguous(), value.contiguous()), key.shape[1] != query.shape[1]
    output: Tensor = kernel(*tensors, *boundaries, scale=scale, window_size=window, enable_gqa=is_grouped)
    return output


def _find_kernel() -> Any:
    """Return torch's `varlen_attn`, or None if torch lacks it or its version has no windows."""
    try:
        from torch.nn.attention.varlen import varlen_attn
    except ImportError:
        return None

    def always_grouped(*args: Any, enable_gqa: bool, **options: Any) -> Any:
        """torch 2.11 takes grouped queries without being told."""
        return varlen_attn(*args, **options)

    arguments = inspect.signature(varlen_attn).parameters
    return varlen_attn if "enable_gqa" in arguments else always_grouped if "window_size" in arguments else None


kernel = _find_kernel()
