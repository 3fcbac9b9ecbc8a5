"""Decide how a batch runs: on the model's own path, or as a flat row, and then with which tokens."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from transformers import PreTrainedModel

from padwise.batch_keys import TOKEN_TYPES
from padwise.batching.lengths import steps_within
from padwise.batching.pad_limits import PadLimits
from padwise.batching.padding import choose_pad_id
from padwise.batching.prefixes import PrefixTree, prefix_tree
from padwise.checkpoint.architecture import rope_limit
from padwise.checkpoint.spec import TokenSpec
from padwise.errors import PadwiseError
from padwise.runtime.unpad.boundaries import Boundaries, has, has_cache, on_host, read_boundaries, tokens_in
from padwise.runtime.unpad.current import current
from padwise.runtime.unpad.flat_row import FlatRow
from padwise.runtime.unpad.media import media_in
from padwise.runtime.unpad.savings import Savings, observers
from padwise.torch_compat import forward_hooks

_NO_CACHE = "Packed sequences cannot share a cache. Generate from padded batches."
_LEAST_SHARED = 0.02  # of the real tokens. Copying the keys for each branch costs about half of this
_NOISE = re.compile("dropout|pdrop|drop_prob|layerdrop|jitter|noise")
_ROW_ADAPTERS = {"adapter_names", "alora_offsets"}  # what PEFT hands its layers for each row, through hooks


@dataclass(frozen=True)
class RowPlan:
    row: FlatRow
    positions: NDArray[np.int64]  # [rows, width], each sequence's as it would have them alone


@dataclass
class Planner:
    """What is known of one model, and what it has saved so far."""

    model: PreTrainedModel
    arguments: frozenset[str]  # that its backbones name
    other_arguments: frozenset[str]  # for inputs beyond text, such as images
    limits: PadLimits  # of the model's own path
    pad_id: int
    position_offset: int
    positions_follow_pad: bool
    is_decoder: bool
    has_mixers: bool
    block_shares: dict[nn.Module, float] = field(default_factory=dict)  # of the layers' blocks, for each mixer
    can_share: bool = False  # as the self-test found: no token's result depends on a later one
    share_prefixes: bool = False
    flattens_full_batches: bool = False  # for a kernel that needs a flat row
    savings: Savings = field(default_factory=Savings)

    @staticmethod
    def of(
        model: PreTrainedModel, spec: TokenSpec, arguments: frozenset[str], others: frozenset[str], *, has_mixers: bool
    ) -> "Planner":
        architecture = spec.architecture
        return Planner(
            model,
            arguments,
            others,
            PadLimits.of(model.config, architecture.name),
            choose_pad_id(spec),
            spec.position_offset,
            architecture.positions_follow_pad,
            architecture.kind == "decoder",
            has_mixers,
        )

    def plan(self, inputs: Mapping[str, Any], *, keeps_pads: bool = False) -> RowPlan | None:
        """Plan the call's flat row, or return None for the model's own path."""
        tokens = tokens_in(inputs)
        if has_cache(inputs) and has(inputs, "cu_seq_lens_q") and len(inputs["cu_seq_lens_q"]) > 2:
            raise PadwiseError(_NO_CACHE)
        if tokens is None or tokens.shape[1] == 1:
            return None
        if (boundaries := read_boundaries(inputs)) is None:
            self._require_mask_to_suffice(inputs)
            return None
        real, lengths, is_packed = boundaries.real, boundaries.lengths, boundaries.is_packed
        if is_packed:
            self.require_packable(inputs)
            self.require_one_adapter(len(real))
        elif has_cache(inputs) or self._wants_cache(inputs, real):
            return None

        if is_packed or (len(lengths) and not keeps_pads and self._has_plain_text(inputs)):
            counted = self.positions_alone(inputs, real, lengths)
            tree = self._tree(inputs, boundaries, counted)
            has_work = is_packed or tree or self.flattens_full_batches or not real.all()
            if has_work and (is_packed or not _row_adapters(self.model)):
                return RowPlan(FlatRow(real, lengths.tolist(), tree, tokens.device), counted)
        self.count(Savings(real.size, int(lengths.sum()), real.size))
        return None

    def count_row(self, row: FlatRow) -> None:
        whole = sum(row.lengths)
        more = sum(share * (row.mixer_tokens.get(each, whole) - row.size) for each, share in self.block_shares.items())
        self.count(Savings(math.prod(row.batch_shape), row.real_tokens, row.size + round(more)))

    def count(self, batch: Savings) -> None:
        self.savings += batch
        for observer in observers:
            observer(type(self.model).__name__, batch)

    def can_drop_pads(self, inputs: Mapping[str, Any], boundaries: Boundaries) -> bool:
        """Say whether a padded call asks for nothing that needs its rows, such as a cache or attention maps."""
        needs_rows = has_cache(inputs) or self._wants_cache(inputs, boundaries.real) or self._needs_columns(inputs)
        return not needs_rows and not _row_adapters(self.model)

    def media_in(self, inputs: Mapping[str, Any]) -> list[str]:
        """Return the names of the call's images and the like, whether they reach the backbone or only its head."""
        given = {**(current.head_call.inputs if current.head_call else {}), **_without_blanks(inputs)}
        tokens = tokens_in(inputs)
        return media_in(self.model, given, self.other_arguments, None if tokens is None else tokens.shape[:2])

    def require_packable(self, inputs: Mapping[str, Any]) -> None:
        if has_cache(inputs):
            raise PadwiseError(_NO_CACHE)
        if names := self.media_in(inputs):
            raise PadwiseError(
                f"This batch has several sequences in a row, and also {', '.join(names)}. unpad cannot tell which "
                "sequence those belong to. Give each sequence a row of its own, in a padded batch."
            )

    def require_one_adapter(self, rows: int) -> None:
        """Refuse packed rows unless all their tokens get the same adapter."""
        if _row_adapters(self.model) - ({"adapter_names"} if rows == 1 else set()):
            raise PadwiseError(
                "PEFT applies adapter_names and activated LoRA row by row, and this batch has several sequences in a "
                "row. Give each sequence a row of its own, in a padded batch."
            )

    def _require_mask_to_suffice(self, inputs: Mapping[str, Any]) -> None:
        """Refuse packed rows under the caller's mask for each pair of tokens, which reaches attention and no mixer."""
        mask = inputs.get("attention_mask")
        if not self.has_mixers or has_cache(inputs) or not torch.is_tensor(mask) or mask.ndim != 4:
            return
        if (boundaries := read_boundaries({**inputs, "attention_mask": None})) and boundaries.is_packed:
            raise PadwiseError(
                f"{self.limits.name} has layers that a 4D attention_mask does not keep from mixing packed sequences. "
                "Leave the mask out: after unpad, position_ids keep them apart."
            )

    def positions_alone(
        self, inputs: Mapping[str, Any], real: NDArray[np.bool_], lengths: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        positions, offset = np.full(real.shape, self.position_offset), self.position_offset
        ids = on_host(inputs.get("input_ids")) if self.positions_follow_pad else None
        if ids is not None and ids.shape == real.shape:
            # Such a model gives the pad's id no position of its own, even where a text spells it.
            is_counted = ids[real] != offset - 1
            counts = np.cumsum(is_counted)
            before = np.repeat((counts - is_counted)[lengths.cumsum() - lengths], lengths)
            positions[real] = offset - 1 + (counts - before) * is_counted
        else:
            positions[real] += steps_within(lengths)
        return positions

    def may_share(self, inputs: Mapping[str, Any], sequences: int, last_position: int) -> bool:
        """Say whether tokens that are equal, and follow equal tokens, have the same result in this call."""
        config = self.model.config.get_text_config()
        is_causal = self.can_share and getattr(config, "is_causal", True) and inputs.get("is_causal") is not False
        is_rescaled = last_position >= (rope_limit(config) or np.inf)  # A result then depends on its row's length.
        return bool(self.share_prefixes and is_causal and sequences > 1 and not is_rescaled)

    def shared_prefixes(self, tokens: NDArray[Any], lengths: NDArray[np.int64]) -> PrefixTree | None:
        """Find the prefixes to share among [tokens, features]. Returns None if few are, or under noise."""
        tree = prefix_tree(tokens.astype(np.int64), lengths)
        is_worthwhile = len(tree.distinct) <= (1 - _LEAST_SHARED) * len(tokens)
        return tree if is_worthwhile and not adds_noise(self.model.modules()) else None

    def _wants_cache(self, inputs: Mapping[str, Any], real: NDArray[np.bool_]) -> bool:
        return bool(inputs.get("use_cache")) and not self.limits.problem(real)

    def _needs_columns(self, inputs: Mapping[str, Any]) -> bool:
        wants_maps = inputs.get("output_attentions")
        wants_maps = self.model.config.output_attentions if wants_maps is None else wants_maps
        return bool(wants_maps) or has(inputs, "cache_position")

    def _has_plain_text(self, inputs: Mapping[str, Any]) -> bool:
        return not self._needs_columns(inputs) and not self.media_in(inputs)

    def _tree(self, inputs: Mapping[str, Any], boundaries: Boundaries, counted: NDArray[np.int64]) -> PrefixTree | None:
        real, lengths = boundaries.real, boundaries.lengths
        positions = counted if boundaries.positions is None else boundaries.positions
        if not has(inputs, "input_ids") or not self.may_share(inputs, len(lengths), _highest(positions, real)):
            return None
        if any(torch.is_tensor(inputs.get(name)) for name in self.other_arguments):  # equal ids may differ in these
            return None
        features = [on_host(inputs[name]) for name in ("input_ids", *TOKEN_TYPES) if has(inputs, name)]
        given = inputs.get("position_ids")
        features += list(given.cpu().numpy()) if given is not None and given.ndim == 3 else [positions]
        return self.shared_prefixes(
            np.stack([np.broadcast_to(each, real.shape)[real] for each in features], 1), lengths
        )


def _highest(values: NDArray[np.int64], real: NDArray[np.bool_]) -> int:
    return int(np.broadcast_to(values, real.shape)[real].max())


def _without_blanks(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if value is not None}


def adds_noise(modules: Iterable[nn.Module]) -> bool:
    """Say whether dropout, NEFTune or a router's jitter is on. Rows that shared a token would share its noise."""
    return any(
        isinstance(value, float | int) and value > 0 and (_NOISE.search(name) or (name == "p" and is_dropout))
        for module in modules
        if module.training
        for is_dropout in ["dropout" in type(module).__name__.lower()]
        for name, value in vars(module).items()
    )


def _row_adapters(model: nn.Module) -> set[str]:
    hooks = (hook for module in model.modules() for hook in forward_hooks(module)[0].values())
    return _ROW_ADAPTERS.intersection(name for hook in hooks for name in getattr(hook, "keywords", ()))
