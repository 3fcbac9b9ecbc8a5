"""What a script reads of a model's result when it takes no gradient, as in its own pooling or scoring.

The result is marked, and each operation on it is repeated on a twin that has a gradient. The script's own values are
computed as they would have been, and the trace ends where they leave torch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..calls import tensors_in
from .gradients import seeded_noise

_LARGEST = 2**28  # numbers in a result, beyond which a twin could take the script's memory
_LARGEST_STORE = 2**22  # numbers in a tensor that results are written into, as a whole corpus's are
_MOST_STEPS = 2000
_MOST_ENDS = 64
_KEEP_VALUES = ("detach", "requires_grad_", "detach_")
_MAXIMA, _OUT_OF_TORCH = ("max", "amax"), ("numpy", "tolist", "__array__")


class Trace:
    def __init__(self, results: Mapping[Any, Tensor], on_backward: Callable[[], None]) -> None:
        """Start to follow results that have the shape [rows, tokens, size]."""
        self._on_backward = on_backward
        self._marked: dict[int, tuple[Tensor, Tensor]] = {}  # each with its twin
        self._ends: dict[int, Tensor] = {}  # the twins from which nothing has been computed
        self._leaves: dict[Any, Tensor] = {}
        self._is_whole, self.divides_by_width = True, False
        self.takes_zeros = self.leaves_torch = False
        self._kind = type("Tensor", (Tensor,), {"__torch_function__": staticmethod(self._follow)})
        with _taking_gradients():
            for name, result in results.items():
                if type(result) is Tensor and result.numel() <= _LARGEST and id(result) not in self._marked:
                    self._leaves[name] = _ordinary(result).requires_grad_()
                    self._mark(result, self._leaves[name])
        self._ends.clear()

    def finish(self) -> tuple[Any, Tensor] | None:
        """End the trace. Give the result that the script has pooled, with a gradient that shows how.

        A script pools when it mixes tokens, or takes one from each row. Return None if it was not seen to do either.
        """
        self._unmark()
        if not self._is_whole or len(self._ends) > _MOST_ENDS:
            return None
        with _taking_gradients():
            for name, leaf in self._leaves.items():
                mixed, picked = torch.zeros_like(leaf), torch.zeros_like(leaf)
                for end in self._ends.values():
                    weights = seeded_noise(end.shape).abs().add(1).to(end)
                    if (gradient := _gradient(end, leaf, weights)) is not None:
                        self.divides_by_width |= _is_mean_over_width(gradient, weights)
                        (mixed if _mixes_tokens(end, leaf) else picked).add_(gradient.nan_to_num(1))
                if mixed.any():
                    return name, mixed
                if picked.any() and (picked != 0).any(2).sum(1).max() == 1:
                    return name, picked
        return None

    def _mark(self, tensor: Tensor, twin: Tensor) -> None:
        tensor.__class__ = self._kind
        self._marked[id(tensor)] = tensor, twin
        self._ends[id(twin)] = twin

    def _unmark(self) -> None:
        for tensor, _ in self._marked.values():
            tensor.__class__ = Tensor
        self._marked.clear()

    def _follow(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        marked: list[Any] = [each for _, each in tensors_in((args, kwargs)) if type(each) is self._kind]
        if not marked:  # It lies deeper in the arguments.
            self._give_up()
        for each in marked:
            each.__class__ = Tensor
        try:
            twins = self._repeated(func, args, kwargs or {}) if marked else None
            result = func(*args, **kwargs or {})
            if marked and any(marked[0].shape == each.shape for each in self._leaves.values()):
                self._note_whole(getattr(func, "__name__", ""), marked[0], result)
        finally:
            for each in marked:
                each.__class__ = self._kind if id(each) in self._marked else Tensor
        if twins is not None:
            self._note(marked, args[0] if result is None else result, twins)
        if func in (Tensor.backward, torch.autograd.backward):
            self._on_backward()
        return result

    def _note_whole(self, name: str, whole: Tensor, result: Any) -> None:
        """Note what no gradient shows of an operation on a tensor that has a vector for each token."""
        self.leaves_torch |= name in _OUT_OF_TORCH
        if name in _MAXIMA and (peaks := next(tensors_in(result))[1]).shape == whole.shape[::2]:
            has_blank = (~whole.any(2)).any(1, keepdim=True)
            self.takes_zeros |= bool((has_blank & (peaks == 0)).any())

    def _repeated(self, func: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        """Apply an operation to the twins. Return None if it gives nothing that has a gradient."""
        name = getattr(func, "__name__", "")
        if name in _KEEP_VALUES or func == Tensor.data.__get__:  # type: ignore[attr-defined]
            func, args, kwargs = Tensor.clone, args[:1], {}
        elif "backward" in name or "hook" in name or name == "__set__" or "out" in kwargs:
            return None
        is_in_place = name == "__setitem__" or name.startswith("__i") or (name.endswith("_") and name[-2:] != "__")
        is_stored = is_in_place and bool(args) and isinstance(args[0], Tensor) and id(args[0]) not in self._marked
        if is_stored and args[0].numel() > _LARGEST_STORE:
            return None
        try:
            with _taking_gradients(), torch.random.fork_rng([]):
                given = self._twins_of(args)
                if is_in_place or kwargs.get("inplace"):
                    given = (given[0].clone(), *given[1:])
                twins = func(*given, **self._twins_of(kwargs))
        except (RuntimeError, TypeError):  # as `numpy()` raises for a tensor with a gradient
            return None
        return given[0] if name == "__setitem__" else twins

    def _twins_of(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._marked[id(value)][1] if id(value) in self._marked else _ordinary(value)
        if type(value) is dict:
            return {key: self._twins_of(each) for key, each in value.items()}
        return type(value)(map(self._twins_of, value)) if type(value) in (list, tuple) else value

    def _note(self, sources: list[Tensor], result: Any, twins: Any) -> None:
        pairs = zip(tensors_in(result), tensors_in(twins))  # noqa: B905 (Python 3.9)
        made = [
            (each, twin) for (_, each), (_, twin) in pairs if type(each) in (Tensor, self._kind) and twin.requires_grad
        ]
        for source in sources if made else ():
            self._ends.pop(id(self._marked[id(source)][1]), None)
        for each, twin in made:
            self._mark(each, twin)
        if len(self._marked) > _MOST_STEPS:
            self._give_up()

    def _give_up(self) -> None:
        self._is_whole = False
        self._unmark()


@contextmanager
def _taking_gradients() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad():
        yield


def _ordinary(tensor: Tensor) -> Tensor:
    """Give the same values in a tensor that autograd can use, and that leads to none of the script's."""
    return tensor.detach().clone() if tensor.is_inference() else tensor.detach()


def _gradient(end: Tensor, leaf: Tensor, weights: Tensor) -> Tensor | None:
    return torch.autograd.grad(end, leaf, weights, retain_graph=True, allow_unused=True)[0] if end.numel() else None


def _is_mean_over_width(gradient: Tensor, weights: Tensor) -> bool:
    """Say whether a result is a sum over some of the columns, divided by the number of all."""
    is_read = (gradient != 0).any(2, keepdim=True)
    if weights.shape != gradient[:, 0].shape or is_read.all() or not is_read.any():
        return False
    return torch.allclose(gradient * gradient.shape[1], weights[:, None] * is_read, rtol=0.01)


def _mixes_tokens(end: Tensor, leaf: Tensor) -> bool:
    """Say whether one number of `end` is made from several tokens, or one vector is, as in pooling by the maximum."""
    if end.shape == (len(leaf), leaf.shape[2]) and leaf.shape[1] > 1:
        return True
    for at in (0, -1):
        one = torch.zeros(end.numel()).to(end)
        one[at] = 1
        gradient = _gradient(end, leaf, one.reshape(end.shape))
        if gradient is not None and (gradient != 0).any(2).sum(1).max() > 1:
            return True
    return False
