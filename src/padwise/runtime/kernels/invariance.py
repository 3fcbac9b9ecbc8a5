"""Make what a tuned model still computes in torch give a token the same bits, whatever else is in its batch.

Sums of a row, and arithmetic, already do. Three things do not. A product's order of additions depends on its shape. A
function such as the sigmoid takes another formula for the elements that do not fill a vector. And threads cut a tensor
anywhere, which makes more such elements.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from padwise.runtime.kernels.matmul import times_unpacked
from padwise.runtime.kernels.threads import share_threads

_WHOLE_VECTORS = 64  # floats: a multiple of what any of torch's loops takes at a time
_POINTWISE = (
    *("sigmoid", "logsigmoid", "silu", "gelu", "mish", "elu", "softplus", "tanh", "erf"),
    *("exp", "expm1", "log", "log1p", "cos", "sin", "pow", "__pow__"),
)


@contextmanager
def batch_invariant() -> Iterator[None]:
    """In here torch has one thread, and the kernels have all that it had."""
    threads = torch.get_num_threads()
    share_threads()
    try:
        if threads > 1:
            torch.set_num_threads(1)
        with _Replacements():
            yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)


class _Replacements(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        replacement, kwargs = _REPLACEMENTS.get(func), kwargs or {}
        if replacement and args and isinstance(args[0], Tensor) and args[0].dtype == torch.float32:
            return replacement(func, *args, **kwargs)
        return func(*args, **kwargs)


def _in_whole_vectors(function: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if kwargs.get("inplace") or any(isinstance(each, Tensor) for each in (*args, *kwargs.values())):
        return function(x, *args, **kwargs)
    spare = -x.numel() % _WHOLE_VECTORS
    flat = functional.pad(x.flatten(), (0, spare)) if spare else x.flatten().contiguous()
    return function(flat, *args, **kwargs)[: x.numel()].view(x.shape)


def _linear(_: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A layer that holds its weights itself, as routers and experts do."""
    rows, matrix = (np.ascontiguousarray(each.detach().numpy()) for each in (x.reshape(-1, x.shape[-1]), weight))
    output = torch.from_numpy(times_unpacked(rows, matrix)).view(*x.shape[:-1], len(weight))
    return output if bias is None else output + bias


def _matmul(function: Callable[..., Tensor], first: Tensor, second: Tensor) -> Tensor:
    if second.ndim == 2:
        return _linear(function, first, second.T)
    if first.ndim > 2 and second.ndim > 2 and second.shape[-1] == 1:  # a decoding step's, with a batch of states
        return torch.sum(first * second.mT, -1, keepdim=True)
    return function(first, second)


def _conv1d(function: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    given = dict(zip(("weight", "bias", "stride", "padding", "dilation", "groups"), args, strict=False), **kwargs)
    weight, bias, padding = given["weight"], given.get("bias"), given.get("padding", 0)
    is_plain = all(given.get(name, 1) in (1, (1,)) for name in ("stride", "dilation")) and not isinstance(padding, str)
    if x.ndim != 3:
        return function(x, *args, **kwargs)
    if not is_plain or not given.get("groups") == x.shape[1] == len(weight):
        return torch.cat([function(each.clone(), *args, **kwargs) for each in x.split(1)])
    # Each channel has a short filter of its own, as in every hybrid model.
    x = functional.pad(x, (padding, padding) if isinstance(padding, int) else (*padding, *padding))
    length = x.shape[2] - weight.shape[2] + 1
    output: Tensor = x[..., :length] * weight[..., 0]
    for tap in range(1, weight.shape[2]):
        output += x[..., tap : tap + length] * weight[..., tap]
    return output if bias is None else output + bias[:, None]


_REPLACEMENTS: dict[Any, Callable[..., Tensor]] = {
    **{
        getattr(home, name): _in_whole_vectors
        for home in (torch, Tensor, functional)
        for name in _POINTWISE
        if hasattr(home, name)
    },
    **dict.fromkeys((torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.__matmul__), _matmul),
    functional.linear: _linear,
    functional.conv1d: _conv1d,
}
