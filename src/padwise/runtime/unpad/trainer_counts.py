"""Make transformers' Trainer count the labels and tokens that an unpadded model trains on.

Trainer counts the labels of a whole step before the model sees its first batch, so the model cannot mend that count.
With no mask, it counts tokens by the pad's id, which is often the EOS too. It offers a hook for neither. So the method
that counts labels is wrapped, and mends the step's batches in place. For any other model it behaves as before.
"""

from collections.abc import Callable, MutableMapping
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from padwise.batch_keys import IGNORE_INDEX
from padwise.runtime.unpad.boundaries import has, read_boundaries
from padwise.runtime.unpad.labels import mask_of_filled_rows
from padwise.runtime.unpad.stacks.labels import with_decoder_mask
from padwise.runtime.unpad.unpadding import unpadding_of
from padwise.transformers_compat import COUNTING_METHOD, learns_prompt


def wrap_counting(trainer_class: Any) -> None:
    """Wrap Trainer's count of labels. If it has none, `guard_labels` still raises on a count that it cannot mend."""
    if count := getattr(trainer_class, COUNTING_METHOD, None):
        setattr(trainer_class, COUNTING_METHOD, _after_mending(count))


def _after_mending(count: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(count)
    def mend_and_count(trainer: Any, batch_samples: list[Any], *args: Any, **kwargs: Any) -> Any:
        unpadding = unpadding_of(trainer.model)
        # Under prompt tuning, the prompt predicts a row's first token.
        if unpadding and unpadding.label_shift is not None and not learns_prompt(trainer.model):
            for batch in batch_samples:
                if isinstance(batch, MutableMapping) and _has_token_labels(batch):
                    _mend(batch, _pad_holders(trainer), is_causal=unpadding.label_shift > 0)
        elif unpadding and unpadding.stacks:  # Under label smoothing, the model does not get the labels.
            for batch in batch_samples:
                if isinstance(batch, MutableMapping) and has(batch, "decoder_input_ids") and has(batch, "labels"):
                    batch.update(with_decoder_mask(unpadding, batch))
        return count(trainer, batch_samples, *args, **kwargs)

    return mend_and_count


def _has_token_labels(batch: MutableMapping[str, Any]) -> bool:
    ids, labels = batch.get("input_ids"), batch.get("labels")
    return isinstance(ids, Tensor) and isinstance(labels, Tensor) and ids.shape == labels.shape


def _pad_holders(trainer: Any) -> list[object]:
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    return [tokenizer, trainer.data_collator, getattr(trainer.model, "config", None)]


def _mend(batch: MutableMapping[str, Any], pad_holders: list[object], *, is_causal: bool) -> None:
    if has(batch, "shift_labels") or (boundaries := read_boundaries(batch)) is None:
        return
    ids, labels = batch["input_ids"], batch["labels"]
    if is_causal:  # A first label that is not its own token is for some loss of the user's own.
        is_first = torch.from_numpy(boundaries.starts).to(labels.device) & (labels == ids)
        batch["labels"] = labels.masked_fill(is_first, IGNORE_INDEX)
    if has(batch, "position_ids") and not has(batch, "attention_mask"):
        batch["attention_mask"] = mask_of_filled_rows(batch, boundaries, pad_holders)
    elif boundaries.is_packed and has(batch, "attention_mask") and (mask := batch["attention_mask"]).max() > 1:
        batch["attention_mask"] = (mask != 0).to(mask.dtype)  # Trainer would add up the numbers of its sequences.
        batch["seq_idx"] = torch.from_numpy(boundaries.starts.cumsum(1) - 1).to(mask.device, torch.int32)
