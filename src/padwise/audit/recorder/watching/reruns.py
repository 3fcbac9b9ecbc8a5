"""Run a call again with some tokens' embeddings changed, and measure which of its results move.

The tokens are only chosen by a guess at pads and boundaries. Whoever reads the result knows which were changed, and
can hold that against what each result may depend on. The weights, the buffers and the random state stay as they were.
torch marks a replica by a private flag.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....batch_keys import CACHE_ARGUMENTS, TOKEN_LAYOUT
from ..calls import core_of, execution_of, has_known_class, is_causal, tensors_in
from .gradients import seeded_noise
from .lookups import Lookup, WatchingLookups, joined

Change = Callable[[Tensor], Tensor]

_FEATURES = 256  # of each result, which are enough to see it move
_LARGEST_BUFFER = 2**16  # numbers
_CACHES = (*CACHE_ARGUMENTS, "cache_position")


class _Reached(BaseException):
    """Ends a call once its result is known. No `except Exception` of the model's can take it."""


@contextmanager
def random_state_kept() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def ending_ids(tokenizer: Any) -> set[int]:
    """Give the special ids with which a text may end. A pad is one only if it has a second role."""
    others = {getattr(tokenizer, f"{role}_token_id", None) for role in ("eos", "sep")}
    return set(getattr(tokenizer, "all_special_ids", ())) - ({getattr(tokenizer, "pad_token_id", None)} - others)


