"""Stand between a script and its modules: find the calls that are a model's, and record each with what it shows."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from .callers import is_engine_calling, methods_on_stack, trainer_on_stack
from .calls import (
    cache_in,
    core_of,
    has_known_class,
    is_causal,
    is_integers,
    is_training_call,
    is_transformers_model,
    loaded_models,
    named_inputs,
    tensors_in,
)
from .decoding import Caches, Generation, Prefixes, note_own_step, note_step
from .model_record import ModelRecord
from .recorder import Recorder
from .samples import samples_of_generate
from .watching.call import LOGITS, Call
from .watching.lookups import Lookup, WatchingLookups, are_logits, is_of_tokens
from .watching.padded_sound import measure_padding
from .watching.reruns import Rerun, ending_ids, rerun_of, tokens_to_change
from .watching.tracing import Trace

_WRAPPERS = ("torch.nn.parallel", "torch.distributed", "torch._dynamo", "lightning", "pytorch_lightning", "deepspeed")
_LATEST_LOOKUPS = 64

Forward = Callable[..., Any]
Arguments = Mapping[str, Any]


class Watcher:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._state = recorder, threading.local()
        self._lookups: deque[Lookup] = deque(maxlen=_LATEST_LOOKUPS)  # outside any model, as for `inputs_embeds`
        self._latest: tuple[Call, ModelRecord] | None = None
        self._prefixes, self._caches = Prefixes(), Caches()
        self._generating: Generation | None = None  # the latest
        self._is_part: dict[int, bool] = {}  # for an embedding that was called alone: a transformers model owns it
        self._trace: tuple[Trace, Call, ModelRecord] | None = None
        recorder.settle, recorder.on_decoding = self._settle, self._on_decoding

    def call(self, module: Any, forward: Forward, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        """Run a module, and record the call if it is the outermost of a model."""
        if getattr(self._state, "is_inside", False) or self._recorder.is_finished:
            if getattr(self._state, "decoder", None) is module and self._generating:
                with self._recorder.reporting_failure():
                    note_step(self._generating.call, kwargs)
            return forward(*args, **kwargs)
        with self._recorder.reporting_failure():
            watch = self._way_to_watch(module, args, kwargs)
        return watch(module, forward, args, kwargs)

    def generate(self, model: Any, generate: Forward, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        recorder = self._recorder
        if getattr(self._state, "is_inside", False) or recorder.is_finished:
            return generate(*args, **kwargs)
        running = None
        with recorder.reporting_failure(), self._inside():
            self._settle()
            recorder.stop_if_enough(model, "generate", can_train=False)
            recorder.may_have_sampled, self._generating = True, None
            ids = next((each for each in (*args[:1], kwargs.get("inputs")) if is_integers(each)), None)
            inputs = {**kwargs, "input_ids": kwargs.get("input_ids", ids), "labels": None}
            call = Call.of_known_class(model, inputs, self._lookups)
            if (
                call
                and not call.sound
                and not is_engine_calling()
                and (record := recorder.record_for(call, trainer_on_stack(), can_train=False))
            ):
                self._generating = running = Generation(call, record, kwargs)
                call.seen["has_foreign_cache"] = self._caches.is_foreign(call)
                record.add(call.batch, "generate")
                record.save()
        with self._inside():
            try:
                output = generate(*args, **kwargs)
            finally:
                self._state.decoder = None
        with recorder.reporting_failure():
            recorder.generated.add(output)
            if running and is_causal(model):
                recorder.note_samples(samples_of_generate(output, running.call.batch, running.record.facts["name"]))
        return output

    def on_generation_config(self, model: Any, config: Any, criteria: Any) -> None:
        if (running := self._generating) is None or "generation" in running.call.seen:
            return
        with self._recorder.reporting_failure():
            running.note_settings(model, config, criteria)
            if not self._recorder.has_optimizer and cache_in(running.call.inputs) is None:
                self._rerun_prompts(running.call, running.record)
            self._state.decoder = model if is_causal(model) else None
            running.record.save()

    def _on_decoding(self, ids: Any) -> None:
        if self._generating is not None:
            with self._recorder.reporting_failure():
                self._generating.note_decoded(ids, self._recorder.generated)

    def _way_to_watch(self, module: Any, args: tuple[Any, ...], kwargs: Arguments) -> Callable[..., Any]:
        is_model = is_transformers_model(module) or hasattr(type(module), "peft_config")
        if is_model and "forward" in vars(module) and any(isinstance(each, nn.Module) for each in args):
            return self._other_module  # TRL redirects `forward` to its loss, to run that within the wrappers.
        if is_model and has_known_class(module):
            return self._known_class
        if not is_model and (_is_wrapper(module) or core_of(module) is not None):
            return self._other_module
        has_ids = any(is_integers(each) for _, each in tensors_in((args, kwargs)))
        if not has_ids or next(module.parameters(), None) is None:
            return self._other_module
        return self._embedding if isinstance(module, nn.Embedding) and self._is_models_own(module) else self._own_class

    def _known_class(self, model: Any, forward: Forward, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        with self._recorder.reporting_failure(), self._inside():
            self._settle()
            call = Call.of_known_class(model, named_inputs(model, args, kwargs), self._lookups)
            record = call and self._begin(call)
        with self._inside():
            outputs = forward(*args, **kwargs)
        if call and record:
            with self._recorder.reporting_failure(), self._inside():
                self._follow(call, record, call.results_in(outputs), call.again(forward, args, kwargs))
        return outputs

    def _own_class(self, model: Any, forward: Forward, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        """Run a module that is a model if it looks ids up. If it fails, that may be for the ids."""
        watched = WatchingLookups()
        try:
            with self._inside(), watched:
                outputs = forward(*args, **kwargs)
        except Exception:
            with self._recorder.reporting_failure(), self._inside():
                if call := Call.of_own_class(model, args, kwargs, watched):
                    self._begin(call)
            raise
        with self._recorder.reporting_failure(), self._inside():
            if (call := Call.of_own_class(model, args, kwargs, watched)) is None:
                return outputs
            self._settle()
            self._lookups.extend([call.lookup] if call.lookup and not call.has_logits else [])
            results = call.results_in(outputs)
            self._orient(call, results)
            if record := self._begin(call):
                if not watched.has_head:
                    self._watch_method_around(model)
                elif watched.logits and watched.logits[0].requires_grad and self._recorder.expects_training:
                    call.watch_logits(watched.logits, partial(self._on_gradient, record))
                    results = {}
                elif watched.logits and call.lookup:
                    results = {
                        (*LOGITS, *name): each for name, each in results.items() if are_logits(each, call.lookup)
                    }
                self._follow(call, record, results, call.again(forward, args, kwargs))
        return outputs

    def _embedding(self, module: Any, forward: Forward, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        vectors = forward(*args, **kwargs)
        with self._recorder.reporting_failure():
            if args and is_of_tokens(lookup := Lookup(args[0], module.weight, vectors.detach())):
                self._lookups.append(lookup)
        return vectors

    def _other_module(self, module: Any, forward: Forward, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        """Run a module that may hold a model, or may be the head that the script applies to the latest call."""
        result = forward(*args, **kwargs)
        if self._latest and isinstance(module, nn.Linear) and getattr(result, "requires_grad", False):
            with self._recorder.reporting_failure():
                call, record = self._latest
                core = core_of(record.model)
                if call.lookup is not None or module is core.get_output_embeddings():
                    call.feeds_head = True
                    if call.takes_for_logits(result, module.out_features):
                        call.has_logits = True
                        call.watch({LOGITS: result}, partial(self._on_gradient, record))
        return result

    def _begin(self, call: Call) -> ModelRecord | None:
        """Record a call's inputs, unless it only goes on generating. End the script here if enough is recorded."""
        recorder, can_train = self._recorder, is_training_call(call.model)
        if is_engine_calling():
            return None
        earlier, trainer = self._latest and self._latest[0], trainer_on_stack()
        if not (can_train and recorder.expects_training) and call.continues(earlier):
            self._go_on(call)
            return None
        recorder.stop_if_enough(call.model, "run", can_train=can_train)
        if (record := recorder.record_for(call, trainer, can_train=can_train)) is None:
            return None
        call.feeds_head = trainer is not None  # A trainer that calls the backbone fuses the head into its loss.
        recorder.mark_samples(call, record)
        record.add(call.batch, "run")
        self._latest = call, record
        if not can_train or not recorder.expects_training:
            self._prefixes.add(call)
        if can_train or record.holds(call.batch):
            record.save()
        return record

    def _go_on(self, call: Call) -> None:
        """Note a call that carries on from an earlier one: as a step of decoding, or as the rest of a cached text."""
        if self._latest is None:
            self._recorder.may_have_sampled = True
            return
        earlier, record = self._latest
        if whole := self._prefixes.join(call, record):
            self._recorder.stop_if_enough(call.model, "run", can_train=False)
            record.add(whole.batch, "run")
            self._latest = whole, record
            return
        note_own_step(earlier, call)
        self._recorder.may_have_sampled, earlier.seen["is_prompt"], self._latest = True, True, (call, record)

    def _follow(self, call: Call, record: ModelRecord, results: Mapping[tuple[Any, ...], Tensor], rerun: Rerun) -> None:
        """Measure what the results depend on, and watch what becomes of them."""
        can_train = is_training_call(call.model) or any(each.requires_grad for each in results.values())
        will_train = can_train and self._recorder.expects_training
        is_kept = record.holds(call.batch)
        call.has_logits |= LOGITS in results
        call.seen["has_logits"] = call.has_logits
        if call.sound:
            if is_kept or will_train:
                self._rerun_sound(call, record)
            call.watch(results, partial(self._on_gradient, record))
            return
        is_beside_trainer = call.feeds_head and not can_train and (call.has_logits or record.trainer is None)
        is_unsure = will_train and call.has_logits and call.may_be_time_first and record.is_time_first is None
        if (will_train or (is_kept and not is_beside_trainer)) and not is_unsure:
            self._rerun(call, record, rerun, will_train)
        call.watch(results, partial(self._on_gradient, record))
        may_feed_training = self._recorder.has_optimizer and not call.has_logits and not is_beside_trainer
        if not will_train and ((is_kept and not is_beside_trainer) or may_feed_training):
            traced = {name: each for name, each in results.items() if call.is_per_token(each)}
            if traced and not call.is_time_first:
                self._trace = Trace(traced, partial(self._settle, is_trained=True)), call, record

    def _rerun(self, call: Call, record: ModelRecord, rerun: Rerun, will_train: bool) -> None:
        """Measure the first call of each kind, and the first with pads if that had none."""
        if call.ids.ndim != 2:
            return
        use, kind = (
            "train" if will_train else call.seen["use"],
            (will_train, call.seen["use"], self._recorder.has_trained),
        )
        measured = [batch["seen"]["has_pads"] for batch in record.batches_for(use) if "has_pads" in batch["seen"]]
        if any(measured) or record.reruns[kind] > 1:
            return
        changes = tokens_to_change(call.inputs, ending_ids(record.tokenizer))
        has_pads = bool(changes["pads"].any())
        if (measured or record.reruns[kind]) and (not has_pads or torch.distributed.is_initialized()):
            return
        record.reruns[kind] += 1
        call.seen.update(has_pads=has_pads, reruns=rerun.measure(changes))

    def _rerun_sound(self, call: Call, record: ModelRecord) -> None:
        """Measure the first batch that has padding. That measurement stands for the later ones."""
        assert call.sound is not None
        call.seen["padding"] = {} if record.reruns["sound"] else measure_padding(call.model, call.sound)
        record.reruns["sound"] += bool(call.seen["padding"])
        record.save()

    def _rerun_prompts(self, call: Call, record: ModelRecord) -> None:
        if record.holds(call.batch):
            name = "input_ids" if call.inputs.get("inputs_embeds") is None else "inputs_embeds"
            inputs = {key: call.inputs[key] for key in (name, "attention_mask")}
            self._rerun(call, record, rerun_of(call.model, inputs, call.ids), will_train=False)

    def _orient(self, call: Call, results: Mapping[Any, Tensor]) -> None:
        """Turn a call round if its sequences are columns. A language model's first backward pass will show that."""
        if not call.may_be_time_first:
            return
        record, (rows, width) = self._recorder.find(call.model), call.ids.shape
        pooled = [len(each) for each in results.values() if each.ndim in (1, 2) and len(each) in (rows, width)]
        if record and record.is_time_first is not None:
            is_time_first = record.is_time_first
        elif pooled:
            is_time_first = pooled[0] != rows
        else:
            is_time_first = rows > width and not (call.has_logits and is_training_call(call.model))
        if is_time_first:
            call.turn_round()

    def _on_gradient(
        self, record: ModelRecord, call: Call, name: tuple[Any, ...], hidden: Tensor | None, gradient: Tensor | None
    ) -> None:
        """Note the backward pass, at whichever result it reaches first. That is the model's own loss, if it is used."""
        if self._recorder.is_finished or gradient is None or call.seen["use"] == "train":
            return
        with self._recorder.reporting_failure(), self._inside():
            if not record.facts["is_sampled"] or "completion_mask" not in call.batch:
                call.read(name, hidden, gradient, core_of(record.model))
            call.note_weights(name, gradient)
            call.seen["has_gradient"] = bool(gradient.any())
            record.is_time_first = call.is_time_first
            self._recorder.note_trained(call, record)

    def _settle(self, *, is_trained: bool = False) -> None:
        """End the trace of the latest call, and note what the script has read. A frozen model may feed a loss."""
        if self._trace is None:
            return
        (trace, call, record), self._trace = self._trace, None
        with self._recorder.reporting_failure(), self._inside():
            if pooled := trace.finish():
                call.read_pooled(*pooled, core_of(record.model))
                call.seen.update(is_divided_by_width=trace.divides_by_width, counts_pads_as_zero=trace.takes_zeros)
            call.seen["leaves_torch"] = trace.leaves_torch and not pooled and not call.has_logits
            if is_trained:
                call.batch.setdefault("predicts_tokens", False)
                self._recorder.note_trained(call, record)
            elif pooled or trace.leaves_torch:
                record.save()

    def _is_models_own(self, embedding: Any) -> bool:
        if id(embedding) not in self._is_part:
            owned = (module for model in loaded_models() for module in model.modules())
            self._is_part[id(embedding)] = any(module is embedding for module in owned)
        return self._is_part[id(embedding)]

    def _watch_method_around(self, part: Any) -> None:
        """From its next call on, watch the method that calls this part of a model, such as a `training_step`."""
        for owner, name in methods_on_stack(nn.Module):
            method = getattr(type(owner), name, None)
            if owner is part or not any(each is part for each in owner.modules()) or core_of(owner) is not None:
                continue
            if callable(method) and not hasattr(method, "is_recorded") and not _is_wrapper(owner, name):
                setattr(type(owner), name, self._watching(method, part))
            return

    def _watching(self, method: Forward, part: Any) -> Forward:
        @wraps(method)
        def watched(owner: Any, *args: Any, **kwargs: Any) -> Any:
            if getattr(self._state, "is_inside", False) or self._recorder.is_finished:
                return method(owner, *args, **kwargs)
            self._recorder.forget(part)
            return self._own_class(owner, partial(method, owner), args, kwargs)

        watched.is_recorded = True  # type: ignore[attr-defined]
        return watched

    @contextmanager
    def _inside(self) -> Iterator[None]:
        before, self._state.is_inside = getattr(self._state, "is_inside", False), True
        try:
            yield
        finally:
            self._state.is_inside = before


def _is_wrapper(module: Any, method: str = "forward") -> bool:
    """Say whether a module only passes a call on, as to share it among processes. Lightning redirects `forward`."""
    is_redirected = method == "forward" and hasattr(module, "training_step") and "forward" in vars(module)
    return is_redirected or (type(module).__module__.startswith(_WRAPPERS) and len(list(module.children())) == 1)
