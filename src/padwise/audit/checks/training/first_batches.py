"""The batches that a trainer will give its model first, taken without leaving a trace.

This calls a private method of Trainer to prepare them, and copies TRL's private table of metrics.
"""

import copy
import inspect
import random
from collections.abc import Iterator, Mapping, Sized
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Any, cast
from unittest.mock import patch

import numpy as np
import torch
from torch.utils.data import IterableDataset
from transformers.modeling_outputs import CausalLMOutput

from padwise.audit.checks.training.live import has_own_loss, rerun, trained_model
from padwise.audit.checks.training.reporting import ROWS
from padwise.audit.recorder.calls import (
    core_of,
    has_labels,
    instances_of,
    is_causal,
    is_training_call,
    named_inputs,
    plain_batch,
)
from padwise.audit.recorder.loaders import Loaders, collated_sample
from padwise.audit.recorder.media import is_speech
from padwise.audit.recorder.settings import is_stored, source_rows, tokenizer_of, trains_on_samples
from padwise.audit.recorder.watching.gradients import loss_from_logits
from padwise.audit.recorder.watching.reruns import random_state_kept
from padwise.errors import PadwiseError, first_line


class _Reached(BaseException):
    """Ends a trainer's step where it calls the model. No `except Exception` of the trainer's can take it."""


def first_batches(trainer: Any, number: int) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Give the first batches, with what the first was seen to depend on, and the sources, as a dry run records them."""
    if trainer.train_dataset is None:
        raise PadwiseError("The trainer has no train_dataset, and so no batches to check. Give it one.")
    if isinstance(trainer.train_dataset, Sized) and not len(trainer.train_dataset):
        raise PadwiseError("The trainer's train_dataset is empty. TRL drops rows that do not fit: raise max_length.")
    with random_state_kept(), _generators_kept(trainer.train_dataset):
        twin = _twin(trainer)
        try:
            collated = list(islice(loader := _loader_of(twin), number))
            if trains_on_samples(twin):
                batches = [_prompts(twin, each) for each in collated]
            else:
                batches = [_as_given_to_model(twin, each, is_rerun=not at) for at, each in enumerate(collated)]
        except Exception as error:  # the user's data set, collator and loss have their say
            raise PadwiseError(f"The trainer fails on its first batches: {first_line(error)}") from error
        return batches, _sources(twin, loader, collated[0], batches[0]) if batches else {}


def running_sources(trainer: Any) -> dict[str, Any]:
    """Give the sources of a trainer that has started, whose loss must not be called. It is taken to keep the labels."""
    if trainer is None or not is_stored(trainer.train_dataset):
        return {}
    with random_state_kept(), suppress(Exception):  # a collator that cannot be copied is not run
        if not has_own_loss(trainer) and not _may_keep_state(trainer.data_collator):
            loader = _loader_of(twin := _twin(trainer))
            if isinstance(collated := next(iter(loader)), Mapping):
                return _sources(twin, loader, collated, plain_batch(collated))
    return {"rows": source_rows(trainer, ROWS)}


@contextmanager
def _generators_kept(dataset: Any) -> Iterator[None]:
    """Put back the state of each random generator, since a data set or a collator may draw from one of its own."""
    kinds = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
    with ExitStack() as restoring:
        for each in (*instances_of(*kinds), *getattr(dataset, "__dict__", {}).values()):
            if isinstance(each, np.random.Generator):
                restoring.callback(setattr, each.bit_generator, "state", each.bit_generator.state)
            elif isinstance(each, np.random.RandomState):
                restoring.callback(each.set_state, each.get_state(legacy=False))
            elif isinstance(each, torch.Generator):
                restoring.callback(each.set_state, each.get_state())
            elif type(each) is random.Random:
                restoring.callback(each.setstate, each.getstate())
        yield


def _may_keep_state(collator: Any) -> bool:
    """Say whether a collator is a function of the user's. No copy of that leaves what it refers to alone."""
    function = getattr(collator, "func", collator)
    return inspect.isfunction(function) and not function.__module__.startswith("transformers.")


def _loader_of(twin: Any) -> Any:
    """Make the trainer's loader. Its collator gets copies of the rows, since it may change them in place."""
    loader = twin.get_train_dataloader()
    if (collate := getattr(loader, "collate_fn", None)) is not None:
        loader.collate_fn = lambda rows: collate(copy.deepcopy(rows))
    return loader


def _sources(trainer: Any, loader: Any, collated: Any, batch: Mapping[str, Any]) -> dict[str, Any]:
    sources = {"rows": source_rows(trainer, ROWS)}
    if is_stored(trainer.train_dataset) and hasattr(loader, "collate_fn"):
        (loaders := Loaders()).add(loader.dataset, loader.collate_fn, collated)
        if source := loaders.source_of(batch.get("input_ids", [])):
            sources["collated"] = collated_sample(source, batch, ROWS)
    return sources