def tokens_to_change(inputs: Mapping[str, Any], ends: Collection[int]) -> dict[str, Tensor]:
    """Choose four sets of tokens: later ones, pads, a packed row's first sequence, and every other row."""
    ids = inputs["input_ids"].cpu()
    arrays = {
        key: each.cpu()
        for key, each in inputs.items()
        if key in (*TOKEN_LAYOUT, "cu_seq_lens_q") and isinstance(each, Tensor)
    }
    layout = {key: each for key, each in arrays.items() if each.shape in (ids.shape, (1, ids.shape[1]))}
    mask = layout.get("attention_mask")
    pads = _filler(ids, ends) if mask is None or mask.all() else (mask == 0).expand_as(ids)
    count, starts = (~pads).cumsum(1), torch.zeros_like(ids, dtype=torch.bool)
    for key, numbers in layout.items():
        steps = numbers.long().diff(dim=1)
        starts[:, 1:] |= steps <= 0 if key == "position_ids" else steps != 0
    if (edges := arrays.get("cu_seq_lens_q")) is not None:
        starts.view(-1)[edges[edges < ids.numel()].long()] = True
    starts &= ~pads & (count > 1)
    return {
        # The last tokens of a row are the likeliest to be trained, so the change starts near its end.
        "later": ~pads & (count >= count[:, -1:] - (count[:, -1:] // 8).clamp(max=2)) & (count > 1),
        "pads": pads,
        "sequence": (starts.cumsum(1) == 0) & starts.any(1, keepdim=True) & ~pads,
        "rows": (torch.arange(len(ids), device="cpu")[:, None] % 2 == 1).expand_as(pads),
    }


def _filler(ids: Tensor, ends: Collection[int]) -> Tensor:
    """Guess at the pads of rows with no mask: the runs of one id at an edge, without a text's own ending."""
    found = torch.zeros_like(ids, dtype=torch.bool)
    for axes in ([], [1]):
        from_edge = ids.flip(axes)
        run = (from_edge == from_edge[:, :1]).cumprod(1).bool()
        if run.sum(1).max() > 1:
            filler = int(from_edge[run.sum(1).argmax(), 0])
            run &= from_edge == filler
            found |= (run & run.roll(-1, 1) if filler in ends else run).flip(axes)
    return found & ~found.all(1, keepdim=True)


class Rerun:
    """One call of a model, which can be made again.

    For a model whose class is not known, `looked_up` are the ids as they reached its embedding.
    """

    def __init__(
        self,
        model: Any,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        ids: Tensor,
        looked_up: Tensor | None = None,
        *,
        is_time_first: bool = False,
    ) -> None:
        self._model, self._forward, self._args, self._ids = model, forward, args, ids
        self._kwargs = {key: value for key, value in kwargs.items() if key not in _CACHES}
        self._looked_up, self._is_time_first = looked_up, is_time_first

    def measure(self, changes: Mapping[str, Tensor]) -> dict[str, Any]:
        """Give the distance that each result moves under each change, or why that cannot be measured.

        A model under `padwise.unpad` is not run, since that has tested it against running alone.
        """
        if execution_of(self._model).get("is_unpadded"):  # More calls would also count among its savings.
            return {"experiments": [], "noise": 0.0, "epsilon": self._epsilon()}
        if getattr(self._model, "_is_replica", False):
            return {"problem": "DataParallel runs it in several threads, which share its hooks"}
        if is_distributed := torch.distributed.is_available() and torch.distributed.is_initialized():
            tried = dict(changes)  # The ranks of a sharded model must all call it as often.
        else:
            tried = {name: flags for name, flags in changes.items() if flags.any()}
        try:
            with torch.no_grad(), self._buffers_kept():
                base = self._results(None)
                moved = {name: self._moved(name, flags, base) for name, flags in tried.items()}
                noise = 0.0 if _is_repeatable(moved, changes["pads"]) and not is_distributed else self._noise(base)
                alone = self._alone(changes["pads"])
        except Exception as error:  # the model's own code has its say
            return {"problem": f"the call fails when it is made again ({type(error).__name__}: {error})"[:200]}
        finally:
            torch.clear_autocast_cache()  # Older versions would reuse the casts, which have no gradient.
        if not base:
            return {"problem": "the model returns nothing that belongs to a token or to a row"}
        experiments = [
            {"changed": tried[name].tolist(), **{key: each.tolist() for key, each in distances.items()}}
            for name, distances in moved.items()
        ]
        return {"experiments": experiments, "noise": noise, "epsilon": self._epsilon(), "alone": alone}

    def _noise(self, base: dict[str, Tensor]) -> float:
        return max((float(each.max()) for each in _distances(self._results(None), base).values()), default=0)

    def _alone(self, pads: Tensor) -> dict[str, Any] | None:
        """Run the most padded row of a model of an unknown class without its pads, and measure how far it moves.

        That finds what depends on the number of pads and not on their values. None if the model cannot be run so.
        """
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if self._looked_up is None or self._is_time_first or is_distributed or not pads.any():
            return None
        row, shape = int(pads.sum(1).argmax()), self._ids.shape

        def cut(value: Any) -> Any:
            if isinstance(value, Tensor) and value.ndim:
                if value.shape[:2] == shape:
                    return value[row : row + 1, ~pads[row].to(value.device)]
                if value.shape != shape[:1]:
                    raise LookupError
                return value[row : row + 1]
            if isinstance(value, Mapping):
                return {key: cut(each) for key, each in value.items()}
            if isinstance(value, (list, tuple)) and not all(isinstance(each, Tensor) for each in value):
                raise LookupError
            return type(value)(map(cut, value)) if isinstance(value, (list, tuple)) else value

        with suppress(Exception), evaluating(list(self._model.modules())), random_state_kept():
            ids, base = cut(self._looked_up), self._results(None)
            torch.manual_seed(torch.initial_seed() + 1)
            if any(each.any() for each in _distances(self._results(None), base).values()):
                return None  # It drops values out even now.
            own = Rerun(self._model, self._forward, tuple(map(cut, self._args)), cut(self._kwargs), ids, ids)._results(
                None
            )
            base = {
                key: cut(each) if key == "tokens" else each[row : row + 1] for key, each in base.items() if key != "all"
            }
            base = {key: each for key, each in base.items() if key in own and own[key].shape == each.shape}
            return {
                "row": row,
                "removed": pads[row].tolist(),
                "distance": max(float(each.max()) for each in _distances(own, base).values()),
                "epsilon": torch.finfo(torch.float32 if self._is_float32() else torch.bfloat16).eps,
            }
        return None

    def _moved(self, name: str, flags: Tensor, base: dict[str, Tensor]) -> dict[str, Tensor]:
        results, count = self._results(flags), len(self._ids)
        if name == "rows" and "rows" in base and (width := base["rows"].shape[-1]) in (count, 2 * count):
            # These may be each row's similarities to the others, so only those to unchanged rows are measured.
            kept = ~flags[:, 0].repeat(width // count)
            results, base = (each | {"rows": each["rows"][:, kept]} for each in (results, base))
        return _distances(results, base)

    def _results(self, flags: Tensor | None) -> dict[str, Tensor]:
        """Run the call, and give its results for "tokens", for "rows" and in "all", as far as it has them."""
        found: dict[str, Tensor] = {}
        changed = []

        def change(vectors: Tensor) -> Tensor:
            changed.append(True)
            return vectors if flags is None else _with_noise(vectors, self._as_given(flags))

        kwargs = dict(self._kwargs)
        if kwargs.get("inputs_embeds") is not None:
            kwargs["inputs_embeds"] = change(kwargs["inputs_embeds"])
        with random_state_kept(), ExitStack() as hooks, suppress(_Reached):
            (self._hook_known_class if self._looked_up is None else self._watch_lookups)(hooks, change, found)
            for _, result in tensors_in(self._forward(*self._args, **kwargs)):
                self._sort(result, found)
        if not changed:
            raise LookupError("it did not look the same ids up")
        return {key: value for key, value in found.items() if key != "all" or len(found) == 1}

    def _hook_known_class(self, hooks: ExitStack, change: Change, found: dict[str, Tensor]) -> None:
        core = core_of(self._model)
        is_two_part = core.config.is_encoder_decoder and hasattr(core, "get_encoder")
        backbone = core.get_encoder() if is_two_part else core.base_model

        def on_embedding(_: Any, args: tuple[Any, ...], vectors: Tensor) -> Tensor:
            is_batch = bool(args) and args[0].numel() == self._ids.numel()
            return change(vectors) if is_batch and torch.equal(args[0].flatten(), self._ids.flatten()) else vectors

        def on_backbone(_: Any, __: Any, outputs: Any) -> None:
            states = next(tensors_in(outputs))[1]
            if states.ndim == 3 and len(states) == len(self._ids) and states.shape[1] >= self._ids.shape[1]:
                self._sort(states[:, -self._ids.shape[1] :], found)  # after any soft prompt
            if found and (is_two_part or is_causal(core)):
                raise _Reached

        embedding = (backbone if is_two_part else core).get_input_embeddings()
        hooks.enter_context(embedding.register_forward_hook(on_embedding))
        hooks.enter_context(backbone.register_forward_hook(on_backbone))
        if is_causal(core):  # OPT and its like call a decoder within their backbone
            hooks.enter_context(core.get_decoder().register_forward_hook(on_backbone))

    def _watch_lookups(self, hooks: ExitStack, change: Change, found: dict[str, Tensor]) -> None:
        def on_lookup(lookup: Lookup) -> Tensor:
            assert self._looked_up is not None
            return change(lookup.vectors) if torch.equal(lookup.ids, self._looked_up) else lookup.vectors

        def keep_logits() -> None:
            if watched.logits:
                parts = [each[..., :: max(each.shape[-1] // _FEATURES, 1)] for each in watched.logits]
                is_last_only = len(parts) == 1 and parts[0].shape[:-1].numel() == len(self._ids) < self._ids.numel()
                found.clear()
                self._sort(parts[0] if is_last_only else joined(parts, self._as_given(self._ids)), found)

        def stop() -> None:
            raise _Reached

        hooks.callback(keep_logits)
        hooks.enter_context(watched := WatchingLookups(on_lookup, stop))

    def _as_given(self, rows: Tensor) -> Tensor:
        return rows.T if self._is_time_first else rows

    def _sort(self, result: Tensor, found: dict[str, Tensor]) -> None:
        """Keep a result as the first of its kind."""
        if not result.is_floating_point():
            return
        rows, width = self._ids.shape
        if result.ndim == 3 and (result.shape[:2] == (width, rows)) and (self._is_time_first or rows != width):
            result = result.transpose(0, 1)
        if result.shape[:2] == (rows, width) and result.ndim <= 3:
            kind, result = "tokens", result.reshape(rows, width, -1)
        elif result.shape[:1] == (rows,) and (result.ndim <= 2 or result.shape[1:-1].numel() == 1):
            kind, result = "rows", result.reshape(rows, -1)
        elif result.ndim == 0:
            kind, result = "all", result.reshape(1, 1)
        else:
            return
        found.setdefault(kind, result[..., :: max(result.shape[-1] // _FEATURES, 1)].float().cpu().clone())

    @contextmanager
    def _buffers_kept(self) -> Iterator[None]:
        """Put back what a call changes. Batch normalisation, which mixes rows by design, uses its running values."""
        norms = [each for each in self._model.modules() if "BatchNorm" in type(each).__name__]
        buffers = [
            (module, *named) for module in self._model.modules() for named in module.named_buffers(recurse=False)
        ]
        # A large buffer holds quantised weights or a mask, and a copy could take the memory that the run needs.
        values = [(each, each.clone()) for _, _, each in buffers if each.numel() <= _LARGEST_BUFFER]
        try:
            with evaluating(norms):
                yield
        finally:
            for module, name, each in buffers:
                # A table that has grown, as a RoPE's does, stays: the module keeps its size in another attribute.
                if (now := getattr(module, name)) is not each and getattr(now, "shape", None) == each.shape:
                    setattr(module, name, each)
            for each, before in values:
                if each.shape == before.shape and not torch.equal(each, before):
                    each.data.copy_(before)

    def _epsilon(self) -> float:
        """Give the precision at which one token's rounding can depend on the others.

        With the same shapes it does not, unless tokens are routed to experts or share a scale of quantisation.
        """
        names = " ".join({type(module).__name__.lower() for module in self._model.modules()})
        is_shared = any(word in names for word in ("expert", "moe", "8bit", "fp8", "float8", "quant"))
        is_exact = self._is_float32() and has_known_class(self._model)
        return torch.finfo(torch.bfloat16 if is_shared and not is_exact else torch.float32).eps

    def _is_float32(self) -> bool:
        """Say whether the model computes in float32 on a CPU. accelerate casts by replacing its `forward`."""
        is_cast = (torch.ones(1, 1, device="cpu") @ torch.ones(1, 1, device="cpu")).dtype != torch.float32
        is_cast = is_cast or "forward" in vars(self._model)
        return not is_cast and all(
            weight.dtype == torch.float32 and weight.is_cpu for weight in self._model.parameters()
        )


@contextmanager
def evaluating(modules: Collection[Any]) -> Iterator[None]:
    training = [each for each in modules if each.training]
    try:
        for each in training:
            each.training = False
        yield
    finally:
        for each in training:
            each.training = True


def rerun_of(model: Any, inputs: Mapping[str, Any], ids: Tensor | None = None) -> Rerun:
    """Prepare the call `model(**inputs)` of a transformers model. `ids` are needed for `inputs_embeds`."""
    ids = inputs["input_ids"] if ids is None else ids
    return Rerun(model, model, (), inputs, ids, None if has_known_class(model) else ids)


def _is_repeatable(moved: Mapping[str, Mapping[str, Tensor]], pads: Tensor) -> bool:
    """Say whether some change has left most tokens' results exactly as they were, which no random model would."""
    per_token = (each["tokens"][~pads] for each in moved.values() if set(each) == {"tokens"})
    return any(2 * (each == 0).sum() > len(each) for each in per_token)


def _with_noise(vectors: Tensor, flags: Tensor) -> Tensor:
    noise = seeded_noise(vectors.shape).to(vectors)
    is_changed = flags.to(vectors.device).reshape(*vectors.shape[:-1], 1)
    return torch.where(is_changed, vectors + noise * 2 * vectors.float().std(), vectors)


def _distances(results: Mapping[str, Tensor], base: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Measure each vector's distance as a share of its size. Logits far from zero are measured from their mean."""
    distances = {}
    for key, before in base.items():
        is_banned = ~before.isfinite() | (before < -1e4)
        before, after = before.masked_fill(is_banned, 0), results[key].masked_fill(is_banned, 0)  # noqa: PLW2901
        centred = before - before.mean(-1, keepdim=True) if before.shape[-1] >= _FEATURES else before
        sizes = centred.norm(dim=-1)
        distances[key] = ((after - before).norm(dim=-1) / sizes.clamp(min=float(sizes.mean()) + 1e-12)).nan_to_num(1)
    return distances
