"""Which added tokens' embedding rows cannot learn, and a sample of rows by which to tell whether they need to."""

from __future__ import annotations

import random
from collections.abc import Callable, Collection
from typing import Any

import torch

from ....batch_keys import SOUND_FEATURES
from ..calls import core_of, has_known_class

_TYPICAL = 2048  # rows
_MOST_ADDED = 2048
_SAMPLE_ID = 280

Moves = Callable[[Any, int], Any]  # from a weight and one of its axes: along that, whether each slice can change


def tables_of(model: Any) -> dict[str, Any]:
    if not has_known_class(model):
        return {}
    core = core_of(model)
    if core.main_input_name in SOUND_FEATURES and not core.config.is_encoder_decoder:  # which looks no tokens up
        return {}
    modules = {"input": core.get_input_embeddings(), "output": core.get_output_embeddings()}
    return {name: module for name, module in modules.items() if module is not None}


def sample_row(model: Any) -> tuple[int, list[float]] | None:
    """Give one ordinary token's id and its input row, by which to tell whether the weights are those of some files."""
    weight: Any = getattr(tables_of(model).get("input"), "weight", None)
    is_whole = (
        type(weight) is torch.nn.Parameter and weight.ndim == 2 and len(weight) > _SAMPLE_ID and not weight.is_meta
    )
    return (_SAMPLE_ID, weight.detach()[_SAMPLE_ID].float().tolist()) if is_whole else None


def frozen_rows(model: Any, tokenizer: Any, moves: Moves | None = None) -> dict[str, dict[str, Any]]:
    """Find each table's added rows that cannot learn. Give their `ids`, and `rows`: typical ones and then those."""
    added = sorted(getattr(tokenizer, "added_tokens_decoder", ()))[-_MOST_ADDED:]
    tables, found = tables_of(model), {}
    for name, module in tables.items():
        weight = getattr(module, "weight", None)
        if weight is None or weight.ndim != 2 or hasattr(weight, "to_local") or weight.is_meta:
            continue  # sharded or offloaded
        is_tied = any(getattr(each, "weight", None) is weight for each in tables.values() if each is not module)
        learning = _learning(module, len(weight), moves, skips_pad=not is_tied)
        ids = [each for each in added if each < len(weight) and each not in learning]
        if ids and weight.is_floating_point():
            ordinary = sorted(set(range(min(len(tokenizer), len(weight)))) - set(added))
            typical = random.Random(0).sample(ordinary, min(_TYPICAL, len(ordinary)))
            found[name] = {"ids": ids, "rows": weight.detach()[torch.tensor(typical + ids)].float().cpu().numpy()}
    return found


def _learning(module: Any, size: int, moves: Moves | None, *, skips_pad: bool) -> Collection[int]:
    learning: set[int] = set()
    for part in module.modules():
        listed = getattr(part, "token_indices", None)  # PEFT's trainable tokens
        learning.update(each for ids in (listed.values() if isinstance(listed, dict) else ()) for each in ids)
        for weight in part.parameters(recurse=False):
            if weight.requires_grad and weight.ndim == 2 and size in weight.shape:
                flags = moves and moves(weight, weight.shape.index(size))
                own = set(range(size) if flags is None else flags.nonzero().flatten().tolist())
                learning |= own - {getattr(part, "padding_idx", None)} if skips_pad else own
    return learning
