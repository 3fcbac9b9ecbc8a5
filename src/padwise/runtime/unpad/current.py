"""What this thread's model is running. Layers cannot be told through their arguments, which differ for each model."""

import math
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from padwise.runtime.unpad.boundaries import BOUNDARY_INPUTS
from padwise.runtime.unpad.flat_row import FlatRow, Selection
from padwise.runtime.unpad.sequence_rows import SequenceRows
from padwise.transformers_compat import CHECKPOINT_FUNCTIONS


class HeadCall:
    """A call of a model with a head, which its backbone and its output layer both consult."""

    def __init__(self, inputs: Mapping[str, Any]) -> None:
        self.inputs = inputs
        self.hooked: nn.Module | None = None  # the module whose hook began this call, if one did
        self.has_own_forward = False  # transformers', which takes all states alike to the output layer
        self.pads: Tensor | None = None  # for a head that takes a softmax over each row
        self.tokens: Selection | None = None  # for the output layer, once the backbone has run on a flat row
        self.is_head_flat = False
        self.trained: Tensor | None = None  # for a fused head: which columns of each row it is to score
        self.logits: tuple[Tensor, Tensor] | None = None  # flat, and in the batch's shape
        self.after_head: ExitStack | None = None  # holds what watches the loss, for a model that computes it inline


class CallWithImages(Protocol):
    """A call of a multimodal backbone, which its image encoder and its text model both consult."""

    feature_numbers: NDArray[np.int64] | None

    def run_text_model(self, own: Callable[..., Any], inputs: Mapping[str, Any]) -> Any: ...


class _Current(threading.local):
    def __init__(self) -> None:
        self.in_backbone = False
        self.reached_wrapper = False  # in the latest call of a backbone
        self.row: FlatRow | None = None  # None on the model's own path
        self.rows: SequenceRows | None = None  # while the model's own code prepares its layers' inputs in those
        self.image_call: CallWithImages | None = None
        self.head_call: HeadCall | None = None


current = _Current()


@contextmanager
def running(
    row: FlatRow | None, rows: SequenceRows | None = None, image_call: CallWithImages | None = None
) -> Iterator[None]:
    before = current.in_backbone, current.row, current.rows, current.image_call
    current.in_backbone, current.row, current.rows, current.image_call = True, row, rows, image_call
    try:
        yield
    finally:
        current.in_backbone, current.row, current.rows, current.image_call = before


def as_asked(inputs: dict[str, Any]) -> dict[str, Any]:
    """Restore the caller's boundaries and `use_cache`, which a model with a head may drop or change."""
    if (call := current.head_call) is None:
        return inputs
    boundaries = {
        name: call.inputs[name] for name in BOUNDARY_INPUTS if inputs.get(name) is None and name in call.inputs
    }
    return inputs | boundaries | ({"use_cache": call.inputs.get("use_cache")} if inputs.get("use_cache") else {})


def tell_head(row: FlatRow | None) -> None:
    """Tell the output layer which tokens the backbone has computed, so that it computes no others."""
    if (call := current.head_call) is None:
        return
    call.tokens, columns = None, call.inputs.get("logits_to_keep")
    # A tensor could pick any columns.
    if row and call.has_own_forward and row.size < math.prod(row.batch_shape) and isinstance(columns, int | None):
        call.tokens = row.last_columns(columns) if columns else row.tokens


def carry_into_checkpoints(model: nn.Module) -> None:
    """Make gradient checkpointing recompute each layer under the row that it first ran on."""
    for attributes in map(vars, model.modules()):
        for name in CHECKPOINT_FUNCTIONS & attributes.keys():
            if getattr(attributes[name], "func", None) is not _checkpoint:
                attributes[name] = partial(_checkpoint, attributes[name])


def _checkpoint(checkpoint: Callable[..., Any], layer: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    given = layer if isinstance(layer, partial) else partial(layer)
    bound = _OnRow(given.func, *given.args, **given.keywords)
    bound.row = current.row
    return checkpoint(bound, *args, **kwargs)


class _OnRow(partial[Any]):
    """A partial, since some trainers' checkpoint functions look into one for its layer."""

    row: FlatRow | None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with running(self.row):
            return super().__call__(*args, **kwargs)
