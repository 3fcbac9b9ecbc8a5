"""Decide how a batch runs: on the model's own path, or as a flat row, and then with which tokens."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel

from padwise.batching.lengths import steps_within
from padwise.batching.prefixes import PrefixTree, prefix_tree
from padwise.checkpoint.architecture import rope_limit
from padwise.errors import PadwiseError
from padwise.records.unpacking import lengths_between, sequence_starts
from padwise.runtime.unpad.flat_row import FlatRow
from padwise.runtime.unpad.savings import Savings
from padwise.transformers_compat import CACHE_ARGUMENTS

BOUNDARY_INPUTS = ("position_ids", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
TYPE_INPUTS = ("token_type_ids", "mm_token_type_ids")
_TEXT_INPUTS = {"input_ids", "inputs_embeds", "attention_mask", "logits_to_keep", *BOUNDARY_INPUTS, *TYPE_INPUTS}

_NO_CACHE = "Packed sequences cannot share a cache. Generate from padded batches."
_LEAST_SHARED = 0.02  # of the real tokens. Copying the keys for each branch costs about half of this
_NOISE = re.compile("dropout|pdrop|drop_prob|layerdrop|jitter|noise")
_ROW_ADAPTERS = {"adapter_names", "alora_offsets"}  # what PEFT hands its layers for each row, through hooks


@dataclass(frozen=True)
class Plan:
    row: FlatRow
    positions: NDArray[np.int64]  # [rows, width], each sequence's as it would have them alone
    is_packed: bool


@dataclass
class Planner:
    """What is known of one model, and what it has saved so far."""

    model: PreTrainedModel
    arguments: frozenset[str]  # that its backbones name
    position_offset: int
    positions_follow_pad: bool
    is_decoder: bool
    is_multimodal: bool
    can_share: bool = False  # as the self-test found: no token's result depends on a later one
    share_prefixes: bool = False
    keeps_pads: bool = False
    flattens_full_batches: bool = False  # for a kernel that needs a flat row
    savings: Savings = field(default_factory=Savings)

    def plan(self, inputs: Mapping[str, Any], *, keeps_pads: bool = False) -> Plan | None:
        """None for the model's own path."""
        tokens = inputs.get("input_ids") if inputs.get("input_ids") is not None else inputs.get("inputs_embeds")
        mask, has_cache = inputs.get("attention_mask"), any(inputs.get(name) is not None for name in CACHE_ARGUMENTS)
        if has_cache and inputs.get("cu_seq_lens_q") is not None and len(inputs["cu_seq_lens_q"]) > 2:
            raise PadwiseError(_NO_CACHE)
        if tokens is None or tokens.ndim != 2 + tokens.is_floating_point() or tokens.shape[1] == 1:
            return None
        if mask is not None and (not torch.is_tensor(mask) or mask.shape != tokens.shape[:2]):
            return None  # the caller's own mask for each pair of tokens, or one that covers a cache too

        numbers, positions = _on_host(mask), _on_host(_text_positions(inputs.get("position_ids")))
        real = np.ones(tokens.shape[:2], bool) if numbers is None else numbers != 0
        cu_seqlens, seq_idx = _on_host(inputs.get("cu_seq_lens_q")), _on_host(inputs.get("seq_idx"))
        starts = sequence_starts(real, positions, cu_seqlens, [numbers, seq_idx])
        is_packed = bool(starts.sum(1).max(initial=0) > 1)
        if is_packed and has_cache:
            raise PadwiseError(_NO_CACHE)
        if not is_packed and (has_cache or inputs.get("use_cache")):
            return None

        plan, lengths = None, lengths_between(starts[real])
        if is_packed or (len(lengths) and not keeps_pads and self._can_drop_pads(inputs)):
            counted = self._positions_alone(inputs, real, lengths)
            tree = None if is_packed else self._tree(inputs, real, lengths, counted if positions is None else positions)
            has_work = is_packed or tree or self.flattens_full_batches or not real.all()
            if has_work and (is_packed or not _has_row_adapters(self.model)):
                plan = Plan(FlatRow(real, lengths.tolist(), tree, tokens.device), counted, is_packed)
        self.savings += Savings(real.size, int(lengths.sum()), plan.row.size if plan else real.size)
        return plan

    def _positions_alone(
        self, inputs: Mapping[str, Any], real: NDArray[np.bool_], lengths: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        positions, offset = np.full(real.shape, self.position_offset), self.position_offset
        if self.positions_follow_pad and (ids := _on_host(inputs.get("input_ids"))) is not None:
            # Such a model gives the pad's id no position of its own, even where a text spells it.
            is_counted = ids[real] != offset - 1
            counts = np.cumsum(is_counted)
            before = np.repeat((counts - is_counted)[lengths.cumsum() - lengths], lengths)
            positions[real] = offset - 1 + (counts - before) * is_counted
        else:
            positions[real] += steps_within(lengths)
        return positions

    def _can_drop_pads(self, inputs: Mapping[str, Any]) -> bool:
        """Not with an image or another input whose layout is unknown, nor where attention maps are asked for."""
        if self.keeps_pads or inputs.get("output_attentions", self.model.config.output_attentions):
            return False
        others = (inputs[name] for name in inputs.keys() & self.arguments - _TEXT_INPUTS)
        if any(not isinstance(value, bool | int | float | str | None) for value in others):
            return False
        return not (self.is_multimodal and any(inputs[name].any() for name in TYPE_INPUTS if _has(inputs, name)))

    def _tree(
        self, inputs: Mapping[str, Any], real: NDArray[np.bool_], lengths: NDArray[np.int64], positions: NDArray[Any]
    ) -> PrefixTree | None:
        """None unless sharing saves work and changes no result."""
        config = self.model.config.get_text_config()
        is_causal = self.can_share and getattr(config, "is_causal", True) and inputs.get("is_causal") is not False
        if not (self.share_prefixes and is_causal and len(lengths) > 1 and _has(inputs, "input_ids")):
            return None
        features = [_on_host(inputs[name]) for name in ("input_ids", *TYPE_INPUTS) if _has(inputs, name)]
        given = inputs.get("position_ids")
        features += list(given.cpu().numpy()) if given is not None and given.ndim == 3 else [positions]
        tokens = np.stack([np.broadcast_to(each, real.shape)[real] for each in features], 1)  # type: ignore[arg-type]
        if tokens[:, -1].max() >= (rope_limit(config) or np.inf):  # a token's result then depends on its row's length
            return None
        tree = prefix_tree(tokens.astype(np.int64), lengths)
        is_worthwhile = len(tree.distinct) <= (1 - _LEAST_SHARED) * len(tokens)
        return tree if is_worthwhile and not _adds_noise(self.model) else None


def _has(inputs: Mapping[str, Any], name: str) -> bool:
    return inputs.get(name) is not None


def _on_host(tensor: Tensor | None) -> NDArray[np.int64] | None:
    return None if tensor is None else tensor.long().cpu().numpy()


def _text_positions(positions: Tensor | None) -> Tensor | None:
    """Multimodal RoPE has time, height and width, and perhaps the text's own positions before them."""
    if positions is not None and positions.ndim == 3:
        return positions[0] if len(positions) == 4 else None
    return positions


def _adds_noise(model: nn.Module) -> bool:
    """Whether dropout, NEFTune or a router's jitter is on. Rows that shared a token would share its noise."""
    return any(
        isinstance(value, float | int) and value > 0 and (_NOISE.search(name) or (name == "p" and is_dropout))
        for module in model.modules()
        if module.training
        for is_dropout in ["dropout" in type(module).__name__.lower()]
        for name, value in vars(module).items()
    )


def _has_row_adapters(model: nn.Module) -> bool:
    hooks = (hook for module in model.modules() for hook in module._forward_pre_hooks.values())
    return any(not _ROW_ADAPTERS.isdisjoint(getattr(hook, "keywords", ())) for hook in hooks)