def _twin(trainer: Any) -> Any:
    """Make a copy of the trainer that shares its model, and nothing that making a batch could change."""
    twin, dataset = copy.copy(trainer), trainer.train_dataset
    shared = {id(each): each for each in (trainer.model, trainer.processing_class, tokenizer_of(trainer))}
    shared[id(trainer)] = twin
    try:
        twin.data_collator = copy.deepcopy(trainer.data_collator, shared)
        if isinstance(dataset, IterableDataset):
            twin.train_dataset = copy.deepcopy(dataset, shared)
        if isinstance(loader := vars(trainer).get("get_train_dataloader"), partial):  # as `use_sampler` sets it
            twin.get_train_dataloader = copy.deepcopy(loader, shared)
    except TypeError as error:
        raise PadwiseError(
            f"Reading the trainer's first batches would use them up, as they cannot be copied ({error}). "
            "Use CheckCallback, which checks them as they pass."
        ) from error
    twin._metrics = copy.deepcopy(getattr(trainer, "_metrics", None))  # which TRL's losses add to
    twin.args, twin.accelerator = copy.copy(trainer.args), copy.copy(trainer.accelerator)
    twin.args.dataloader_num_workers, twin.args.dataloader_persistent_workers = 0, False
    twin.args.dataloader_prefetch_factor = None
    twin.accelerator.prepare = lambda loader: loader  # which would list it for checkpoints, and talk to other ranks
    return twin


def _as_given_to_model(trainer: Any, collated: Mapping[str, Any], *, is_rerun: bool) -> dict[str, Any]:
    """Return the batch as the model gets it, with any labels that the trainer keeps back for a loss of its own."""
    given: dict[str, Any] = {}

    def reach(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if is_training_call(model):
            given.update(named_inputs(model, args, kwargs))
            raise _Reached

    with ExitStack() as hooks, torch.enable_grad():
        for module in (trained := trained_model(trainer.model)).modules():
            if module is trained or hasattr(type(module), "can_generate"):
                hooks.enter_context(module.register_forward_pre_hook(reach, with_kwargs=True, prepend=True))
        with suppress(_Reached):
            trainer.compute_loss(trainer.model, trainer._prepare_inputs(dict(collated)))
    if given.get("input_ids") is None and not is_speech(given):
        raise PadwiseError("it does not call a model that has weights to train with input_ids")
    batch, kept = plain_batch(given), plain_batch(collated)
    # A model that is yet to be sharded or moved could take hours for a batch.
    if is_rerun and trainer.args.world_size == 1 and core_of(trained).device.type == trainer.args.device.type:
        batch["seen"] = rerun(trained, given, tokenizer_of(trainer))
    if is_speech(given):
        return kept | batch
    if has_labels(batch):
        loss = _own_loss(trainer, collated, given) if has_own_loss(trainer) else {}
        return batch | loss if has_labels(loss) else batch
    # A loss mask says by itself what is trained. With labels, or with nothing, that is up to the loss.
    loss = _own_loss(trainer, collated, given) if "labels" in kept or not has_labels(kept) else {}
    return (kept if kept.get("input_ids") == batch["input_ids"] and not has_labels(loss) else {}) | batch | loss


def _own_loss(trainer: Any, collated: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Find what the trainer's loss trains, from its gradient on flat logits that stand in for the model's.

    Return nothing if the model is not causal, or if the loss needs more than logits or uses the model's own loss.
    """
    core, ids = core_of(model := trained_model(trainer.model)), given["input_ids"]
    if not is_causal(core):
        return {}
    size = core.config.get_text_config().vocab_size
    logits = torch.zeros(*ids.shape, size, dtype=torch.bfloat16, device=ids.device, requires_grad=True)
    of_model = torch.ones((), device=ids.device, requires_grad=True)
    flat = CausalLMOutput(loss=cast("Any", of_model) if has_labels(given) else None, logits=cast("Any", logits))
    with suppress(Exception), patch.object(model, "forward", lambda *_, **__: flat), torch.enable_grad():
        loss = trainer.compute_loss(trainer.model, trainer._prepare_inputs(dict(collated)))
        gradient, through_model = torch.autograd.grad(loss, [logits, of_model], allow_unused=True)
        if through_model is None and gradient.any():
            return loss_from_logits(gradient, given, is_causal=True)
    return {}


def _prompts(trainer: Any, rows: list[Mapping[str, Any]]) -> dict[str, Any]:
    """Render the prompts as TRL will for `generate`, faults and all. Sampling from them would take long."""
    tokenizer, encoded = tokenizer_of(trainer), []
    for prompt in (row["prompt"] for row in rows):
        if isinstance(prompt, str):
            encoded.append(tokenizer(prompt)["input_ids"])
        else:
            options = getattr(trainer, "chat_template_kwargs", None) or {}
            template, tools = getattr(trainer, "chat_template", None), getattr(trainer, "tools", None) or None
            chat = tokenizer.apply_chat_template(
                prompt, tools, chat_template=template, add_generation_prompt=True, return_dict=True, **options
            )
            encoded.append(chat["input_ids"])
    return dict(tokenizer.pad({"input_ids": encoded}, padding_side="left", return_attention_mask=True))
