"""One call of a model, and what its result shows once a gradient reaches it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ....batch_keys import LOSS_MASKS, TOKEN_LABELS
from ..calls import (
    cache_in,
    core_of,
    has_labels,
    is_causal,
    is_training_call,
    is_transformers_model,
    named_inputs,
    plain_batch,
    tensors_in,
)
from ..media import is_speech
from .gradients import (
    NOT_ON_TOKENS,
    loss_from_hidden_states,
    loss_from_logits,
    lowers,
    objective_of,
    pulls_on_rows,
    tokens_read,
)
from .lookups import Lookup, WatchingLookups, are_logits, ids_behind, joined
from .reruns import Rerun

LOGITS = ("logits",)
_LOG_PROBS = ("log_probs",)  # of the labels, from a head that is fused with its softmax
_LAST_LAYER = ("last_hidden_state",)


class Call:
    """`inputs` has the ids with a row for each sequence. `batch` is the call as it is recorded."""

    def __init__(self, model: Any, inputs: Mapping[str, Any], lookup: Lookup | None = None) -> None:
        self.model, self.inputs, self.lookup = model, dict(inputs), lookup
        self.batch = plain_batch(inputs)
        self.seen: dict[str, Any] = self.batch.setdefault("seen", {})
        self.has_logits = self.is_time_first = self.feeds_head = self.is_joined = False
        self.sound: Mapping[str, Any] | None = None  # the inputs as they were given, for a batch of speech

    @staticmethod
    def of_known_class(model: Any, inputs: Mapping[str, Any], lookups: Sequence[Lookup]) -> Call | None:
        """Read a transformers model's inputs. `lookups` are the latest, from which `inputs_embeds` may be made."""
        if getattr(inputs.get("input_ids"), "ndim", 0) > 1:
            return Call(model, inputs)
        if is_speech(inputs):
            return Call._of_speech(model, inputs)
        if inputs.get("inputs_embeds") is None or not (found := ids_behind(inputs["inputs_embeds"], lookups)):
            return None
        call = Call(model, {**inputs, "input_ids": found[0]})
        if found[1].any():
            call.seen["soft"] = found[1].tolist()
        return call

    @staticmethod
    def _of_speech(model: Any, inputs: Mapping[str, Any]) -> Call | None:
        """Let a transcript stand for the ids. A decoder's call with no labels and no training only picks a language."""
        has_decoder, labels = core_of(model).config.is_encoder_decoder, inputs.get("labels")
        if has_decoder and labels is None and not is_training_call(model):
            return None
        call = Call(model, inputs)
        texts: Any = (each for each in (labels, inputs.get("decoder_input_ids")) if getattr(each, "ndim", 0) == 2)
        ids = next(texts, torch.zeros(len(call.batch["sound"]["lengths"]), 1)).long().clamp(min=0)
        call.batch["input_ids"], call.sound = ids.tolist(), inputs
        call.inputs = {**inputs, "input_ids": ids, "attention_mask": None}
        return call

    @staticmethod
    def of_own_class(
        model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], watched: WatchingLookups
    ) -> Call | None:
        """Take the ids that any module looked up, and those of its inputs that have transformers' names."""
        if (lookup := watched.main) is None or (lookup.ids.ndim == 1 and not watched.logits):
            return None
        ids = lookup.ids.reshape(-1, lookup.ids.shape[-1])
        named = {key: each for key, each in named_inputs(model, args, kwargs).items() if isinstance(each, Tensor)}
        unsure = () if is_transformers_model(model) else (*TOKEN_LABELS, *LOSS_MASKS, "token_type_ids")
        inputs = {key: each for key, each in named.items() if each.shape == ids.shape and key not in unsure}
        if "cu_seq_lens_q" in named:
            inputs["cu_seq_lens_q"] = named["cu_seq_lens_q"]
        call = Call(model, {**inputs, "input_ids": ids}, lookup._replace(vectors=lookup.vectors.detach()))
        call.has_logits = watched.has_head
        if any(
            not torch.equal(each.ids, lookup.ids) and 4 * len(each.table) > len(lookup.table)
            for each in watched.lookups
        ):
            call.seen["has_other_ids"] = True
        return call

    @property
    def ids(self) -> Tensor:
        ids: Tensor = self.inputs["input_ids"]
        return ids

    @property
    def may_be_time_first(self) -> bool:
        """Whether a sequence may be a column of the ids, as torch's own layers have it by default."""
        return self.lookup is not None and any(
            getattr(module, "batch_first", None) is False for module in self.model.modules()
        )

    def turn_round(self) -> None:
        """Take each column of the ids for a sequence."""
        self.is_time_first, self.inputs = True, {"input_ids": self.ids.T}
        self.batch.clear()
        self.batch.update(plain_batch(self.inputs), seen=self.seen)

    def continues(self, earlier: Call | None) -> bool:
        """Say whether this is a later step of a loop that generates, which adds one token to an earlier call."""
        cache = cache_in(self.inputs)
        if cache.get_seq_length() if hasattr(cache, "get_seq_length") else cache:
            return True
        if earlier is None or self.sound or earlier.model is not self.model or len(earlier.ids) != len(self.ids):
            return False
        kept = self.ids.shape[-1] - 1
        return not kept or self.ids[..., :kept].tolist() == earlier.ids[..., -kept:].tolist()

    def again(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Rerun:
        looked_up = self.lookup.ids if self.lookup else None
        return Rerun(self.model, forward, args, kwargs, self.ids, looked_up, is_time_first=self.is_time_first)

    def results_in(self, outputs: Any) -> dict[tuple[Any, ...], Tensor]:
        """Name each tensor that the call returned. The last hidden layer has one name, however it is returned."""
        results = {path: each for path, each in tensors_in(outputs) if each.is_floating_point()}
        layers = [path for path in results if path[:1] == ("hidden_states",)]
        if layers and _LAST_LAYER not in results:
            results[_LAST_LAYER] = results.pop(layers[-1])
        if self.lookup is None and (0,) in results and results[0,].ndim == 3 and is_causal(core_of(self.model)):
            results[LOGITS] = results.pop((0,))
        return results

    def is_per_token(self, result: Tensor) -> bool:
        """Say whether a result has a vector for each token, or for each row's last ones."""
        shape = self.ids.shape
        return result.ndim == 3 and len(shape) == 2 and result.shape[0] == shape[0] and result.shape[1] <= shape[1]

    def watch(self, results: Mapping[tuple[Any, ...], Tensor], on_gradient: Callable[..., None]) -> None:
        """Have the backward pass report at each result that it reaches."""
        for name, result in results.items():
            if result.requires_grad:
                hidden = result.detach() if name == _LAST_LAYER else None
                result.register_hook(partial(on_gradient, self, name, hidden))

    def watch_logits(self, parts: Sequence[Tensor], on_gradient: Callable[..., None]) -> None:
        """Have the backward pass report once it has reached each part of the logits."""
        gradients: dict[int, Tensor] = {}
        count, given = len(parts), self.ids.T if self.is_time_first else self.ids

        def note(number: int, gradient: Tensor) -> None:
            gradients[number] = gradient
            if len(gradients) == count:
                on_gradient(self, LOGITS, None, joined([gradients.pop(at) for at in range(count)], given))

        for number, part in enumerate(parts):
            part.register_hook(partial(note, number))

    def takes_for_logits(self, result: Any, size: int) -> bool:
        """Say whether a later module's result is the logits of this call, whose head has `size` rows."""
        if self.has_logits or not isinstance(result, Tensor) or not result.is_floating_point():
            return False
        table = self.lookup.table if self.lookup else result.new_empty(size, 0)
        return are_logits(result, Lookup(self.ids, table, result)) and result.shape[:-1].numel() == self.ids.numel()

    def read(self, name: tuple[Any, ...], hidden: Tensor | None, gradient: Tensor, language_model: Any) -> None:
        """Note what a loss or a score makes of the result, from its gradient. `hidden` is the last layer's result."""
        found: dict[str, Any] = NOT_ON_TOKENS
        if self.sound and (has_labels(self.batch) or not language_model.config.is_encoder_decoder):
            return
        if self.lookup is not None:
            if name == LOGITS or are_logits(gradient, self.lookup):
                found, gradient = self._own_labels(gradient, is_sure=name == LOGITS)
            elif self.has_logits:  # for some tokens that the model picked out, and so the labels are not known
                found = {}
        elif name == LOGITS:
            found = loss_from_logits(gradient, self.inputs, is_causal=is_causal(language_model))
        elif hidden is not None and is_causal(language_model):
            head = language_model.get_output_embeddings()
            found = loss_from_hidden_states(gradient, self.inputs, hidden, head, feeds_head=self.feeds_head)
        if "shift_labels" in found:  # which say all that a mask could
            for key in LOSS_MASKS:
                self.batch.pop(key, None)
        self.batch.update(found)
        if gradient.shape[:1] == self.ids.shape[:1]:
            self.seen["pulls"] = pulls_on_rows(gradient)
        if self.is_per_token(gradient) and not getattr(getattr(language_model, "config", 0), "is_encoder_decoder", 0):
            self.seen["reads"] = tokens_read(gradient, self.ids)

    def note_weights(self, name: tuple[Any, ...], gradient: Tensor) -> None:
        """Note how a loss weights the batch's tokens. One that follows rewards may leave out some that have labels."""
        if self.sound or self.lookup is not None or self.ids.ndim != 2 or not has_labels(self.batch):
            return
        rows, width = self.ids.shape
        if gradient.ndim == 0:
            self.seen.update(loss_weight=float(gradient), lowers_tokens=bool(gradient < 0))
        elif "shift_labels" in self.batch:
            self.seen["lowers_tokens"] = name == LOGITS and self.is_per_token(gradient) and lowers(gradient, self.ids)
        elif name == _LOG_PROBS and gradient.shape in ((rows, width), (rows, width - 1)):
            self.seen.update(
                weighted=tokens_read(gradient[..., None], self.ids), lowers_tokens=bool(gradient.max() > 0)
            )
        elif self.seen.get("is_sampled") and self.is_per_token(gradient):
            self.seen["weighted"] = [[False, *row[:-1]] for row in tokens_read(gradient, self.ids)]
        elif self.seen.get("is_sampled"):
            self.seen["has_unseen_mask"] = True

    def read_pooled(self, name: tuple[Any, ...], gradient: Tensor, language_model: Any) -> None:
        """Note what a script reads that takes no gradient. Several tokens of a row's logits make a score."""
        self.seen["reads"] = reads = tokens_read(gradient, self.ids)
        if name[:1] != LOGITS or has_labels(self.batch) or (self.lookup is None and not is_causal(language_model)):
            return
        if max(map(sum, reads)) == 1:
            self.seen["is_prompt"] = True
        elif gradient.shape[1] == self.ids.shape[1] and objective_of(gradient, self.ids)[0] == "causal":
            self.batch.update(loss_from_logits(gradient, self.inputs, is_causal=True))

    def _own_labels(self, gradient: Tensor, *, is_sure: bool) -> tuple[dict[str, Any], Tensor]:
        """Read the labels of a model whose class says nothing of its objective. Also give the gradient by rows."""
        assert self.lookup is not None
        given = self.ids.T if self.is_time_first else self.ids
        gradient = joined([gradient], given)
        objective, is_time_first = objective_of(gradient, given)
        if is_time_first and not self.is_time_first:
            self.turn_round()
        gradient = gradient.transpose(0, 1) if self.is_time_first else gradient
        if objective is None and not is_sure:
            return NOT_ON_TOKENS, gradient
        self.seen["objective"] = objective or "causal"
        return loss_from_logits(gradient, self.inputs, is_causal=objective != "mlm"), gradient
