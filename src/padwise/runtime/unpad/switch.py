"""`unpad`: switch a model to flat rows, in the cheapest way that its self-test proves right."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar, get_args

from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, PreTrainedModel

from padwise.batching.flat import is_unpadded
from padwise.batching.pad_effect import measure_pad_limits
from padwise.batching.pad_limits import Place
from padwise.batching.padding import choose_pad_id
from padwise.batching.trainer_import import change_trainer
from padwise.checkpoint.architecture import shifts_labels
from padwise.checkpoint.checkpoint import Checkpoint, inside_wrappers
from padwise.checkpoint.files import ModelFiles
from padwise.checkpoint.heads import Head
from padwise.checkpoint.spec import TokenSpec, build_spec
from padwise.errors import ModelError, PadwiseError, suppress_unless_out_of_memory
from padwise.runtime.models import transformers_model
from padwise.runtime.self_test import reason_for
from padwise.runtime.unpad.images.support import ImageSupport
from padwise.runtime.unpad.media import other_arguments
from padwise.runtime.unpad.mixers import bypasses_interface, find_mixers, shares_of_blocks
from padwise.runtime.unpad.peft_wrappers import guard_wrappers
from padwise.runtime.unpad.planner import Planner
from padwise.runtime.unpad.proof import Proof, proving
from padwise.runtime.unpad.ragged import NAMES, NO_INTERFACE, set_ragged_attention
from padwise.runtime.unpad.savings import Savings
from padwise.runtime.unpad.stack_switch import switch_stacks
from padwise.runtime.unpad.trainer_counts import wrap_counting
from padwise.runtime.unpad.unpadding import Unpadding, unpadding_of
from padwise.runtime.unpad.wrapping import backbones_of, unwrap, wrap, wrap_replaced_backbones
from padwise.transformers_compat import (
    attention_name,
    attention_restorer,
    is_sharded,
    loads_on_first_rank_only,
    set_plain_attention,
)

Model = TypeVar("Model")


def unpad(model: Model, share_prefixes: bool = True) -> Model:
    """In place, make a model compute no pad, and keep the sequences of flat and packed rows apart. Returns the model.

    A padded batch runs as one flat row, and its outputs come back in the batch's shape. Each distinct image is encoded
    once. `generate` keeps its pads. Nothing of this is saved with the model.

    Args:
        model: A loaded transformers model, bare or inside PEFT's wrapper. Call this before DDP, FSDP or `torch.compile`
            wraps it.
        share_prefixes: Where sequences of a batch begin alike, compute that beginning once. This turns itself off where
            it would change the result, as under dropout.

    Raises:
        ModelError: If a self-test shows that a sequence does not get the result that it gets alone. The model is then
            as it was.
    """
    core = transformers_model(model)
    if not is_unpadded(core):
        _require_whole_weights(core)
        unwrap(core)  # if its attention was changed after an earlier call
        try:
            spec = build_spec(checkpoint := Checkpoint(ModelFiles(""), ModelFiles(""), core.config, model=core))
            limits = measure_pad_limits(core, spec, get_args(Place), choose_pad_id(spec))
            if spec.architecture.kind == "encoder-decoder":
                switch_stacks(core, spec, limits)
            else:
                is_unshifted = spec.architecture.head is Head.LANGUAGE_MODEL and shifts_labels(checkpoint) is False
                make_ragged(core, spec, causal_shift=0 if is_unshifted else 1).planner.limits = limits
        except Exception as error:  # the model's own code, given what it did not expect
            raise ModelError(
                f"{type(core).__name__} cannot keep packed sequences apart: {reason_for(error)}. "
                "The model is unchanged. Use padded batches, with TokenBudgetSampler to keep the pads few."
            ) from error
    unpadding = _required_unpadding(core)
    unpadding.planner.share_prefixes = share_prefixes
    wrap_replaced_backbones(unpadding)
    guard_wrappers(model)
    change_trainer(wrap_counting)
    return model


def savings(model: object) -> Savings:
    """Return the slots, real tokens and computed tokens of a model's batches so far, in this process.

    Args:
        model: A model that has been through `unpad`, bare or inside any wrapper.
    """
    return _required_unpadding(inside_wrappers(model) or transformers_model(model)).planner.savings


def _required_unpadding(model: PreTrainedModel) -> Unpadding:
    if (unpadding := unpadding_of(model)) is None:
        raise PadwiseError("This model still computes its pads. Call padwise.unpad(model) first.")
    return unpadding


def _require_whole_weights(model: PreTrainedModel) -> None:
    order = "Load its weights, then call padwise.unpad(model), and only then shard it or give it to a trainer."
    if is_sharded(model):
        raise ModelError(f"{type(model).__name__} is already sharded, so its self-test cannot run. {order}")
    is_offloaded = hasattr(model, "hf_device_map")  # whose weights accelerate brings in for each call
    if not is_offloaded and not loads_on_first_rank_only() and any(weight.is_meta for weight in model.parameters()):
        raise ModelError(f"{type(model).__name__} is on the meta device, so its self-test cannot run. {order}")


def make_ragged(
    model: PreTrainedModel,
    spec: TokenSpec,
    *,
    only: Callable[[nn.Module], list[nn.Module]] | None = None,
    causal_shift: int = 1,
) -> Unpadding:
    """Switch a model to attention over flat rows. Raises `ModelError` with the bare reason, or what the model raises.

    `only` finds all the mixers to allow. `causal_shift` is the number of columns by which a causal loss shifts labels.
    """
    _require_packable(model, spec)
    restore_attention, text_model = attention_restorer(model), backbones_of(model)[-1]
    choices = [find_mixers(text_model, generously=each) for each in (False, True)]
    *others, last = [only(text_model)] if only else choices[:1] if choices[0] == choices[1] else choices
    try:
        set_plain_attention(model)  # The references must run here too, and flash attention may not.
        with proving(model, partial(Proof, model, spec)) as proof:
            set_ragged_attention(model)
            try:
                for mixers in others:
                    with suppress_unless_out_of_memory():
                        return _switch(model, spec, mixers, proof, causal_shift)
                return _switch(model, spec, last, proof, causal_shift)
            except Exception as error:
                if attention_name(model.config) not in NAMES.values():
                    raise ModelError(NO_INTERFACE) from error
                raise
    except BaseException:
        restore_attention()
        raise


def _require_packable(model: PreTrainedModel, spec: TokenSpec) -> None:
    if spec.architecture.kind == "encoder-decoder":
        raise ModelError("it is an encoder-decoder")
    if spec.architecture.cannot_restart_positions:
        raise ModelError("it takes no position_ids, by which a new sequence could start")
    if bypasses_interface(backbones_of(model)[-1]):
        raise ModelError(NO_INTERFACE)
    is_one_tower = model.config.base_config_key == "text_config" or "text_config" in model.config.sub_configs
    has_language_model = any(
        type(model.config) in each for each in (MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    )
    if is_one_tower and not model.can_generate() and not has_language_model:
        raise ModelError("it is the text side of an image or audio model, and those may read their pads by design")


def _switch(
    model: PreTrainedModel, spec: TokenSpec, mixers: Sequence[nn.Module], proof: Proof, causal_shift: int
) -> Unpadding:
    architecture = spec.architecture
    arguments = frozenset(name for each in backbones_of(model) for name in inspect.signature(each.forward).parameters)
    planner = Planner.of(model, spec, arguments, other_arguments(model, arguments), has_mixers=bool(mixers))
    planner.block_shares = shares_of_blocks(backbones_of(model)[-1], mixers)
    label_shifts = {Head.LANGUAGE_MODEL: causal_shift, Head.MASKED_LANGUAGE_MODEL: 0, Head.TOKEN_CLASSIFIER: 0}
    unpadding = Unpadding(planner, mixers, label_shifts.get(architecture.head))
    unpadding.answers_questions = architecture.head is Head.QUESTION_ANSWERING
    unpadding.images = ImageSupport.of(planner, backbones_of(model), spec)
    wrap(unpadding)
    try:
        is_causal = proof.require_separation()
        planner.can_share = planner.share_prefixes = is_causal
        if is_causal and not proof.shares_rightly():
            planner.can_share = False
    except BaseException:
        unwrap(model)
        raise
    planner.share_prefixes, planner.savings = False, Savings()
    return unpadding
