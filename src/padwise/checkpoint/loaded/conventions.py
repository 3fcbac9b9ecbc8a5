"""Measure a loaded model's conventions, by watching which positions it looks up and which labels it takes."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from padwise.checkpoint.conventions import Conventions
from padwise.checkpoint.loaded.stand_in import CopyingBeforeWrites, stand_in_without_hooks, without_dropout
from padwise.checkpoint.loading import quiet_transformers
from padwise.errors import ModelError, suppress_unless_out_of_memory
from padwise.transformers_compat import is_sharded, plain_attention

_IDS = (9, 7, 8, 6)  # which do not rise by one, as positions do
_PADS, _GIVEN_START = 2, 3


def measure_positions(model: PreTrainedModel) -> Conventions:
    """Return what the model's table of positions shows. Nothing is known if it looks up no position.

    Each call ends where the embeddings do, so the model's size and the values of its weights do not matter.
    """
    if not _can_run(model):
        return Conventions()
    pad = getattr(model.config.get_text_config(), "pad_token_id", None)
    ids = _sample(pad)
    if (own := _first_position(model, ids)) is None:
        return Conventions()
    given = _first_position(model, ids, position_ids=list(range(_GIVEN_START, _GIVEN_START + len(ids))))
    moved = _first_position(model, ids, position_ids=list(range(_GIVEN_START + 1, _GIVEN_START + 1 + len(ids))))
    takes_positions = given is not None and given != moved
    padded = [pad if isinstance(pad, int) else 0] * _PADS + ids
    after_pads = _first_position(model, padded, attention_mask=[0] * _PADS + [1] * len(ids))
    return Conventions(
        takes_positions=takes_positions,
        has_absolute_positions=True,
        position_offset=max(own - given + _GIVEN_START, 0) if given is not None and takes_positions else 0,
        counts_columns=None if after_pads is None else after_pads != own,
    )


def measure_label_shift(model: PreTrainedModel) -> bool | None:
    """Return whether the model's loss holds each output against the next label, or None if that cannot be seen."""
    if not _can_run(model):
        return None
    ids, watch = _sample(getattr(model.config.get_text_config(), "pad_token_id", None)), _TargetWatch()
    with plain_attention(model), CopyingBeforeWrites():
        _run(model, watch, input_ids=ids, labels=ids)
    return {ids[0]: False, ids[1]: True}.get(watch.first_target)


def _can_run(model: PreTrainedModel) -> bool:
    """Tell whether the model can run alone. One that is spread over processes would wait for the others."""
    return isinstance(model, nn.Module) and not is_sharded(model) and (getattr(model, "tp_size", None) or 1) == 1


def _sample(pad: object) -> list[int]:
    return [each + len(_IDS) * (pad in _IDS) for each in _IDS]


def _first_position(model: PreTrainedModel, ids: list[int], **others: list[int]) -> int | None:
    """Return the row of the position table that the first of the sample's tokens gets. They stand last in `ids`."""
    _run(model, watch := _LookupWatch(), input_ids=ids, **others)
    token_widths = [width for rows, width in watch.lookups if rows[: len(ids)] == ids]
    for looked_up, width in watch.lookups:
        rows = looked_up[len(ids) - len(_IDS) : len(ids)]
        # A narrower table is not added to the tokens' embeddings. It may hold RoPE's angles.
        if rows and rows == list(range(rows[0], rows[0] + len(_IDS))) and width in token_widths:
            return rows[0]
    return None


def _run(model: PreTrainedModel, watch: TorchFunctionMode, **inputs: list[int]) -> None:
    """Run a sample under the watch, which keeps what it has seen even if the model's code refuses the sample."""
    with suppress_unless_out_of_memory(), quiet_transformers(), without_dropout(model), torch.no_grad():
        twin = stand_in_without_hooks(model)
        device = "cpu" if model.device.type == "meta" else model.device
        tensors = {name: torch.tensor([values], device=device) for name, values in inputs.items()}
        with watch:
            twin.forward(**tensors)


class _LookupWatch(TorchFunctionMode):
    """Records the rows that are looked up in any table, and ends the call at the first other use of a weight."""

    def __init__(self) -> None:
        super().__init__()
        self.lookups: list[tuple[list[int], int]] = []  # each with its table's width

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if func is nn.functional.embedding:
            rows, table = args[:2]
            self.lookups.append((rows.flatten().tolist(), table.shape[-1]))
            return torch.zeros(*rows.shape, table.shape[-1], dtype=table.dtype, device=rows.device)
        if func in (torch.index_select, Tensor.index_select) and len(args) == 3:  # as in a table of sinusoids
            self.lookups.append((args[2].tolist(), args[0].shape[-1]))
        elif func.__name__ not in ("__get__", "size") and any(isinstance(each, nn.Parameter) for each in args):
            raise ModelError("the call has passed its embeddings")
        return func(*args, **kwargs or {})


class _TargetWatch(TorchFunctionMode):
    """Records the first target of the first cross entropy."""

    first_target = -1

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if func in (nn.functional.cross_entropy, nn.functional.nll_loss):
            self.first_target = int(args[1].flatten()[0])
            raise ModelError("the call has reached its loss")
        return func(*args, **kwargs or {})
